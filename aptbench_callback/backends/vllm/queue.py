"""Keeps vLLM's queue full, in an order that its prefix cache rewards."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from aptbench_callback.backends.base import Request, Response, added_tokens
from aptbench_callback.backends.vllm.client import answer
from aptbench_callback.backends.vllm.server import VllmServer

_IN_FLIGHT = 256


def answer_all(server: VllmServer, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
    added = added_tokens(requests)
    waiting = deque(added)
    flying: dict[Future[Response], int] = {}
    # A request takes several calls. With a fuller cache, its prompt could be dropped between them.
    room = server.cache_tokens // 2
    pool = ThreadPoolExecutor(_IN_FLIGHT)
    try:
        while waiting or flying:
            held = sum(added[index] for index in flying.values())
            while waiting and len(flying) < _IN_FLIGHT:
                held += added[waiting[0]]
                if flying and held > room:
                    break
                index = waiting.popleft()
                flying[pool.submit(answer, server, requests[index])] = index
            for future in wait(flying, return_when=FIRST_COMPLETED).done:
                yield flying.pop(future), future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

"""Answers requests over vLLM's token API, in an order that its prefix caches reward."""

import base64
import io
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np

from aptbench_callback.backends.base import Request, Response, added_tokens, split_by_prefix
from aptbench_callback.backends.vllm.options import MAX_LOGPROBS, MAX_SEQUENCES
from aptbench_callback.backends.vllm.server import VllmServer
from aptbench_callback.base.errors import BackendError

_NOT_FINITE = -9999.0  # vLLM's stand-in for NaN and infinity
_MOST_IN_FLIGHT = 1024  # requests on all replicas: each takes a thread and a socket


def answer_all(server: VllmServer, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
    added = added_tokens(requests)
    queues = split_by_prefix(added, server.replicas)
    flying: dict[Future[Response], tuple[int, int]] = {}
    # A request takes several calls. With a fuller cache, its prompt could be dropped between them.
    room, timeout_s = server.cache_tokens // 2, server.timeout_s
    sockets = min(_MOST_IN_FLIGHT, os.sysconf("SC_OPEN_MAX") * 3 // 4)
    most = min(MAX_SEQUENCES, max(1, sockets // server.replicas))
    pool = ThreadPoolExecutor(most * server.replicas)
    try:
        while flying or any(queues):
            for replica, waiting in enumerate(queues):
                sizes = [added[index] for owner, index in flying.values() if owner == replica]
                while waiting and len(sizes) < most:
                    if sizes and sum(sizes) + added[waiting[0]] > room:
                        break
                    sizes.append(added[index := waiting.popleft()])
                    flying[pool.submit(_answer, server, requests[index], replica)] = replica, index
            done = wait(flying, timeout_s, FIRST_COMPLETED).done
            if not done:
                raise server.failure(f"answered nothing in {timeout_s:g} s (sidecar.timeout_s)")
            for future in done:
                yield flying.pop(future)[1], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _answer(server: VllmServer, request: Request, replica: int) -> Response:
    prompt, ask = request.prompt.tolist(), partial(server.generate, replica=replica, queued=True)
    generated: list[int] = []
    while request.wants_more(generated):  # again, where a stop token did not settle the answer
        reply = ask(
            prompt + generated,
            max_tokens=request.max_new_tokens - len(generated),
            stop_token_ids=sorted(request.stop.tokens) if request.stop else [],
        )
        if not (tokens := reply["choices"][0]["token_ids"]):
            raise BackendError("vLLM generated nothing.")
        generated += tokens
    # The last token is not sent, so a continuation may fill the window, and letters share a call.
    by_lead: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for continuation in dict.fromkeys(request.continuations):
        by_lead[continuation[:-1]].append(continuation[-1])
    scored: dict[tuple[int, ...], list[float]] = {}
    for lead, all_lasts in by_lead.items():
        for start in range(0, len(all_lasts), MAX_LOGPROBS):
            lasts = all_lasts[start : start + MAX_LOGPROBS]
            options = _score_lead(prompt, lead)
            reply = ask([*prompt, *lead], logprobs=len(lasts), logprob_token_ids=lasts, **options)
            of_lead, of_last = _logprobs(reply, len(lead), lasts)
            scored |= {(*lead, last): [*of_lead, of_last[last]] for last in lasts}
    return Response(generated, [scored[continuation] for continuation in request.continuations])


def _score_lead(prompt: list[int], lead: Sequence[int]) -> dict[str, Any]:
    """Reads the prompt from the cache, and takes logits only from its last token on."""
    if not lead:
        return {}
    return {
        "prompt_logprob_start": len(prompt) - 1,
        "prompt_logprob_token_ids": [[token] for token in lead],
        "skip_reading_prefix_cache": False,
    }


def _logprobs(reply: Any, leading: int, lasts: list[int]) -> tuple[list[float], dict[int, float]]:
    of_lead = []
    if table := reply.get("prompt_token_id_logprobs"):
        of_lead = np.load(io.BytesIO(base64.b64decode(table)), allow_pickle=False)[:, 0].tolist()
    entries = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    of_last = {
        entry["token_id"]: entry["logprob"] if entry["logprob"] > _NOT_FINITE else math.nan
        for entry in entries
    }
    if len(of_lead) != leading or not of_last.keys() >= set(lasts):
        raise BackendError("vLLM gave no log-probability for a token that was asked for.")
    return of_lead, of_last

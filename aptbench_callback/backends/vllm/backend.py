"""The vLLM backend: one warm server, with each snapshot's weights streamed in and checked."""

import math
import mmap
import os
import random
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import pstdev
from typing import Any

import torch

from aptbench_callback.backends.base import (
    TOLERANCE,
    Request,
    Response,
    as_tokens,
    distance,
    probe_requests,
)
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.backends.vllm.client import answer_all
from aptbench_callback.backends.vllm.server import VllmServer
from aptbench_callback.base.errors import BackendError
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.model_config import essentials
from aptbench_callback.weights.model_weights import Weights, streamed_model

Layers = Callable[[Callable[..., torch.Tensor]], Iterable[dict[str, torch.Tensor]]]


class VllmBackend:
    name = "vllm"

    def __init__(self, settings: Settings, runtime: Runtime, max_context: int, logs: Path) -> None:
        self.dtype = runtime.dtype
        self.server: VllmServer | None = None
        self._settings, self._max_context = settings, max_context
        self._start = partial(VllmServer, settings=settings, runtime=runtime, logs=logs)
        self._config: Any = None
        self._compared_at: float | None = None

    def load(self, weights: Weights, progress: Callable[[], None]) -> None:
        if (config := essentials(weights.config)) != self._config:
            self.close()
            self._config, self._compared_at = config, None
        try:
            self._swap_or_start(weights, progress)
            self._compare_with_transformers(weights, progress)
        except BaseException:
            self.close()  # it may hold parts of two snapshots
            raise

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if self.server is None:
            raise BackendError("No weights are loaded.")
        return answer_all(self.server, requests)

    def sleep(self) -> bool:
        try:
            if self.server and self.server.can_sleep:
                self.server.sleep()
                return True
        except BackendError as error:
            logger.warning(f"Ending vLLM to free its GPU, since it did not go to sleep: {error}")
        self.close()
        return True  # this process itself holds nothing there

    def close(self) -> None:
        if self.server:
            self.server.close()
            self.server = None

    def _swap_or_start(self, weights: Weights, progress: Callable[[], None]) -> None:
        layers = partial(weights.layers, getattr(torch, self.dtype))
        if self.server:
            try:
                if self._settings.sidecar.share:
                    self.server.post("/wake_up")  # with blank weights
                return swap_weights(self.server, layers, progress)
            except BackendError as error:
                logger.warning(f"Restarting vLLM after a failed swap of weights: {error}")
                self.close()
        self.server = self._start(weights, max_context=self._max_context, progress=progress)
        swap_weights(self.server, layers, progress)
        check_cache_salt(self.server)

    def _compare_with_transformers(self, weights: Weights, progress: Callable[[], None]) -> None:
        """Exact weights do not show that vLLM implements the model as transformers does.

        Untrained weights hide such a difference, since they find all tokens about equally likely.
        So this is repeated whenever the log-probabilities of next tokens have spread twice as wide.
        """
        vocabulary = weights.config.get_text_config().vocab_size
        drawn = random.Random(0).choices(range(vocabulary), k=66)
        sample = Request(as_tokens(drawn[:2]), tuple((token,) for token in drawn[2:]))
        [(_, next_tokens)] = self.run([sample])  # which is one very short forward pass
        spread = max(pstdev(logprob for [logprob] in next_tokens.logprobs), 1.0)
        if self._compared_at and spread < 2 * self._compared_at:
            return
        probe = probe_requests(vocabulary, self._max_context)[0]
        [(_, served)] = self.run([probe])
        model = streamed_model(weights, getattr(torch, self.dtype), progress)
        gap = distance([run_plainly(model, probe)], [served])
        if not gap <= TOLERANCE[self.dtype].other_engine:
            raise BackendError(
                f"vLLM and transformers differ by {gap:.3g} nats a token on the same weights, so "
                "vLLM implements this model differently. Set backend=transformers."
            )
        self._compared_at = spread


def swap_weights(server: VllmServer, layers: Layers, progress: Callable[[], None]) -> None:
    """Reads each layer into one file while vLLM loads the layer before from another.

    `layers` takes a stand-in for `torch.empty`, whose tensors reach vLLM without a copy.
    """
    files = deque(_LayerFile(server.shared_folder) for _ in range(2))
    with closing(files[0]), closing(files[1]), ThreadPoolExecutor(1) as sender:
        loading = sender.submit(server.post, "/start_weight_update")
        for layer in filter(None, layers(lambda size, dtype: files[0].empty(size, dtype))):
            tensors = [files[0].add(name, layer.pop(name)) for name in list(layer)]
            update = {"update_info": {"path": files[0].path, "tensors": tensors}}
            loading.result()
            loading = sender.submit(server.post, "/update_weights", update)
            files.rotate()
            files[0].clear()
            progress()
        loading.result()
    server.post("/finish_weight_update")
    server.clear_cache()


def check_cache_salt(server: VllmServer) -> None:
    """A prompt that was just cached must be out of reach under a new salt."""
    prompt = [0] * min(server.block_tokens + 1, server.max_context - 1)
    server.generate(prompt, 0)
    server.renew_cache_salt()
    details = server.generate(prompt, 0)["usage"]["prompt_tokens_details"]
    if details and details["cached_tokens"]:
        raise BackendError("vLLM ignores cache_salt, so it could score with earlier weights.")


class _LayerFile:
    """One layer at a time, in shared memory, or in `folder` when other nodes must read it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._used = folder, 0
        self._in_memory = not folder and hasattr(os, "memfd_create")
        self._mappings = [torch.empty(0, dtype=torch.uint8)]  # each from the file's start
        self._open()

    def empty(self, size: Any, dtype: torch.dtype) -> torch.Tensor:
        if not (self._in_memory and (count := math.prod(size) * dtype.itemsize)):
            return torch.empty(size, dtype=dtype)
        start = self._reserve(count)
        if self._used > len(self._mappings[-1]):  # pages that nobody writes take no memory
            self._file.truncate(length := 2 * self._used)
            mapping = mmap.mmap(self._file.fileno(), length)
            self._mappings.append(torch.frombuffer(mapping, dtype=torch.uint8))
        return self._mappings[-1][start : start + count].view(dtype).view(size)

    def add(self, name: str, tensor: torch.Tensor) -> dict[str, Any]:
        """Returns where the tensor lies in the file, and copies it there if it lies elsewhere."""
        entry = {"name": name, "dtype": str(tensor.dtype).split(".")[1], "shape": tensor.shape}
        base = tensor.untyped_storage().data_ptr()
        if tensor.is_contiguous() and any(base == m.data_ptr() for m in self._mappings):
            start = tensor.data_ptr() - base
        else:
            data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
            self._file.seek(start := self._reserve(tensor.nbytes))
            self._file.write(data)
            self._file.flush()
            if self._folder:
                os.fsync(self._file.fileno())
                entry["crc32"] = zlib.crc32(data)
        return entry | {"start": start, "end": start + tensor.nbytes}

    def clear(self) -> None:
        """Keeps its memory, since new pages cost more than filling them does."""
        self._used, self._mappings = 0, self._mappings[-1:]
        if not self._in_memory:  # another node may have cached the old content
            self.close()
            self._open()

    def close(self) -> None:
        self._file.close()

    def _open(self) -> None:
        self._file: Any
        if self._in_memory:  # unlike /dev/shm, it has no small quota, and a kill leaks nothing
            self._file = os.fdopen(os.memfd_create("aptbench-layer"), "r+b")
            self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile(prefix="layer-", dir=self._folder)  # noqa: SIM115
            self.path = self._file.name

    def _reserve(self, count: int) -> int:
        start = self._used
        self._used += count + -count % mmap.ALLOCATIONGRANULARITY
        return start

"""The transformers backend."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers.utils import is_flash_attn_2_available

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.backends.hf.memory_budget import Limits, choose_limits
from aptbench_callback.backends.hf.tree_runner import TreeRunner
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.probe import TOLERANCE, distance, probe_requests
from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.base.errors import BackendError
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.config.settings import FIT_WINDOW, Settings
from aptbench_callback.weights.sources import Weights

_SPAN_STEP = 256
_LOCAL_ATTENTION = ("sliding_window", "attention_chunk_size", "window_size")


class TransformersBackend:
    name = "transformers"

    def __init__(self, settings: Settings, runtime: Runtime, window: int) -> None:
        self.dtype = runtime.dtype
        self._settings, self._runtime, self._window = settings, runtime, window
        self._model: Any = None
        self._config: str | None = None  # of the weights that the model holds
        self._as_built: list[Any] = []
        self._flash = self._in_blocks = False
        self._shares_prefixes: bool | None = None
        self._runner: TreeRunner | None = None
        self._bytes_a_token = self._span = 0

    def load(self, weights: Weights, progress: Callable[[], None]) -> None:
        config, self._config = self._config, None  # until the model is whole again
        self._runner = self._shares_prefixes = None
        warm = config == weights.config.to_json_string() and _state(self._model) == self._as_built
        own_code = hasattr(weights.config, "auto_map")  # which may cache anything
        if own_code or not (warm and weights.load_into(self._model, progress)):
            self.close()  # first, so that two models are never in memory
            self._model = self._new_model(weights, progress)
            self._as_built = _state(self._model)
        self._config = weights.config.to_json_string()

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if self.shares_prefixes():
            return self._run_as_tree(requests)
        return enumerate(run_plainly(self._model, request) for request in requests)

    def sleep(self) -> bool:
        return False  # the CUDA context stays as long as the process

    def close(self) -> None:
        if self._model is not None:
            self._model = self._config = self._runner = None
            gc.collect()
            torch.cuda.empty_cache()

    def shares_prefixes(self) -> bool:
        """Tried anew on each set of weights: those at a run's start can hide a difference."""
        if self._config is None:
            raise BackendError("No weights are loaded.")
        if self._shares_prefixes is None:
            if self._flash:
                self._model.set_attn_implementation("sdpa")
            # Masked pairs cost a GPU little, and a call for each block would cost it more.
            may_split = not self._runtime.gpus and self._model.config._attn_implementation == "sdpa"
            self._in_blocks = may_split and self._tree_is_exact(in_blocks=True)
            self._shares_prefixes = self._in_blocks or self._tree_is_exact(in_blocks=False)
            if not self._shares_prefixes:
                warn_once(
                    "This model cannot share prefixes under transformers, so scoring is slow."
                )
            if self._flash:
                self._model.set_attn_implementation("flash_attention_2")
        return self._shares_prefixes

    def _new_model(self, weights: Weights, progress: Callable[[], None]) -> Any:
        gpus, share = self._runtime.gpus, self._settings.sidecar.share
        if share:
            for device in range(gpus):
                torch.cuda.set_per_process_memory_fraction(share, device)
        if not gpus:  # the CPU's attention takes grouped keys with a mask, uncopied
            os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
        device_map = {0: None, 1: "cuda"}.get(gpus, "auto")
        model = weights.new_model(getattr(torch, self.dtype), device_map, progress)
        self._flash = bool(
            gpus
            and self.dtype != "float32"
            and is_flash_attn_2_available()
            and model._supports_flash_attn
            and model._supports_sdpa
        )
        return model

    def _tree_is_exact(self, *, in_blocks: bool) -> bool:
        """Not for models whose attention or state depends on where a token lies in the cache."""
        config = self._model.config.get_text_config()
        spans = [getattr(config, name, None) for name in _LOCAL_ATTENTION]
        rope = str([getattr(config, name, None) for name in ("rope_parameters", "rope_scaling")])
        if any(span and span < self._window for span in spans):
            return False
        if "dynamic" in rope or "longrope" in rope:  # these look at the longest position in a pass
            return False
        requests = probe_requests(config.vocab_size, self._window)
        size = sum(request.size for request in requests)
        roomy = dict.fromkeys(("cache", "wave", "tokens", "scored", "width"), size)
        limits = Limits(**roomy, masked=0 if in_blocks else size**2, in_blocks=in_blocks)
        try:
            runner = TreeRunner(self._model, limits, flash=self._flash)
            # In two calls, since a pass must find what an earlier one has cached.
            dict(runner.run([Request(requests[0].prompt, max_new_tokens=1)]))
            by_tree = dict(runner.run(requests))
        except Exception as error:  # models refuse a foreign mask or cache in many ways
            logger.debug("This model cannot share prefixes: %r", error)
            return False
        self._bytes_a_token = runner.model.cache.bytes_a_token
        plain = [run_plainly(self._model, request) for request in requests]
        gap = distance(plain, [by_tree[index] for index in range(len(requests))])
        return gap <= TOLERANCE[self._runtime.dtype].same_engine

    def _run_as_tree(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        runner, self._runner = self._runner, None  # a run that is cut short leaves no tree behind
        largest = max((request.size for request in requests), default=0)
        if runner is None or largest > self._span:
            del runner
            # With room to spare, so that prompts which grow from call to call keep their tree.
            self._span = max(min(self._window, FIT_WINDOW), largest + -largest % _SPAN_STEP)
            sidecar = self._settings.sidecar
            limits = choose_limits(
                self._model, self._bytes_a_token, self._span, sidecar, self._in_blocks
            )
            runner = TreeRunner(self._model, limits, flash=self._flash)
        yield from runner.run(requests)
        self._runner = runner


def _state(model: Any) -> list[Any]:
    """Changes if a forward pass keeps something, as RWKV does once it has rescaled its weights."""
    return [
        (name, id(value) if isinstance(value, torch.Tensor) else value)
        for module in model.modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, torch.Tensor | int | float)
    ]

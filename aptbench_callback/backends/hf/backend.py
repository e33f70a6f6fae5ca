"""The transformers backend: a replica of the model on each GPU, or one over all of them."""

import gc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from aptbench_callback.backends.base import (
    TOLERANCE,
    Request,
    Response,
    added_tokens,
    distance,
    probe_requests,
    split_by_prefix,
)
from aptbench_callback.backends.hf.memory_budget import GB, Limits, choose_limits, usable_bytes
from aptbench_callback.backends.hf.tree_runner import TreeRunner
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.base.errors import BackendError, first_line
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.config.settings import FIT_CONTEXT, Settings, SidecarSettings
from aptbench_callback.weights.model_config import count_parameters
from aptbench_callback.weights.model_weights import Weights

_SPAN_STEP = 256
_LOCAL_ATTENTION = ("sliding_window", "attention_chunk_size", "window_size")


class TransformersBackend:
    name = "transformers"

    def __init__(self, settings: Settings, runtime: Runtime, max_context: int) -> None:
        self.dtype = runtime.dtype
        self.replicas: list[Replica] = []
        self._sidecar, self._trusted = settings.sidecar, settings.trust_remote_code
        self._gpus, self._max_context = runtime.gpus, max_context
        self._config: str | None = None  # of the weights that the models hold
        self._as_built: list[Any] = []

    def load(self, weights: Weights, progress: Callable[[], None]) -> None:
        config, self._config = self._config, None  # until the models are whole again
        models, self.replicas = [replica.model for replica in self.replicas], []
        warm = config == weights.config.to_json_string() and _state(models) == self._as_built
        own_code = hasattr(weights.config, "auto_map")  # which may cache anything
        if own_code or not (warm and all(weights.load_into(m, progress) for m in models)):
            del models
            self.close()  # first, so that no device holds two models
            dtype = getattr(torch, self.dtype)
            models = [weights.new_model(dtype, where, progress) for where in self._places(weights)]
            self._as_built = _state(models)
        self.replicas = [Replica(model, self._max_context, self._sidecar) for model in models]
        self._config = weights.config.to_json_string()

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if self._config is None:
            raise BackendError("No weights are loaded.")
        # With room to spare, so that prompts which grow from call to call keep their tree.
        span = max([min(self._max_context, FIT_CONTEXT), *(request.size for request in requests)])
        for replica in self.replicas:  # in turn, since torch cannot compile beside a running pass
            replica.prepare(span + -span % _SPAN_STEP)
        if len(self.replicas) == 1:
            return self.replicas[0].run(requests)
        return _side_by_side(self.replicas, requests)

    def sleep(self) -> bool:
        return False  # the CUDA context stays as long as the process

    def close(self) -> None:
        self.replicas, self._config = [], None
        if self._as_built:
            gc.collect()
            torch.cuda.empty_cache()

    def _places(self, weights: Weights) -> list[str | None]:
        """Each replica's device. The weights must leave a GPU some room to score in."""
        sidecar, gpus = self._sidecar, [f"cuda:{gpu}" for gpu in range(self._gpus)]
        for gpu in gpus if sidecar.share else []:
            torch.cuda.set_per_process_memory_fraction(sidecar.share, gpu)
        if len(gpus) < 2:
            return [*gpus] or [None]
        size = count_parameters(weights.config, self._trusted) * getattr(torch, self.dtype).itemsize
        needed = size + sidecar.memory_gb * GB if sidecar.memory_gb else 1.25 * size
        fits = all(needed <= usable_bytes(gpu, sidecar.share) for gpu in gpus)
        return [*gpus] if fits else ["auto"]


class Replica:
    """Finds the fastest exact way to run, for each set of weights: early ones can hide a fault."""

    def __init__(self, model: Any, max_context: int, sidecar: SidecarSettings) -> None:
        self.model, self._sidecar, self._max_context = model, sidecar, max_context
        self.runner: TreeRunner | None = None
        self._probe = probe_requests(model.config.get_text_config().vocab_size, max_context)
        self._span = 0  # the longest request that it is prepared for

    def prepare(self, span: int) -> None:
        if span > self._span:
            self.runner = None  # first, so that its cache counts as free
            self.runner = self._fastest_runner(span)
            self._span = self.runner.limits.cache if self.runner else 1 << 62

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        plainly = enumerate(run_plainly(self.model, request) for request in requests)
        span, self._span = self._span, 0  # a run that is cut short leaves no tree behind
        yield from self.runner.run(requests) if self.runner else plainly
        self._span = span

    def _fastest_runner(self, span: int) -> TreeRunner | None:
        size = sum(request.size for request in self._probe)
        for attention in ("blocks", "own") if self._may_share() else ():
            trial = TreeRunner(self.model, Limits(attention, size, size, size, 1))
            if problem := self._problem(trial):
                logger.debug("Attention of the kind %s does not serve: %s", attention, problem)
                continue
            room = sum(pool[0].nbytes for pools in trial.pools for pool in pools)
            if attention == "blocks" and self.model.device.type == "cuda":
                limits = choose_limits(self.model, "flex", room, span, self._sidecar)
                if not (problem := self._problem(trial := TreeRunner(self.model, limits))):
                    return trial
                warn_once(f"FlexAttention does not serve here, so scoring is slower: {problem}")
            del trial
            limits = choose_limits(self.model, attention, room, span, self._sidecar)
            return TreeRunner(self.model, limits)
        warn_once("This model cannot share prefixes under transformers, so scoring is slow.")
        return None

    def _may_share(self) -> bool:
        """Not where attention or state depends on where a token lies in the pass."""
        config = self.model.config.get_text_config()
        spans = [getattr(config, name, None) for name in _LOCAL_ATTENTION]
        layers = set(getattr(config, "layer_types", None) or [])
        rope = str([getattr(config, name, None) for name in ("rope_parameters", "rope_scaling")])
        return not (
            any(span and span < self._max_context for span in spans)
            or layers - {"full_attention", "sliding_attention", "chunked_attention"}
            or "dynamic" in rope  # these two look at the longest position in a pass
            or "longrope" in rope
        )

    def _problem(self, runner: TreeRunner) -> str | None:
        try:
            # In two calls, since a pass must find what an earlier one has cached.
            dict(runner.run([Request(self._probe[0].prompt, max_new_tokens=1)]))
            by_tree = [response for _, response in sorted(runner.run(self._probe))]
        except Exception as error:  # models refuse a foreign mask or cache in many ways
            return first_line(error)
        if len(runner.pools) < self.model.config.get_text_config().num_hidden_layers:
            return "some layers keep no keys."
        gap = distance(plain := self._plain(), by_tree)
        tolerance = TOLERANCE[str(self.model.dtype).removeprefix("torch.")].same_engine
        if gap <= tolerance or gap <= 2 * self._rounding(plain):
            return None
        return f"it differs from plain passes by {gap:.2g} nats a token."

    def _plain(self) -> list[Response]:
        return [run_plainly(self.model, request) for request in self._probe]

    def _rounding(self, plain: list[Response]) -> float:
        """How far the last bit of the embeddings moves this model: GPT-2, in bfloat16, far."""
        table, factor = self.model.get_input_embeddings(), 1 + torch.finfo(self.model.dtype).eps
        with table.register_forward_hook(lambda _, __, states: states * factor):
            return distance(plain, self._plain())


def _side_by_side(
    replicas: list[Replica], requests: Sequence[Request]
) -> Iterator[tuple[int, Response]]:
    def answers(replica: Replica, indexes: list[int]) -> Iterator[tuple[int, Response]]:
        for place, response in replica.run([requests[index] for index in indexes]):
            yield indexes[place], response

    parts = map(list, split_by_prefix(added_tokens(requests), len(replicas)))
    with ThreadPoolExecutor(len(replicas)) as pool:
        running = {pool.submit(next, own, None): own for own in map(answers, replicas, parts)}
        while running:
            own = running.pop(finished := next(as_completed(running)))
            if answer := finished.result():
                running[pool.submit(next, own, None)] = own
                yield answer


def _state(models: list[Any]) -> list[Any]:
    """Changes if a forward pass keeps something, as RWKV does once it has rescaled its weights."""
    return [
        (name, id(value) if isinstance(value, torch.Tensor) else value)
        for model in models
        for module in model.modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, torch.Tensor | int | float)
    ]

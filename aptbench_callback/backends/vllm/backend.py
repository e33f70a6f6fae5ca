"""The vLLM backend: one warm server, with each snapshot's weights streamed in and checked."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import pstdev
from typing import Any

import torch

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.probe import TOLERANCE, distance, next_token_request, probe_requests
from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.backends.vllm.client import answer_all
from aptbench_callback.backends.vllm.server import VllmServer
from aptbench_callback.backends.vllm.transfer import check_cache_salt, swap_weights
from aptbench_callback.base.errors import BackendError
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.model_weights import Weights
from aptbench_callback.weights.streamed import streamed_model

# Config entries that change during a run, as when Trainer saves, and mean nothing to the server.
_COSMETIC = {"dtype", "torch_dtype", "use_cache", "transformers_version", "_name_or_path"}


class VllmBackend:
    name = "vllm"

    def __init__(self, settings: Settings, runtime: Runtime, window: int, logs: Path) -> None:
        self.dtype = runtime.dtype
        self.server: VllmServer | None = None
        self._settings, self._runtime, self._window, self._logs = settings, runtime, window, logs
        self._config: Any = None
        self._compared_at: float | None = None

    def load(self, weights: Weights, progress: Callable[[], None]) -> None:
        if (config := _essentials(weights.config.to_dict())) != self._config:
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
        self.server = VllmServer(
            weights, self._settings, self._runtime, self._window, self._logs, progress
        )
        swap_weights(self.server, layers, progress)
        check_cache_salt(self.server)

    def _compare_with_transformers(self, weights: Weights, progress: Callable[[], None]) -> None:
        """Exact weights do not show that vLLM implements the model as transformers does.

        Untrained weights hide such a difference, since they find all tokens about equally likely.
        So this is repeated whenever the log-probabilities of next tokens have spread twice as wide.
        """
        vocabulary = weights.config.get_text_config().vocab_size
        [(_, next_tokens)] = self.run([next_token_request(vocabulary)])
        spread = max(pstdev(logprob for [logprob] in next_tokens.logprobs), 1.0)
        if self._compared_at and spread < 2 * self._compared_at:
            return
        probe = probe_requests(vocabulary, self._window)[0]
        [(_, served)] = self.run([probe])
        model = streamed_model(weights, getattr(torch, self.dtype), progress)
        gap = distance([run_plainly(model, probe)], [served])
        if not gap <= TOLERANCE[self.dtype].other_engine:
            raise BackendError(
                f"vLLM and transformers differ by {gap:.3g} nats a token on the same weights, so "
                "vLLM implements this model differently. Set backend=transformers."
            )
        self._compared_at = spread


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    kept = ((key, value) for key, value in config.items() if key not in _COSMETIC)
    return {key: _essentials(value) if isinstance(value, dict) else value for key, value in kept}

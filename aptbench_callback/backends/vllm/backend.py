"""The vLLM backend: one warm server, with each checkpoint's weights swapped in and checked."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.probe import TOLERANCE, distance, probe_requests
from aptbench_callback.backends.registry import Runtime
from aptbench_callback.backends.vllm.client import answer
from aptbench_callback.backends.vllm.queue import answer_all
from aptbench_callback.backends.vllm.server import VllmServer
from aptbench_callback.base.errors import BackendError
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.loading import load_model
from aptbench_callback.weights.sources import Weights

# A swap may be this many times further from transformers than the server's cold start was.
_SWAP_MARGIN = 4
# Config entries that change during a run, as when Trainer saves, and mean nothing to the server.
_COSMETIC = {"dtype", "torch_dtype", "use_cache", "transformers_version", "_name_or_path"}


class VllmBackend:
    name = "vllm"

    def __init__(self, settings: Settings, runtime: Runtime, window: int, log: Path) -> None:
        self.dtype = runtime.dtype
        self._settings, self._runtime, self._window, self._log = settings, runtime, window, log
        self._tolerance = TOLERANCE[runtime.dtype]
        self._server: VllmServer | None = None
        self._config: Any = None
        self._cold_error = 0.0
        self._expected: list[Response] = []
        self._served: list[Response] = []

    def load(self, weights: Weights, progress: Callable[[], None]) -> None:
        """vLLM can accept a swap and serve old weights, so transformers checks it on the CPU."""
        checkpoint = weights.folder
        reference = load_model(
            checkpoint, self._settings.trust_remote_code, dtype=getattr(torch, self._runtime.dtype)
        )
        probes = probe_requests(reference.config.get_text_config().vocab_size, self._window)
        expected = [run_plainly(reference, probe) for probe in probes]
        config = json.loads((checkpoint / "config.json").read_bytes())
        config = {key: value for key, value in config.items() if key not in _COSMETIC}
        if self._server and config == self._config:
            try:
                self._swap(self._server, checkpoint, reference)
                self._check_swap(expected, [answer(self._server, probe) for probe in probes])
                return
            except BackendError as error:
                logger.warning(f"Restarting vLLM after a failed swap of weights: {error}")
        del reference
        self.close()
        server = VllmServer(checkpoint, self._settings, self._runtime, self._window, self._log)
        self._server, self._config = server, config
        self._expected, self._served = expected, [answer(server, probe) for probe in probes]
        self._cold_error = distance(expected, self._served)
        if not self._cold_error <= self._tolerance.other_engine:
            raise BackendError(
                f"vLLM and transformers differ by {self._cold_error:.3g} nats a token on these "
                "weights, so vLLM is not running this model. Try backend=transformers."
            )

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if self._server is None:
            raise BackendError("No weights are loaded.")
        return answer_all(self._server, requests)

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def _swap(self, server: VllmServer, checkpoint: Path, reference: Any) -> None:
        # Beside the checkpoint, where there is room for weights. Swaps only read from the spool.
        with tempfile.TemporaryDirectory(prefix="swap-", dir=checkpoint.parent) as folder:
            _link_with_head(checkpoint, Path(folder), reference)
            call = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
            server.post("/collective_rpc", call)
        if (server.post("/reset_prefix_cache") or {}).get("success") is False:
            raise BackendError("vLLM kept its prefix cache.")

    def _check_swap(self, expected: list[Response], served: list[Response]) -> None:
        error = distance(expected, served)
        allowed = max(_SWAP_MARGIN * self._cold_error, self._tolerance.same_engine)
        # In half precision, a short stretch of training can move less than rounding does.
        stood_still = distance(served, self._served) < distance(expected, self._expected) / 10
        if not error <= allowed or stood_still:
            raise BackendError(f"it serves other weights ({error:.3g} nats a token off).")
        self._expected, self._served = expected, served


def _link_with_head(checkpoint: Path, folder: Path, model: Any) -> None:
    """Checkpoints leave a tied head out, and vLLM then keeps the old one."""
    names: set[str] = set()
    for file in checkpoint.glob("model*.safetensors"):
        (folder / file.name).symlink_to(file)
        with safe_open(file, "pt") as tensors:
            names.update(tensors.keys())
    head = model.get_output_embeddings()
    if head is not None and head.weight is model.get_input_embeddings().weight:
        name = next(f"{name}.weight" for name, module in model.named_modules() if module is head)
        if name not in names:
            save_file({name: head.weight.detach()}, folder / "model-head.safetensors")

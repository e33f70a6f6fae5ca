"""The backends, by name. Each is imported only when it is opened."""

from pathlib import Path
from typing import Any

from aptbench_callback.backends.base import Backend
from aptbench_callback.backends.runtime import Runtime, choose_runtime, require_gpus
from aptbench_callback.config.settings import Settings


def _transformers(settings: Settings, runtime: Runtime, window: int, logs: Path) -> Backend:
    from aptbench_callback.backends.hf.backend import TransformersBackend

    return TransformersBackend(settings, runtime, window)


def _vllm(settings: Settings, runtime: Runtime, window: int, logs: Path) -> Backend:
    from aptbench_callback.backends.vllm.backend import VllmBackend

    return VllmBackend(settings, runtime, window, logs)


BACKENDS = {"transformers": _transformers, "vllm": _vllm}


def open_backend(settings: Settings, config: Any, window: int, gpus: int, logs: Path) -> Backend:
    """Checks the settings against the machine. Nothing starts before the first `load`."""
    runtime = choose_runtime(settings, gpus)
    if runtime.gpus and (runtime.backend == "transformers" or runtime.gpu_bytes is None):
        import torch

        require_gpus(gpus, torch.cuda.device_count(), "torch")
    return BACKENDS[runtime.backend](settings, runtime, window, logs)

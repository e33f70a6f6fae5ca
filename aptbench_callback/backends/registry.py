"""Which backend scores, in which precision."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from aptbench_callback.backends.base import Backend
from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings

_HAS_VLLM = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"


@dataclass(frozen=True)
class Runtime:
    backend: str
    dtype: str
    gpus: int
    python: str


def open_backend(settings: Settings, config: Any, window: int, gpus: int, logs: Path) -> Backend:
    """Checks the settings against the machine. Nothing starts before the first `load`."""
    from aptbench_callback.backends.hf.backend import TransformersBackend
    from aptbench_callback.backends.vllm.backend import VllmBackend

    heads = getattr(config.get_text_config(), "num_attention_heads", None)
    runtime = choose_runtime(settings, gpus, heads)
    if runtime.backend == "vllm":
        return VllmBackend(settings, runtime, window, logs / "vllm.log")
    return TransformersBackend(settings, runtime, window)


def choose_runtime(settings: Settings, gpus: int, heads: int | None) -> Runtime:
    """`gpus` counts those in CUDA_VISIBLE_DEVICES that the sidecar was given."""
    python, backend = settings.sidecar.python or sys.executable, settings.backend
    if backend != "transformers":
        if _has_vllm(python):
            backend = "vllm"
        elif backend == "vllm" or settings.sidecar.python:
            raise UsageError(
                f"{'sidecar.python' if settings.sidecar.python else 'backend'}: {python} has no "
                "vLLM. Run `pip install vllm` in an environment of its own, and set sidecar.python "
                "to that environment's interpreter."
            )
        else:
            backend = "transformers"
    if backend == "transformers" and gpus > (seen := torch.cuda.device_count()):
        raise UsageError(f"sidecar.devices names {gpus} GPUs, but torch finds {seen} of them.")
    if backend == "vllm" and gpus and heads:
        usable = max(count for count in range(1, gpus + 1) if heads % count == 0)
        parallel = any("parallel" in name for name in settings.sidecar.vllm_args or {})
        if usable < gpus and settings.sidecar.devices and not parallel:
            raise UsageError(
                f"sidecar.devices: the model's {heads} attention heads cannot be divided among "
                f"{gpus} GPUs. Name {usable}."
            )
        gpus = usable
    automatic = "bfloat16" if gpus else "float32"
    return Runtime(backend, automatic if settings.dtype == "auto" else settings.dtype, gpus, python)


def _has_vllm(python: str) -> bool:
    try:
        command = [python, "-c", _HAS_VLLM]
        return not subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL).returncode
    except OSError as error:
        raise UsageError(f"sidecar.python: cannot run {python}: {error.strerror}.") from error

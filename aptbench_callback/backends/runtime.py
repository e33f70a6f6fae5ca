"""What this machine can score with: its GPUs, its vLLM and a precision. Imports no torch."""

import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from aptbench_callback.backends.base import Backend
from aptbench_callback.backends.gpus import find_gpus, visible_devices
from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.processes import child_environment
from aptbench_callback.config.settings import Settings

# Earlier versions cannot score a continuation after a cached prompt on a GPU. Later ones are
# untested, and may load weights in another way.
VLLM_VERSIONS = ">=0.34,<0.36"

_VLLM_VERSION = """
import importlib.metadata, importlib.util, json
try:
    version = importlib.metadata.version("vllm")
except ImportError:
    version = importlib.util.find_spec("vllm") and "unknown"
print(json.dumps(version))
"""


@dataclass(frozen=True)
class Runtime:
    backend: str
    dtype: str
    gpus: int
    python: str
    gpu_bytes: int | None = None  # of the smallest GPU, where the driver tells


def choose_runtime(settings: Settings, gpus: int, devices: Sequence[str] | None = None) -> Runtime:
    """Checks vLLM's version and the number of GPUs, without importing torch or vLLM.

    `devices` is the sidecar's CUDA_VISIBLE_DEVICES, where that is not this process's own.
    """
    python, backend = settings.sidecar.python or sys.executable, settings.backend
    if backend in ("auto", "vllm"):
        backend = "vllm" if _has_vllm(settings, python) else "transformers"
    found = find_gpus(devices or visible_devices()) if gpus else None
    if found is not None:
        require_gpus(gpus, len(found), "the NVIDIA driver")
    memory = min(gpu.bytes for gpu in found[:gpus]) if found else None
    automatic = "bfloat16" if gpus else "float32"
    dtype = automatic if settings.dtype == "auto" else settings.dtype
    return Runtime(backend, dtype, gpus, python, memory)


def require_gpus(named: int, found: int, finder: str) -> None:
    if found < named:
        raise UsageError(
            f"sidecar.devices names {named} GPU{'s' * (named > 1)}, but {finder} finds {found} "
            "of them. `nvidia-smi -L` lists this machine's GPUs."
        )


def _has_vllm(settings: Settings, python: str) -> bool:
    setting = "sidecar.python" if settings.sidecar.python else "backend"
    version = _vllm_version(python)
    if version is None and (settings.backend == "vllm" or settings.sidecar.python):
        raise UsageError(
            f"{setting}: {python} has no vLLM. Run `pip install 'vllm{VLLM_VERSIONS}'` in an "
            "environment of its own, and set sidecar.python to that environment's interpreter."
        )
    known = version and version != "unknown" and Version(version).base_version
    if known and known not in SpecifierSet(VLLM_VERSIONS):
        install = shlex.join([python, "-m", "pip", "install", f"vllm{VLLM_VERSIONS}"])
        raise UsageError(
            f"{setting}: vLLM {version} is not supported. Run `{install}`, which may change torch. "
            "Or set sidecar.python to another environment's interpreter, or backend=transformers."
        )
    return version is not None


def _vllm_version(python: str) -> str | None:
    try:
        answer = subprocess.run(
            [python, "-c", _VLLM_VERSION],
            env=child_environment(None) | {"PYTHONSAFEPATH": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
        )
        return json.loads(answer.stdout.splitlines()[-1])
    except OSError as error:
        raise UsageError(f"sidecar.python: cannot run {python}: {error.strerror}.") from error
    except (subprocess.TimeoutExpired, IndexError, ValueError) as error:
        if python == sys.executable:  # it is Python, so the machine is overloaded
            return None
        raise UsageError(f"sidecar.python: {python} does not answer as Python does.") from error


def open_backend(
    settings: Settings, config: Any, max_context: int, gpus: int, logs: Path
) -> Backend:
    """Checks the settings against the machine. Nothing starts before the first `load`."""
    runtime = choose_runtime(settings, gpus)
    if runtime.gpus and (runtime.backend == "transformers" or runtime.gpu_bytes is None):
        import torch

        require_gpus(gpus, torch.cuda.device_count(), "torch")
    if runtime.backend == "vllm":
        from aptbench_callback.backends.vllm.backend import VllmBackend

        return VllmBackend(settings, runtime, max_context, logs)
    from aptbench_callback.backends.hf.backend import TransformersBackend

    return TransformersBackend(settings, runtime, max_context)

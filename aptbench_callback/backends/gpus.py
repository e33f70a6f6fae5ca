"""This machine's NVIDIA GPUs, and which of them `sidecar.devices` names. Imports no torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pynvml

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import warn_once
from aptbench_callback.config.settings import SidecarSettings

# More than a desktop takes. Inside a container, memory is all that shows of other jobs.
_IDLE_BYTES = 1 << 30
_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # of NVIDIA, AMD and WSL


@dataclass(frozen=True)
class Gpu:
    uuid: str  # GPU-…
    kind: str
    bytes: int
    busy: bool  # with another process's work


def sidecar_devices(settings: SidecarSettings) -> list[str] | None:
    """CUDA_VISIBLE_DEVICES for `eval` and `watch`. None stands for the first visible GPU."""
    if settings.devices:
        return named_devices(settings)
    names = visible_devices()
    gpus = find_gpus(names)
    if not gpus or not gpus[0].busy:
        return None
    if idle := [name for name, gpu in zip(names, gpus, strict=False) if not gpu.busy]:
        return idle[:1]
    warn_once(f"No visible GPU is idle, so scoring shares GPU {names[0]} with another process.")
    return None


def named_devices(settings: SidecarSettings) -> list[str]:
    """`sidecar.devices`, as CUDA_VISIBLE_DEVICES must name them."""
    named, allocated = [str(device) for device in settings.devices or []], _slurm_allocation()
    if allocated is None:
        return named
    if all(name.isdigit() and int(name) < len(allocated) for name in named):
        return [allocated[int(name)] for name in named]
    own = find_gpus(allocated) or []
    for name in named:
        if name not in allocated and not any(gpu.uuid.startswith(name) for gpu in own):
            raise UsageError(
                f"sidecar.devices: GPU {name} is not among the {len(allocated)} that Slurm gave "
                "this job. Count the job's own GPUs from 0, or ask Slurm for more."
            )
    return named


def visible_devices() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(number) for number in range(len(machine_gpus() or []))]
    return _split(listed)


def find_gpus(names: Sequence[str]) -> list[Gpu] | None:
    """As CUDA reads such a list: up to the first name of no GPU. None where NVML cannot tell."""
    if (machine := machine_gpus()) is None or any(name.startswith("MIG-") for name in names):
        return None
    # NVML numbers GPUs by their place on the bus. By default, CUDA puts the fastest first.
    alike = len({gpu.kind for gpu in machine}) < 2
    same_order = alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not same_order and any(name.isdigit() for name in names):
        return None
    found = []
    for name in names:
        meant = [g for n, g in enumerate(machine) if name == str(n) or g.uuid.startswith(name)]
        if len(meant) != 1:
            break
        found += meant
    return found


def machine_gpus() -> list[Gpu] | None:
    """Also those that CUDA_VISIBLE_DEVICES hides. None if there may be some that NVML misses."""
    try:
        pynvml.nvmlInit()
        try:
            return [_describe(number) for number in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None if os.name == "nt" or any(Path(f).exists() for f in _DEVICE_FILES) else []


def _describe(number: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(number)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    users = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        kind=pynvml.nvmlDeviceGetName(handle),
        bytes=memory.total - memory.reserved,
        busy=bool(users - {os.getpid()}) or memory.used > _IDLE_BYTES,
    )


@cache  # since `eval` then narrows CUDA_VISIBLE_DEVICES
def _slurm_allocation() -> list[str] | None:
    """The job's GPUs. None outside Slurm, and where the job can reach no GPU but its own."""
    variables = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
    listed = [os.environ[name] for name in variables if name in os.environ]
    if "SLURM_JOB_ID" not in os.environ or not listed:
        return None
    if 0 < len(machine_gpus() or []) <= int(os.environ.get("SLURM_GPUS_ON_NODE") or 0):
        return None
    return _split(listed[0])


def _split(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]

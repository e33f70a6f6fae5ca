"""Which GPUs the sidecar gets.

GPUs are told apart by UUID. Numbers will not do: under Slurm, every rank may call its own GPU 0.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from aptbench_callback.backends.gpus import find_gpus, machine_gpus, named_devices
from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import SidecarSettings

_OTHER_WAYS = (
    "Or share a training GPU, with sidecar={'share': 0.2}: training then waits for each "
    "evaluation, which may use that fraction of the GPU's memory. Or only export, with "
    "mode='export', and score elsewhere or later with `aptbench watch`."
)
# By UUID. What runs there later is a sidecar of this process, and no other job.
_given_to_sidecars: set[str] = set()


class NoIdleGpuError(UsageError):
    pass


def visible_gpus() -> dict[str, str]:
    """This process's GPUs: the UUID of each, by its name in CUDA_VISIBLE_DEVICES."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return {
        (listed[index].strip() if listed[0] else str(index)): _uuid(index)
        for index in range(torch.cuda.device_count())
    }


def training_gpus(model: Any, *, uses_all: bool) -> list[str]:
    """This process's UUIDs. Offloaded parameters lie elsewhere, so the current GPU counts."""
    indexes = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    if torch.cuda.is_initialized() and not indexes:
        indexes.add(torch.cuda.current_device())
    return [*map(_uuid, range(torch.cuda.device_count()) if uses_all else sorted(indexes))]


def place(
    settings: SidecarSettings, visible: Mapping[str, str], by_rank: Sequence[Sequence[str]]
) -> list[str]:
    """The sidecar's CUDA_VISIBLE_DEVICES. Without any GPU, it scores on the CPU."""
    named = named_devices(settings)
    if settings.share is not None:
        return named or [name for name, uuid in visible.items() if uuid in by_rank[0]][:1]
    taken = {uuid for uuids in by_rank for uuid in uuids}
    for name in named:
        uuids = [visible[name]] if name in visible else [g.uuid for g in find_gpus([name]) or []]
        if taken.intersection(uuids):
            raise UsageError(
                f"sidecar.devices: training uses GPU {name}. Name free GPUs. {_OTHER_WAYS}"
            )
    if named or not visible:
        return named
    if not (spare := {name: uuid for name, uuid in visible.items() if uuid not in taken}):
        raise UsageError(
            "sidecar.devices: training uses every visible GPU. Launch fewer ranks on the first "
            f"machine, or name a GPU that CUDA_VISIBLE_DEVICES hides. {_OTHER_WAYS}"
        )
    return _take_idle(spare)


def busy_gpus(gpus: Mapping[str, str]) -> list[str]:
    """The names of those that other jobs use."""
    busy = {gpu.uuid for gpu in machine_gpus() or [] if gpu.busy} - _given_to_sidecars
    return [name for name, uuid in gpus.items() if uuid in busy]


def _take_idle(spare: Mapping[str, str]) -> list[str]:
    busy = busy_gpus(spare)
    if not (idle := [name for name in spare if name not in busy]):
        raise NoIdleGpuError(
            "sidecar.devices: other processes use every GPU that training leaves free "
            f"({', '.join(busy)}). Name one to use it all the same. {_OTHER_WAYS}"
        )
    if busy:
        logger.info(f"The sidecar leaves out the GPUs that other processes use: {', '.join(busy)}.")
    _given_to_sidecars.update(spare[name] for name in idle)
    return idle


def _uuid(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"

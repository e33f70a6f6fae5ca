"""Which GPUs the sidecar gets.

GPUs are told apart by UUID. Numbers will not do: under Slurm, every rank may call its own GPU 0.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from aptbench_callback.backends.runtime import gpu_uuids
from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import SidecarSettings

_OTHER_WAYS = (
    "Or share a training GPU, with sidecar={'share': 0.2}: training then waits for each "
    "evaluation, which may use that fraction of the GPU's memory. Or only export, with "
    "mode='export', and score elsewhere or later with `aptbench watch`."
)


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
    named = [str(device) for device in settings.devices or []]
    if settings.share is not None:
        return named or [name for name, uuid in visible.items() if uuid in by_rank[0]][:1]
    taken = {uuid for uuids in by_rank for uuid in uuids}
    for name in named:
        if taken.intersection([visible[name]] if name in visible else gpu_uuids([name]) or []):
            raise UsageError(
                f"sidecar.devices: training uses GPU {name}. Name free GPUs. {_OTHER_WAYS}"
            )
    free = [name for name, uuid in visible.items() if uuid not in taken]
    if visible and not (named or free):
        raise UsageError(
            "sidecar.devices: training uses every visible GPU. Launch fewer ranks on the first "
            f"machine, or name a GPU that CUDA_VISIBLE_DEVICES hides. {_OTHER_WAYS}"
        )
    return named or free


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)

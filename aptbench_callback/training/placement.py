"""Which GPUs the sidecar gets. A GPU is named as CUDA_VISIBLE_DEVICES names it."""

import os
from collections.abc import Collection, Sequence
from typing import Any

import torch

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import SidecarSettings

_OTHER_WAYS = (
    "Or share a training GPU, with sidecar={'share': 0.2}: training then waits for each "
    "evaluation, which may use that fraction of the GPU's memory. Or only export, with "
    "mode='export', and score elsewhere or later with `aptbench watch`."
)


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in listed.split(",")][:count]
    return [str(index) for index in range(count)]


def training_gpus(model: Any, *, uses_all: bool) -> list[str]:
    """This process's. With offloading the parameters lie elsewhere, so the current GPU counts."""
    visible = visible_gpus()
    indexes = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    if torch.cuda.is_initialized() and not indexes:
        indexes.add(torch.cuda.current_device())
    return visible if uses_all else [visible[index] for index in sorted(indexes)]


def place(
    settings: SidecarSettings, visible: Sequence[str], own: Sequence[str], taken: Collection[str]
) -> list[str]:
    """`own` are rank 0's GPUs, and `taken` those of all ranks on its machine. No GPUs: the CPU."""
    named = [str(device) for device in settings.devices or []]
    if settings.share is not None:
        return named or list(own[:1])
    if named and not all(device.isdigit() for device in taken):
        raise UsageError(
            "sidecar.devices: CUDA_VISIBLE_DEVICES names GPUs by UUID, so a number could be a "
            "training GPU. Leave sidecar.devices out, and the sidecar takes the free visible ones."
        )
    if busy := [device for device in named if device in taken]:
        raise UsageError(
            f"sidecar.devices: training uses GPU {busy[0]}. Name free GPUs. {_OTHER_WAYS}"
        )
    free = [device for device in visible if device not in taken]
    if visible and not (named or free):
        raise UsageError(
            "sidecar.devices: training uses every visible GPU. Launch fewer ranks on the first "
            f"machine, or name a GPU that CUDA_VISIBLE_DEVICES hides. {_OTHER_WAYS}"
        )
    return named or free

"""What follows from a model's size: default limits, and the disk and memory that it needs."""

import math
from dataclasses import dataclass

from aptbench_callback.config.settings import Settings

GB = 10**9
_SLOW_DISK = 0.1 * GB  # bytes a second, on a busy shared file system
# One evaluation of a million tokens, at two operations a parameter and 200 TFLOP/s.
_SCORING_S_A_PARAMETER = 2 * 1e6 / 200e12
# With Adam's state. Our files must never be why the run cannot save a checkpoint.
_CHECKPOINT_BYTES_A_PARAMETER = 16
# The one being scored, the starting weights, the newest that waits, and one being written.
SPOOLED = 4


def export_dtype(settings: Settings, *, on_gpu: bool) -> str | None:
    """What snapshots are cast to. None keeps the training precision.

    `on_gpu` is where the sidecar scores. Under mode=export it is where the job trains.
    """
    halved = settings.dtype == "bfloat16" or (settings.dtype == "auto" and on_gpu)
    return "bfloat16" if halved else None


def host_bytes(largest_layer_bytes: int, gpus: int) -> int:
    """For scoring on GPUs: allowances for the sidecar and each vLLM worker, and two layers."""
    return 4 * GB + gpus * 6 * GB + 2 * largest_layer_bytes


@dataclass(frozen=True)
class Sizing:
    parameters: int
    snapshot_bytes: int

    @property
    def timeout_s(self) -> float:
        """Time to write a snapshot twice over, since a write reports no progress."""
        return float(max(1200, math.ceil(2 * self.snapshot_bytes / _SLOW_DISK)))

    @property
    def final_wait_s(self) -> float:
        """Time to read and score the snapshot in hand, and to write, read and score the last."""
        moving = 3 * self.snapshot_bytes / _SLOW_DISK
        return float(max(600, math.ceil(moving + 2 * self.parameters * _SCORING_S_A_PARAMETER)))

    def fill_in(self, settings: Settings) -> Settings:
        """With the limits that the user has not set."""
        wait_s = self.final_wait_s * (1 + (settings.merge or 0))  # a mean reads that many more
        limits = {"timeout_s": self.timeout_s, "final_wait_s": wait_s}
        sidecar = limits | settings.sidecar.model_dump(exclude_unset=True)
        given = settings.model_dump(exclude_unset=True) | {"sidecar": sidecar}
        limit_gb = float(max(200, math.ceil(self.most_bytes(settings) / GB)))
        return Settings.model_validate({"export_limit_gb": limit_gb} | given)

    def most_bytes(self, settings: Settings) -> int:
        """Of snapshots on disk at once."""
        return (SPOOLED + (settings.merge or 0)) * self.snapshot_bytes

    def reserve_bytes(self, settings: Settings) -> float:
        """The disk space that snapshots must leave free."""
        if settings.min_free_gb is None:
            return _CHECKPOINT_BYTES_A_PARAMETER * self.parameters
        return settings.min_free_gb * GB

"""The only collectives that the callback makes. None may sit inside an error handler."""

import json
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from aptbench_callback.weights.shards import collective_device

# Gloo's thread aborts the process if it lets go of a tensor as Python exits, and ours is a run's
# last collective. While a view holds the tensor, that thread has no need of Python.
_recent_views: deque[torch.Tensor] = deque(maxlen=16)


class Ranks:
    def __init__(self) -> None:
        together = dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if together else 0
        self.world: int = dist.get_world_size() if together else 1

    def all_reduce_max(self, *values: int) -> list[int]:
        """For each flag or count, the highest that any rank has."""
        if self.world == 1:
            return [int(value) for value in values]
        tensor = torch.tensor(values, dtype=torch.int64, device=collective_device())
        if tensor.is_cpu:
            _recent_views.append(tensor[:])
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, sent as JSON, where torch's object collectives would pickle it."""
        if self.world == 1:
            return [value]
        encoded = json.dumps(value, default=str).encode()  # a setting may hold a Path
        [size] = self.all_reduce_max(len(encoded))
        own = torch.tensor(list(encoded.ljust(size)), dtype=torch.uint8, device=collective_device())
        everyone = [torch.empty_like(own) for _ in range(self.world)]
        dist.all_gather(everyone, own)
        return [json.loads(bytes(tensor.tolist())) for tensor in everyone]


def wait_while(anyone_waits: Callable[[], int]) -> None:
    """Asks again and again: many short collectives, so that none can time out."""
    pause = 0.005
    while anyone_waits():
        time.sleep(pause)
        pause = min(pause * 2, 0.2)

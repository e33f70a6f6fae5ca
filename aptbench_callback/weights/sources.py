"""The weights that a backend loads: a saved checkpoint, or a snapshot of a training run."""

import re
import shutil
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open

from aptbench_callback.store.spool import Snapshot
from aptbench_callback.weights.assemble import assemble, skeleton
from aptbench_callback.weights.loading import load_config

_LAYER = re.compile(r".*?\.\d+\.|.*\.|")


class Weights(Protocol):
    config: Any
    folder: Path  # holds config.json and the model's own code

    def layers(self, dtype: torch.dtype) -> Iterator[dict[str, torch.Tensor]]:
        """A layer at a time, under the names that `save_pretrained` gives."""


class SavedWeights:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder, self.config = folder, load_config(folder, trust_remote_code)

    def layers(self, dtype: torch.dtype) -> Iterator[dict[str, torch.Tensor]]:
        files = [safe_open(path, "pt") for path in self.folder.glob("model*.safetensors")]
        holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        for _, names in groupby(sorted(holders), key=lambda name: _LAYER.findall(name)[0]):
            layer = {name: holders[name].get_tensor(name) for name in names}
            yield {name: t.to(dtype) if t.is_floating_point() else t for name, t in layer.items()}


def snapshot_weights(
    snapshot: Snapshot, described: Path, trust_remote_code: bool, progress: Callable[[], None]
) -> Weights:
    """`described` is the model folder of the launch that took the snapshot."""
    # The launch's config knows where a model's own code is. The snapshot's has today's values.
    first = load_config(described, trust_remote_code)
    values, _ = first.get_config_dict(snapshot.path)
    if hasattr(first, "auto_map"):
        values["auto_map"] = first.auto_map
    config = type(first).from_dict(values, name_or_path=str(described))
    assemble(snapshot.slices_files(), skeleton(config, trust_remote_code), snapshot.model, progress)
    for file in described.glob("*.py"):
        shutil.copy(file, snapshot.model)
    return SavedWeights(snapshot.model, trust_remote_code)

"""The plain mean of several sets of weights, taken in float32 as each layer is read."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.weights.model_weights import Layer, SnapshotWeights, Weights
from aptbench_callback.weights.slices import TensorReader

_SHARD_BYTES = 2 * 10**9


def mean_of(members: Sequence[Weights]) -> Weights:
    """They must be of one config. What is no floating-point number comes from the last."""
    return SnapshotWeights(members[-1].folder, members[-1].skeleton, _MeanReader(members))


class _MeanReader(TensorReader):
    def __init__(self, members: Sequence[Weights]) -> None:
        self._members = [weights.live_readers(torch.float32) for weights in members]
        if not self._members[-1]:
            raise EvaluationError("Merging saved models takes transformers 5, and no quantizer.")
        if any(own.keys() != self._members[-1].keys() for own in self._members):
            raise EvaluationError("The weights to merge do not have the same tensors.")
        live = members[-1].skeleton.state_dict()
        self.shapes = {name: tuple(live[name].shape) for name in self._members[-1]}
        self.dtypes = {
            n: torch.float32 if t.is_floating_point() else t.dtype for n, t in live.items()
        }

    @torch.inference_mode()
    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        sums: Layer = {}
        for readers in self._members:
            for read in {readers[name] for name in targets}:
                for name, tensor in read().items():
                    adds = name in sums and tensor.is_floating_point()
                    sums[name] = sums[name].add_(tensor) if adds else tensor.to(self.dtypes[name])
        for name, target in targets.items():
            total = sums[name]
            target.copy_(total.div_(len(self._members)) if total.is_floating_point() else total)


def save_weights(weights: Weights, dtype: torch.dtype, folder: Path) -> None:
    """As `save_pretrained` does, with one shard in memory at a time."""
    shards: list[list[str]] = []
    held: Layer = {}

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.part", {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for layer in weights.layers(dtype):
        if sum(tensor.nbytes for tensor in held.values()) > _SHARD_BYTES:
            flush()
        held |= {name: tensor.clone() for name, tensor in layer.items()}  # none may be a view
    flush()
    files = [f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
    for number, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / f"{number}.part").rename(folder / file)
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = json.dumps({"metadata": {}, "weight_map": places}, indent=1)
        (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
    weights.config.dtype = dtype
    weights.config.to_json_file(folder / "config.json")

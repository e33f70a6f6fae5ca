"""Turns a snapshot into a checkpoint folder, as `save_pretrained` would have written it."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers import __version__ as transformers_version

from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.weights.slices import SliceReader

_FILE_BYTES = 256 << 20
_LAYER = re.compile(r".*?\.\d+\.|.*\.|")


def skeleton(config: Any, trust_remote_code: bool) -> Any:
    """The model that a config describes, with no memory behind its tensors."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)


def layout_problem(model: Any, shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Why tensors of these names and shapes are not the whole of that model."""
    expected = model.state_dict(keep_vars=True)
    for name, shape in shapes.items():
        if name not in expected:
            return f"{name} is no part of {type(model).__name__}"
        if tuple(shape) != tuple(expected[name].shape):
            return f"{name} has shape {tuple(shape)}, not {tuple(expected[name].shape)}"
    tied = defaultdict(list)
    for name, tensor in expected.items():
        tied[id(tensor)].append(name)
    absent = (names[0] for names in tied.values() if shapes.keys().isdisjoint(names))
    return next((f"{name} is missing" for name in absent), None)


def assemble(files: Sequence[Path], model: Any, folder: Path, progress: Callable[[], None]) -> None:
    """`model` is the skeleton. Holds a layer or one output file in memory, whichever is larger."""
    reader = SliceReader(files)
    if problem := layout_problem(model, reader.shapes):
        raise EvaluationError(f"The snapshot is torn: {problem}.")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(_batches(reader, model), start=1):
        name = f"model-{number:05d}.safetensors"
        save_file(tensors, folder / name, metadata={"format": "pt"})
        model.config.dtype = max(tensors.values(), key=torch.numel).dtype
        weight_map |= dict.fromkeys(tensors, name)
        progress()
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file(folder / "config.json")


def _batches(reader: SliceReader, model: Any) -> Iterator[dict[str, torch.Tensor]]:
    batch: dict[str, torch.Tensor] = {}
    # A layer at a time, since a checkpoint's tensor may be made from several live ones.
    for _, names in groupby(sorted(reader.shapes), key=lambda name: _LAYER.findall(name)[0]):
        live = {name: _finite(name, reader.join(name)) for name in names}
        for name, tensor in _as_saved(model, live).items():
            # Unpacked experts are views of one buffer, which safetensors takes for tied tensors.
            owns_memory = (
                tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
            )
            batch[name] = (
                tensor if owns_memory else tensor.clone(memory_format=torch.contiguous_format)
            )
        if sum(tensor.nbytes for tensor in batch.values()) >= _FILE_BYTES:
            yield batch
            batch = {}
    if batch:
        yield batch


def _as_saved(model: Any, live: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if transformers_version.startswith("4."):  # which saves language models as they are
        return live
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, live)


def _finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise EvaluationError(f"The weights hold NaN or infinity, in {name}.")
    return tensor

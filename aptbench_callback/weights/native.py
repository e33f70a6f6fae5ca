"""Reads DeepSpeed ZeRO and torch.distributed.checkpoint files, and a converter's state dict.

Only the model's tensors are read, a megabyte at a time, straight into the tensors that need them.
"""

import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from aptbench_callback.base.errors import EvaluationError, describe
from aptbench_callback.weights.model_config import load_config, skeletons
from aptbench_callback.weights.pickles import StoredTensor, read_pickle, read_saved
from aptbench_callback.weights.slices import TensorReader
from aptbench_callback.weights.sources import (
    SavedWeights,
    SnapshotWeights,
    Weights,
    as_saved,
    choose_model,
    layout_problem,
)

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_CHUNK_BYTES, _OPEN_FILES = 1 << 20, 8


class _Item(NamedTuple):
    """A stretch of a .distcp file. It is opened when it is needed, since there can be millions."""

    path: Path
    start: int
    length: int


class _Piece(NamedTuple):
    corner: tuple[int, ...]  # a single number counts along the flattened tensor
    shape: tuple[int, ...]
    source: StoredTensor | _Item

    def stored(self) -> StoredTensor:
        stored = read_saved(*self.source) if isinstance(self.source, _Item) else self.source
        if stored.shape != self.shape:
            raise ValueError(f"a tensor in {stored.path.name} has another shape than it should")
        return stored


@dataclass(frozen=True)
class _Entry:
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Sequence[_Piece]
    parent: tuple[Any, ...] = ()  # the keys that lead to its state dict


def read_index(files: Sequence[Path]) -> dict[str, _Entry]:
    """Where each tensor lies. Raises unless all files are there, whole and safe to read."""
    with _reading():
        if files[0].name == ".metadata":
            return _distributed_index(files[0])
        if files[0].name.endswith("_states.pt"):
            return _zero_index(files)
        return {name: entry for file in files for name, entry in _whole(read_saved(file)).items()}


def distributed_files(metadata: bytes) -> list[str]:
    """The files that the index of a torch.distributed checkpoint names."""
    with _reading():
        records = read_pickle(Path(".metadata"), metadata).state["storage_data"].values()
        return sorted({record.state["relative_path"] for record in records})


def native_weights(folder: Path, files: Sequence[Path], trust_remote_code: bool) -> Weights:
    """`folder` holds the config."""
    config = load_config(folder, trust_remote_code)
    index = {_WRAPPERS.sub("", name): entry for name, entry in read_index(files).items()}
    with _reading():
        reader = _Reader(_select_model(index, list(skeletons(config, trust_remote_code))))
    skeleton, problem = choose_model(config, trust_remote_code, reader.shapes, layout_problem)
    if not problem:
        return SnapshotWeights(folder, skeleton, reader)
    # The names of a saved model, or of an older transformers, which transformers itself maps.
    saved = SavedWeights(folder, trust_remote_code, reader)
    if not (renamed := _RenamedReader(saved, skeleton)).shapes:
        raise EvaluationError(f"The checkpoint does not match its config.json: {problem}.")
    return SnapshotWeights(folder, skeleton, renamed)


def _whole(state: Mapping[str, Any]) -> dict[str, _Entry]:
    return {
        name: _Entry(t.shape, t.dtype, [_Piece((0,) * len(t.shape), t.shape, t)])
        for name, t in state.items()
        if isinstance(t, StoredTensor)
    }


def _zero_index(files: Sequence[Path]) -> dict[str, _Entry]:
    if files[0].name.startswith("mp_rank"):  # below stage 3, one file holds the whole model
        return _whole(read_saved(files[0])["module"])
    models, optimizers = (
        sorted((f for f in files if f.name.endswith(end)), key=_rank)
        for end in ("model_states.pt", "optim_states.pt")
    )
    if not (models and optimizers):
        raise ValueError("the ranks' model and optimizer files are not all there")
    if short := next((file for file in models if not zipfile.is_zipfile(file)), None):
        raise ValueError(f"{short.name} is cut short")
    first, groups = read_saved(models[0]), []
    for rank, file in enumerate(optimizers):
        state = read_saved(file)["optimizer_state_dict"]
        if (rank, len(optimizers)) != (_rank(file), state["partition_count"]):
            raise ValueError(f"{len(optimizers)} of {state['partition_count']} ranks have saved")
        if state.get("ds_zero_partition_groups"):
            raise EvaluationError("ZeRO-3 with expert parallelism needs --convert.")
        groups.append(state["fp32_flat_groups"])
    module = _whole(first["module"])
    index = {name: module[name] for name in first["buffer_names"] if name in module}

    def add(name: str, shape: tuple[int, ...], shards: Sequence[StoredTensor]) -> None:
        """Equal shards, of which the last ones are padded."""
        size, share = math.prod(shape), shards[0].shape[0]
        pieces = [
            _Piece((rank * share,), (length,), shard.narrow(0, length))
            for rank, shard in enumerate(shards)
            if (length := min(share, size - rank * share)) > 0
        ]
        # The master weights are rounded as the model's own are.
        index[name] = _Entry(shape, module.get(name, shards[0]).dtype, pieces)

    group = offset = 0
    for name, shape in (pair for shapes in first["param_shapes"] for pair in shapes.items()):
        share = -(-math.prod(shape) // len(groups))
        while share and offset == groups[0][group].shape[0]:
            group, offset = group + 1, 0
        add(name, shape, [flat[group].narrow(offset, share) for flat in groups])
        offset += share
    if offset != sum(flat.shape[0] for flat in groups[0][group:]):
        raise ValueError("the optimizer's weights are not those of the model's tensors")
    if frozen := first.get("frozen_param_shapes"):
        fragments = [read_saved(file)["frozen_param_fragments"] for file in models]
        for name, shape in frozen.items():
            if fragments[0][name].dtype == torch.int8:
                raise EvaluationError("ZeRO-3 with quantized weights needs --convert.")
            add(name, shape, [own[name] for own in fragments])
    shared = (first.get("shared_params") or {}).items()
    return index | {name: index[same] for name, same in shared if same in index}


def _rank(file: Path) -> int:
    return int(file.name.partition("zero_pp_rank_")[2].partition("_")[0])


def _distributed_index(path: Path) -> dict[str, _Entry]:
    metadata, items, ends = read_pickle(path).state, {}, dict[str, int]()
    for key, record in metadata["storage_data"].items():
        name, start, length = (record.state[k] for k in ("relative_path", "offset", "length"))
        if record.state.get("transform_descriptors") or Path(name).name != name:
            raise EvaluationError("A compressed or scattered checkpoint needs --convert.")
        ends[name] = max(ends.get(name, 0), start + length)
        items[key.state["fqn"], key.state.get("offset")] = name, start, length
    files = {name: path.with_name(name) for name in ends}
    for name, end in ends.items():
        if not files[name].is_file() or files[name].stat().st_size < end:
            raise ValueError(f"{name} is missing or cut short")
    index, keys = {}, metadata.get("planner_data") or {}
    for name, record in metadata["state_dict_metadata"].items():
        if tensor := record.state:  # other values have none, and are never unpickled
            pieces = []
            for chunk in (c.state for c in tensor["chunks"] if 0 not in c.state["sizes"]):
                file, start, length = items[name, chunk["offsets"]]
                item = _Item(files[file], start, length)
                pieces.append(_Piece(chunk["offsets"], chunk["sizes"], item))
            dtype, parent = tensor["properties"].state[0], tuple(keys.get(name, ())[:-1])
            index[name] = _Entry(tensor["size"], dtype, pieces, parent)
    return index


def _select_model(index: dict[str, _Entry], models: Sequence[Any]) -> dict[str, _Entry]:
    """The state dict that holds the model's embeddings, without the keys that lead to it."""
    anchors = []  # the embeddings' name in the live model, and in its checkpoints
    for model in models:
        weight = model.get_input_embeddings().weight
        live = next(name for name, own in model.named_parameters() if own is weight)
        anchors += [(model, weight, name) for name in (*as_saved(model, {live: weight}), live)]
    for model, weight, anchor in anchors:  # noqa: B007
        ends = [name.removesuffix(anchor) for name in index if f".{name}".endswith(f".{anchor}")]
        if prefixes := [prefix for prefix in ends if not re.search(r"(^|\.)optim", prefix)]:
            break
    else:
        example = min(index, key=lambda name: ("embed" not in name, len(name)), default="nothing")
        raise EvaluationError(
            f"The checkpoint's tensors do not have Hugging Face's names: it has {example}, and no "
            f"{anchors[0][2]}. Give the trainer's own converter: "
            "--convert 'COMMAND {checkpoint} {output}' (see docs/recipes.md)."
        )
    if len(prefixes) > 1:
        raise EvaluationError(
            f"The checkpoint holds several models: {' and '.join(p + anchor for p in prefixes)}. "
            "Write out the one to score with --convert."
        )
    [prefix], parent = prefixes, index[prefixes[0] + anchor].parent
    chosen = {
        name.removeprefix(prefix): entry
        for name, entry in index.items()
        if name.startswith(prefix) and entry.parent == parent and "." in name.removeprefix(prefix)
    }
    # A tied head is saved again under its own name.
    for name, own in model.named_parameters(remove_duplicate=False):
        if own is weight and name != anchor and name in chosen:
            head, embeddings = (
                [(piece.corner, piece.stored().content) for piece in chosen[key].pieces]
                for key in (name, anchor)
            )
            if head == embeddings:
                del chosen[name]
    return chosen


class _Reader(TensorReader):
    def __init__(self, index: Mapping[str, _Entry]) -> None:
        self._index = index
        self.shapes = {name: entry.shape for name, entry in index.items()}
        self.dtypes = {name: entry.dtype for name, entry in index.items()}
        for name, entry in index.items():
            sizes = {piece.corner: math.prod(piece.shape) for piece in entry.pieces}
            if sum(sizes.values()) != math.prod(entry.shape):
                raise ValueError(f"the parts of {name} do not make it whole")
        paths = {piece.source.path for entry in index.values() for piece in entry.pieces}
        self._dates = {path: path.stat().st_mtime_ns for path in paths}

    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        by_file = defaultdict(list)
        for name in targets:
            for piece in self._index[name].pieces:
                by_file[piece.source.path].append((name, piece))

        @torch.inference_mode()  # see TensorReader.read
        def read_file(path: Path) -> None:
            with _reading(), path.open("rb") as file:
                for name, piece in by_file[path]:
                    region = targets[name].view(-1) if len(piece.corner) == 1 else targets[name]
                    for dim, place in enumerate(zip(piece.corner, piece.shape, strict=True)):
                        region = region.narrow(dim, *place)
                    self._copy(file, name, piece.stored(), region)
                # A trainer that saves this step again writes into the file that we have linked.
                if path.stat().st_mtime_ns != self._dates[path]:
                    raise EvaluationError(f"{path.name} changed while it was being read.")

        with ThreadPoolExecutor(_OPEN_FILES) as pool:
            list(pool.map(read_file, by_file))

    def _copy(self, file: BinaryIO, name: str, stored: StoredTensor, region: torch.Tensor) -> None:
        size = stored.span * stored.dtype.itemsize
        if size > _CHUNK_BYTES:  # halve it where its numbers lie farthest apart
            steps = [step * (n > 1) for n, step in zip(stored.shape, stored.stride, strict=True)]
            dim, position = steps.index(max(steps)), stored.position
            for half in region.chunk(2, dim):
                part = stored._replace(position=position, shape=tuple(half.shape))
                self._copy(file, name, part, half)
                position += half.shape[dim] * steps[dim] * stored.dtype.itemsize
        elif size:
            raw = torch.empty(size, dtype=torch.uint8)
            file.seek(stored.position)
            if file.readinto(raw.numpy().data) < size:  # type: ignore[attr-defined]
                raise ValueError(f"{stored.path.name} is cut short")
            data = raw.view(stored.dtype).as_strided(stored.shape, stored.stride)
            data = data.to(self.dtypes[name])
            checked = data.is_floating_point() and data.itemsize > 1
            if checked and not all(map(math.isfinite, data.aminmax())):
                raise EvaluationError(f"The weights hold NaN or infinity, in {name}.")
            region.copy_(data)


class _RenamedReader(TensorReader):
    """Gives the tensors of a saved model under the live model's names, a layer at a time."""

    def __init__(self, saved: Weights, skeleton: Any) -> None:
        self._readers, live = saved.live_readers(torch.float32), skeleton.state_dict()
        self.shapes = {name: tuple(live[name].shape) for name in self._readers}
        self.dtypes = {name: live[name].dtype for name in self._readers}

    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        for read in {self._readers[name] for name in targets}:
            for name, tensor in read().items():
                if name in targets:
                    targets[name].copy_(tensor)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except EvaluationError:
        raise
    except Exception as error:  # a damaged pickle can make anything of any value
        cause = str(error) if type(error) is ValueError else describe(error)
        raise EvaluationError(f"The checkpoint is not whole, or is damaged: {cause}.") from error

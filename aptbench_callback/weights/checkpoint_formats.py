"""The formats of saved weights: one class for each, which finds its files and reads them."""

import io
import json
import math
import pickle
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from zlib_ng.zlib_ng import crc32

from aptbench_callback.base.entry_points import guarded, installed
from aptbench_callback.base.errors import EvaluationError, UsageError, describe
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.checkpoint_sources import Location
from aptbench_callback.weights.model_config import load_config, skeletons
from aptbench_callback.weights.model_weights import (
    SavedWeights,
    SnapshotWeights,
    Weights,
    as_saved,
    choose_model,
    layout_problem,
    weight_names,
)
from aptbench_callback.weights.slices import TensorReader

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
ANY_CONVERTER = "--convert 'COMMAND {checkpoint} {output}' (see docs/recipes.md)"
# What trainers save beside the weights. It is never imported: a Record takes its place.
_RECORDS = {
    "builtins": "getattr",  # how some Pythons pickle a member of an enum
    "argparse": "Namespace",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "deepspeed.runtime.fp16.loss_scaler": "LossScaler DynamicLossScaler LossScaleProfile",
    "deepspeed.runtime.zero.config": "ZeroStageEnum",
    "deepspeed.utils.tensor_fragment": "fragment_address",
}
# The plain data in a .metadata, which `torch.load` cannot read.
_METADATA = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
    "BytesStorageMetadata ChunkStorageMetadata TensorStorageMetadata _MEM_FORMAT_ENCODING",
}
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_THREADS = 4


class Record:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _METADATA.get(module, "").split():
            return super().find_class(module, name)
        if name in _RECORDS.get(module, "").split():
            return Record
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")  # in torch's words


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except EvaluationError:
        raise
    except Exception as error:  # a damaged pickle can make anything of any value
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise EvaluationError(
                f"The checkpoint is refused: it holds a pickled {refused[1]!r}, and loading that "
                "could run code. If you trust the checkpoint, give its converter with --convert."
            ) from None
        cause = str(error) if type(error) is ValueError else describe(error)
        raise EvaluationError(f"The checkpoint is not whole, or is damaged: {cause}.") from error


@_reading()
def load_metadata(content: bytes) -> Any:
    """The index of a torch.distributed checkpoint."""
    return _MetadataUnpickler(io.BytesIO(content)).load()


@_reading()
def load_saved(path: Path) -> Any:
    """What `torch.save` wrote. Its tensors are read from the file as they are used."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path.name} is cut short, or is not from torch.save")
    names = [f"{module}.{name}" for module, names in _RECORDS.items() for name in names.split()]
    with torch.serialization.safe_globals([(Record, name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Callable[[torch.Tensor], object]
    parent: tuple[Any, ...] = ()  # the keys that lead to its state dict


Index = dict[str, _Entry]


class Format(ABC):
    name: str
    marks: tuple[str, ...]  # patterns for the files that tell it

    @abstractmethod
    def open(self, folder: Path, files: Sequence[Path], settings: Settings) -> Weights:
        """`folder` holds the config."""

    def files(self, folder: Location, names: Collection[str]) -> list[str]:
        """Those of a folder's files that hold the weights. Raises UsageError if any is missing."""
        return matching(names, self.marks)

    def require_whole(self, files: Sequence[Path]) -> None:
        """Raises if a file is cut short."""
        require_whole_files(files)


class HuggingFace(Format):
    name = "Hugging Face"
    marks = ("model.safetensors*", "model-*-of-*.safetensors", "adapter_config.json")

    def open(self, folder: Path, files: Sequence[Path], settings: Settings) -> Weights:
        return SavedWeights(folder, settings.trust_remote_code)

    def files(self, folder: Location, names: Collection[str]) -> list[str]:
        return weight_names(folder, names)


class _Pickled(Format):
    @abstractmethod
    def index(self, files: Sequence[Path]) -> Index: ...

    def open(self, folder: Path, files: Sequence[Path], settings: Settings) -> Weights:
        return _indexed_weights(folder, self.index(files), settings.trust_remote_code)

    def require_whole(self, files: Sequence[Path]) -> None:
        self.index(files)


class ZeRO(_Pickled):
    name = "DeepSpeed ZeRO"
    marks = ("*mp_rank_*_states.pt",)

    def files(self, folder: Location, names: Collection[str]) -> list[str]:
        if any(re.search(r"mp_rank_(?!00_)|^layer_\d+.*states|expert", name) for name in names):
            raise UsageError(
                f"{folder} is a DeepSpeed checkpoint with tensor, pipeline or expert parallelism. "
                f"Give the trainer's own converter: {ANY_CONVERTER}."
            )
        # Below stage 3, one file holds the whole model.
        return matching(names, ["mp_rank_00_model_states.pt"]) or matching(names, self.marks)

    @_reading()
    def index(self, files: Sequence[Path]) -> Index:
        """DeepSpeed's own reader would run any pickle."""
        if files[0].name.startswith("mp_rank"):  # below stage 3, one file holds the whole model
            return _tensor_index(load_saved(files[0])["module"])
        models, optimizers = (
            sorted((f for f in files if f.name.endswith(end)), key=_rank)
            for end in ("model_states.pt", "optim_states.pt")
        )
        if not (models and optimizers):
            raise ValueError("the ranks' model and optimizer files are not all there")
        if short := next((file for file in models if not zipfile.is_zipfile(file)), None):
            raise ValueError(f"{short.name} is cut short")
        first, groups = load_saved(models[0]), []
        for rank, file in enumerate(optimizers):
            state = load_saved(file)["optimizer_state_dict"]
            ranks = state["partition_count"]
            if (rank, len(optimizers)) != (_rank(file), ranks):
                raise ValueError(f"{len(optimizers)} of {ranks} ranks have saved")
            if state.get("ds_zero_partition_groups"):
                raise EvaluationError("ZeRO-3 with expert parallelism needs --convert.")
            groups.append(state["fp32_flat_groups"])
        module = _tensor_index(first["module"])
        index = {name: module[name] for name in first["buffer_names"] if name in module}

        def add(name: str, shape: tuple[int, ...], shards: Sequence[torch.Tensor]) -> None:
            """Equal shards, of which the last ones are padded."""
            dtype = module.get(name, shards[0]).dtype  # so master weights are rounded alike
            if sum(map(len, shards)) < math.prod(shape):
                raise ValueError(f"the parts of {name} do not make it whole")

            def fill(target: torch.Tensor) -> None:
                for part, shard in zip(target.view(-1).split(len(shards[0])), shards, strict=False):
                    part.copy_(shard[: len(part)].to(dtype))

            index[name] = _Entry(tuple(shape), dtype, fill)

        group = offset = 0
        for name, shape in (pair for shapes in first["param_shapes"] for pair in shapes.items()):
            share = -(-math.prod(shape) // len(groups))
            while share and offset == groups[0][group].shape[0]:
                group, offset = group + 1, 0
            add(name, shape, [flat[group].narrow(0, offset, share) for flat in groups])
            offset += share
        if offset != sum(flat.shape[0] for flat in groups[0][group:]):
            raise ValueError("the optimizer's weights are not those of the model's tensors")
        if frozen := first.get("frozen_param_shapes"):
            fragments = [load_saved(file)["frozen_param_fragments"] for file in models]
            for name, shape in frozen.items():
                if fragments[0][name].dtype == torch.int8:
                    raise EvaluationError("ZeRO-3 with quantized weights needs --convert.")
                add(name, shape, [own[name] for own in fragments])
        shared = (first.get("shared_params") or {}).items()
        return index | {name: index[same] for name, same in shared if same in index}


class Distributed(_Pickled):
    name = "torch.distributed"
    marks = ("*.distcp",)

    def files(self, folder: Location, names: Collection[str]) -> list[str]:
        if ".metadata" not in names:
            raise UsageError(f"{folder} is not whole: it has no .metadata, which is written last.")
        content = (folder / ".metadata").read_bytes()
        with _reading():  # a launch with more ranks may have left files that the index omits
            places = load_metadata(content).storage_data.values()
            files = sorted({place.relative_path for place in places})
        if absent := [name for name in files if name not in names]:
            raise UsageError(f"{folder} is not whole: {absent[0]} is missing.")
        return [".metadata", *files]

    @_reading()
    def index(self, files: Sequence[Path]) -> Index:
        """The first file is the .metadata."""
        from torch.distributed import checkpoint as dcp  # which takes a second

        folder, metadata = files[0].parent, load_metadata(files[0].read_bytes())
        sizes = {file.name: file.stat().st_size for file in files}
        for place in metadata.storage_data.values():
            if sizes[place.relative_path] < place.offset + place.length:
                raise ValueError(f"{place.relative_path} is cut short")
        reader = dcp.FileSystemReader(folder)  # `dcp.load` would unpickle the .metadata unchecked
        reader.set_up_storage_reader(metadata, is_coordinator=True)

        def fill(name: str, target: torch.Tensor) -> None:
            planner = dcp.DefaultLoadPlanner(
                flatten_state_dict=False, flatten_sharded_tensors=False
            )
            planner.set_up_planner({name: target}, metadata, is_coordinator=True)
            reader.read_data(planner.create_local_plan(), planner).wait()

        index, keys = {}, metadata.planner_data or {}
        for name, saved in metadata.state_dict_metadata.items():
            if isinstance(saved, dcp.TensorStorageMetadata):  # any other value is a pickle
                parts = {chunk.offsets: chunk.sizes.numel() for chunk in saved.chunks}
                if sum(parts.values()) != saved.size.numel():
                    raise ValueError(f"the parts of {name} do not make it whole")
                dtype, parent = saved.properties.dtype, tuple(keys.get(name, ())[:-1])
                index[name] = _Entry(tuple(saved.size), dtype, partial(fill, name), parent)
        return index


class StateDict(_Pickled):
    """As litgpt's converter writes it, and as older hub models are published."""

    name = "state dict"
    marks = ("model.pth", "pytorch_model.bin", "pytorch_model-*-of-*.bin")

    def files(self, folder: Location, names: Collection[str]) -> list[str]:
        files = matching(names, self.marks)
        counts = {int(count) for name in files for count in re.findall(r"-of-(\d+)\.", name)}
        if (counts or {1}) != {len(files)}:
            raise UsageError(f"{folder} is not whole: {', '.join(files)} are not one save's files.")
        return files

    @_reading()
    def index(self, files: Sequence[Path]) -> Index:
        return _tensor_index(dict(pair for file in files for pair in load_saved(file).items()))


class _Extension(Format):
    def __init__(self, name: str, kind: Any) -> None:
        self.name, self.marks, self._kind = name, tuple(kind.marks), kind

    def open(self, folder: Path, files: Sequence[Path], settings: Settings) -> Weights:
        try:
            tensors = self._kind(settings.options(self.name)).tensors(files)
        except Exception as error:
            raise EvaluationError(f"The extension {self.name} failed: {describe(error)}") from error
        return _indexed_weights(folder, _tensor_index(tensors), settings.trust_remote_code)


HUGGING_FACE = HuggingFace()


@cache
def formats() -> list[Format]:
    """The best first."""
    found: list[Format] = [HUGGING_FACE, ZeRO(), Distributed(), StateDict()]
    for name, entry in installed("formats").items():
        with guarded(name):
            found.append(_Extension(name, entry.load()))
    return found


def matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatchcase(name, p) for p in patterns))


def require_whole_files(files: Sequence[Path]) -> None:
    """As far as each tells by itself. Archives and safetensors know their length."""
    for file in files:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix == ".distcp" and not file.with_name(".metadata").is_file():
            raise ValueError("it has no .metadata, which is written last.")
        elif file.name.startswith(("config", "tokenizer")) and file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix in TORCH_SUFFIXES:
            with file.open("rb") as stream:
                start = stream.read(4)
            if start == b"PK\x03\x04" and not zipfile.is_zipfile(file):
                raise ValueError(f"{file.name} is cut short.")


def _indexed_weights(folder: Path, index: Index, trust_remote_code: bool) -> Weights:
    """`folder` holds the config."""
    config = load_config(folder, trust_remote_code)
    index = {_WRAPPERS.sub("", name): entry for name, entry in index.items()}
    reader = _Reader(_select_model(index, list(skeletons(config, trust_remote_code))))
    skeleton, problem = choose_model(config, trust_remote_code, reader.shapes, layout_problem)
    if not problem:
        return SnapshotWeights(folder, skeleton, reader)
    # The names of a saved model, or of an older transformers, which transformers itself maps.
    saved = SavedWeights(folder, trust_remote_code, reader)
    if not (renamed := _RenamedReader(saved, skeleton)).shapes:
        raise EvaluationError(f"The checkpoint does not match its config.json: {problem}.")
    return SnapshotWeights(folder, skeleton, renamed)


def _tensor_index(state: Mapping[str, Any]) -> Index:
    return {
        name: _Entry(tuple(t.shape), t.dtype, partial(torch.Tensor.copy_, other=t))
        for name, t in state.items()
        if isinstance(t, torch.Tensor)
    }


def _rank(file: Path) -> int:
    return int(file.name.partition("zero_pp_rank_")[2].partition("_")[0])


def _select_model(index: Index, models: Sequence[Any]) -> Index:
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
            f"{anchors[0][2]}. Give the trainer's own converter: {ANY_CONVERTER}."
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
        is_head = own is weight and name != anchor and name in chosen
        if is_head and _checksum(chosen[name]) == _checksum(chosen[anchor]):
            del chosen[name]
    return chosen


@_reading()
@torch.inference_mode()
def _checksum(entry: _Entry) -> int:
    entry.fill(tensor := torch.empty(entry.shape, dtype=entry.dtype))
    return crc32(tensor.view(torch.uint8).numpy().data)


class _Reader(TensorReader):
    def __init__(self, index: Index) -> None:
        self._index = index
        self.shapes = {name: entry.shape for name, entry in index.items()}
        self.dtypes = {name: entry.dtype for name, entry in index.items()}

    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        with _reading(), ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._read_one, targets, targets.values()))

    @torch.inference_mode()  # see TensorReader.read
    def _read_one(self, name: str, target: torch.Tensor) -> None:
        self._index[name].fill(target)
        checked = target.is_floating_point() and target.itemsize > 1 and target.numel()
        if checked and not all(map(math.isfinite, target.aminmax())):
            raise EvaluationError(f"The weights hold NaN or infinity, in {name}.")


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

"""The weights that a backend loads: a saved checkpoint, or a snapshot of a training run.

Both are checked against the model's config when they are opened, from the files' headers alone.
"""

import copy
import fnmatch
import json
import math
import mmap
import re
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import __version__ as transformers_version
from transformers.utils import logging as transformers_logging

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.files import list_names
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.weights.checkpoint_sources import Location
from aptbench_callback.weights.live_model import Layout, derived_problem
from aptbench_callback.weights.model_config import load_config, skeletons
from aptbench_callback.weights.shards import keeps_precision
from aptbench_callback.weights.slices import TensorReader
from aptbench_callback.weights.tokenizer import load_tokenizer

Shapes = Mapping[str, tuple[int, ...]]
Layer = dict[str, torch.Tensor]
Reader = Callable[[], Layer]
Heartbeat = Callable[[], None]

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LAYER = re.compile(r".*?\.\d+\.|.*\.|")
# Tensors that no next-token prediction reads: old masks and tables, and multi-token heads.
_UNREAD = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|_extra_state$|(^|\.)mtp[._]")
_HEAD_ROWS = 256


class Weights(ABC):
    def __init__(self, folder: Path, skeleton: Any, reader: TensorReader) -> None:
        self.folder = folder  # holds config.json and the model's own code
        self.config, self.model_class = skeleton.config, type(skeleton)  # to score with
        self.skeleton, self._reader = skeleton, reader

    @abstractmethod
    def layers(self, dtype: torch.dtype, empty: Any = torch.empty) -> Iterator[Layer]:
        """Checked tensors under the names that `save_pretrained` gives, from embeddings to head.

        Those that an engine may want in float32 come as stored. `empty` allocates the tensors.
        """

    @abstractmethod
    def new_model(self, dtype: torch.dtype, device_map: str | None, progress: Heartbeat) -> Any:
        """A transformers model that holds these weights."""

    @abstractmethod
    def live_readers(self, dtype: torch.dtype, empty: Any = torch.empty) -> dict[str, Reader]:
        """By the model's own name for a tensor, what reads its layer. Empty if nothing can."""

    def tied_names(self) -> list[list[str]]:
        return _tied_names(self.skeleton)

    def load_into(self, model: Any, progress: Heartbeat) -> bool:
        """Overwrites a model of the same config. False if it takes a new model."""
        return False

    def _read(self, names: Iterable[str], dtype: torch.dtype, empty: Any = torch.empty) -> Layer:
        layer = {}
        for name in names:
            shape, stored = self._reader.shapes[name], self._reader.dtypes[name]
            casts = stored.is_floating_point and stored.itemsize > 1
            casts = casts and not keeps_precision(self.skeleton, name, shape)
            layer[name] = empty(shape, dtype=dtype if casts else stored)
        self._reader.read(layer)
        return layer


class SavedWeights(Weights):
    def __init__(
        self, folder: Path, trust_remote_code: bool, reader: TensorReader | None = None
    ) -> None:
        if reader is None:
            names = weight_names(folder, list_names(folder))
            reader = TensorReader([folder / name for name in names], sliced=False)
        config, self._shapes = load_config(folder, trust_remote_code), reader.shapes
        model, problem = choose_model(config, trust_remote_code, reader.shapes, self._dry_run)
        _refuse(problem)
        super().__init__(folder, model, reader)

    def layers(self, dtype: torch.dtype, empty: Any = torch.empty) -> Iterator[Layer]:
        for names in by_layer(name for name in self._shapes if not _UNREAD.search(name)):
            yield self._read(names, dtype, empty)

    def new_model(self, dtype: torch.dtype, device_map: str | None, progress: Heartbeat) -> Any:
        """transformers maps the files, and moves a tensor at a time to its device."""
        model, report = _from_pretrained(
            self.skeleton, self.folder, progress, dtype=dtype, device_map=device_map
        )
        _refuse(self._reported_problem(model, report))
        return model

    def live_readers(self, dtype: torch.dtype, empty: Any = torch.empty) -> dict[str, Reader]:
        try:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import convert_and_load_state_dict_in_model
            from transformers.modeling_utils import LoadStateDictConfig
        except ImportError:  # transformers 4 converts only whole checkpoints
            return {}
        if getattr(self.config, "quantization_config", None):
            return {}
        scratch = copy.deepcopy(self.skeleton).to(dtype)
        mapping = get_model_conversion_mapping(scratch)

        def convert(layer: Layer, device: str) -> Layer:
            how = LoadStateDictConfig(
                weight_mapping=mapping,
                device_map={"": device},
                dtype=dtype,
                dtype_plan=scratch._get_dtype_plan(dtype),
            )
            report, _ = convert_and_load_state_dict_in_model(scratch, layer, load_config=how)
            live = {k: v for k, v in scratch.state_dict().items() if k not in report.missing_keys}
            scratch.to("meta")
            return live

        readers: dict[str, Reader] = {}
        for names in by_layer(name for name in self._shapes if not _UNREAD.search(name)):
            meta = {name: torch.empty(self._shapes[name], device="meta") for name in names}
            read = partial(lambda names: convert(self._read(names, dtype, empty), "cpu"), names)
            readers |= dict.fromkeys(convert(meta, "meta"), read)
        return readers

    def _dry_run(self, model: Any, shapes: Shapes) -> str | None:
        """Only transformers knows all the names that a model's tensors have ever been saved by."""
        if getattr(model.config, "quantization_config", None):
            return None  # its shapes are the quantizer's
        try:
            _, report = _from_pretrained(
                model, None, state_dict=_on_meta(shapes), device_map="meta", use_kernels=False
            )
        except RuntimeError:  # parts that it could not join, such as experts of different sizes
            if problem := _compare(model, as_saved(model, model.state_dict()), shapes):
                return problem
            raise
        return self._reported_problem(model, report)

    def _reported_problem(self, model: Any, report: Mapping[str, Any]) -> str | None:
        """transformers only warns: it fills a missing tensor at random, and drops an unused one."""
        resized = [
            entry
            if isinstance(entry, tuple)  # transformers 4 gives only the name
            else (entry, self._shapes.get(entry, ()), model.state_dict()[entry].shape)
            for entry in report["mismatched_keys"]
        ]
        unused = [name for name in report["unexpected_keys"] if not _UNREAD.search(name)]
        return _describe(model, report["missing_keys"], unused, resized)


class SnapshotWeights(Weights):
    """Joined from the ranks' slices as they are read. Nothing is assembled on disk."""

    def layers(self, dtype: torch.dtype, empty: Any = torch.empty) -> Iterator[Layer]:
        # Whole layers, since a checkpoint's tensor may be made from several live ones.
        for names in by_layer(self._reader.shapes):
            yield as_saved(self.skeleton, self._read(names, dtype, empty))

    def new_model(self, dtype: torch.dtype, device_map: str | None, progress: Heartbeat) -> Any:
        # transformers places and types the tensors. Pages that nobody writes to take no memory.
        saved = as_saved(self.skeleton, _on_meta(self._reader.shapes))
        blank = {name: torch.empty(tensor.shape, dtype=dtype) for name, tensor in saved.items()}
        model, _ = _from_pretrained(
            self.skeleton, None, progress, state_dict=blank, dtype=dtype, device_map=device_map
        )
        del blank
        if not self.load_into(model, progress):
            raise EvaluationError("The model does not fit the GPUs. Name more in sidecar.devices.")
        return model

    def live_readers(self, dtype: torch.dtype, empty: Any = torch.empty) -> dict[str, Reader]:
        return {name: partial(self._read, [name], dtype, empty) for name in self._reader.shapes}

    def load_into(self, model: Any, progress: Heartbeat) -> bool:
        targets = model.state_dict()
        if any(tensor.is_meta or not tensor.is_contiguous() for tensor in targets.values()):
            return False  # it is offloaded
        for names in by_layer(self._reader.shapes):
            self._reader.read({name: targets[name] for name in names})
            progress()
        return True


def snapshot_weights(
    snapshot: Snapshot, described: Path, trust_remote_code: bool, progress: Heartbeat
) -> Weights:
    """`described` is the model folder of the launch that took the snapshot."""
    # The launch's config knows where a model's own code is. The snapshot's has today's values.
    first = load_config(described, trust_remote_code)
    values, _ = first.get_config_dict(snapshot.path)
    if hasattr(first, "auto_map"):
        values["auto_map"] = first.auto_map
    config = type(first).from_dict(values, name_or_path=str(described))
    reader = TensorReader(snapshot.slices_files(), sliced=True, progress=progress)
    model, problem = choose_model(config, trust_remote_code, reader.shapes, layout_problem)
    if problem:
        raise EvaluationError(f"The snapshot is torn: {problem}.")
    if problem := derived_problem(snapshot.path, model):
        raise EvaluationError(problem)
    snapshot.model.mkdir(exist_ok=True)
    model.config.to_json_file(snapshot.model / "config.json")
    for file in described.glob("*.py"):
        shutil.copy(file, snapshot.model)
    return SnapshotWeights(snapshot.model, model, reader)


def open_model(folder: Path, trust_remote_code: bool) -> tuple[Any, Any, list[str]]:
    """The config and tokenizer in a launch's model folder, and warnings about them."""
    config = load_config(folder, trust_remote_code)
    warnings = []
    if (layout := folder / "layout.json").is_file():
        live = Layout.read(layout)
        model, problem = choose_model(config, trust_remote_code, live.shapes, layout_problem)
        if problem:
            raise UsageError(
                f"This model cannot be exported rightly: {problem}. The sidecar rebuilds a causal "
                "language model from its config, so adapters, added heads, and pipeline or expert "
                "parallelism are not supported. Save checkpoints, and run `aptbench watch` on them."
            )
        if problem := derived_problem(folder, model):
            raise UsageError(problem)
        if not (own := live.model_class).endswith(built := type(model).__name__):
            warnings.append(f"{own} is scored as a {built}: code that it overrides is not run.")
    return config, load_tokenizer(folder, trust_remote_code), warnings


def choose_model(
    config: Any, trust_remote_code: bool, shapes: Shapes, check: Callable[[Any, Shapes], str | None]
) -> tuple[Any, str | None]:
    """The skeleton that these tensors fill, or else the likeliest one and what is wrong."""
    failures = []
    for index, model in enumerate(skeletons(config, trust_remote_code)):
        if _has_own_head(model, shapes):  # whatever the config says
            model = list(skeletons(config, trust_remote_code, tie_word_embeddings=False))[index]
        if not (problem := check(model, shapes)):
            return model, None
        failures.append((model, problem))
    return failures[0]


def layout_problem(model: Any, shapes: Shapes) -> str | None:
    """Why live tensors of these names and shapes are not the whole of that model."""
    tensors = model.state_dict()
    names = [min(same, key=lambda name: name not in shapes) for same in _tied_names(model)]
    return _compare(model, {name: tensors[name] for name in names}, shapes)


def _tied_names(model: Any) -> list[list[str]]:
    """For each of the model's tensors, its names."""
    tied = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        tied[id(tensor) if isinstance(tensor, torch.nn.Parameter) else name].append(name)
    return list(tied.values())


def _compare(model: Any, tensors: Layer, found: Shapes) -> str | None:
    expected = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    resized = [(k, v, expected[k]) for k, v in found.items() if expected.get(k, v) != v]
    return _describe(model, expected.keys() - found, found.keys() - expected, resized)


def _describe(
    model: Any, missing: Collection[str], unused: Collection[str], resized: Collection[Any]
) -> str | None:
    if resized:
        name, *shapes = min(resized)
        found, wanted = (" x ".join(map(str, shape)) for shape in shapes)
        return f"{_some([name], len(resized))} is {found}, but the config makes it {wanted}"
    for name in sorted(unused):
        for dot in re.finditer(r"\.", name):
            if name[dot.end() :] in missing:
                return f"its tensors' names have the prefix `{name[: dot.end()]}`, as in {name}"
    problems = [f"{_some(missing)} is missing"] if missing else []
    if unused:
        problems.append(f"{type(model).__name__} has no use for {_some(unused)}")
    return ", and ".join(problems) or None


def _some(names: Collection[str], count: int = 0) -> str:
    more = (count or len(names)) - 1
    return f"{min(names)} (and {more} more)" if more else min(names)


def _has_own_head(model: Any, shapes: Shapes) -> bool:
    """Whether the config ties the head to the embeddings, and the weights hold both."""
    embeddings = getattr(model.get_output_embeddings(), "weight", None)
    tied = {k: v for k, v in model.state_dict(keep_vars=True).items() if v is embeddings}
    prefix = f"{model.base_model_prefix}."  # which some checkpoints leave out
    found = {name.removeprefix(prefix) for name in shapes}
    return len(tied) > 1 and any(
        all(name.removeprefix(prefix) in found for name in names)
        for names in (tied, as_saved(model, tied))
    )


def as_saved(model: Any, live: Layer) -> Layer:
    if transformers_version.startswith("4."):  # which saves language models as they are
        return live
    from transformers.core_model_loading import revert_weight_conversion

    return {k: v.contiguous() for k, v in revert_weight_conversion(model, live).items()}


def _on_meta(shapes: Shapes) -> Layer:
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


def _refuse(problem: str | None) -> None:
    if problem:
        fault = "lacks tensors" if "is missing" in problem else "does not match its config.json"
        raise EvaluationError(f"The checkpoint {fault}: {problem}.")


def weight_names(folder: Path | Location, names: Collection[str]) -> list[str]:
    """Refuses a folder where libraries would disagree on which files are the weights."""
    shards = sorted(fnmatch.filter(names, "model-*-of-*.safetensors"))
    has_adapter = "adapter_config.json" in names
    if _INDEX in names:
        try:
            files = sorted({*json.loads((folder / _INDEX).read_bytes())["weight_map"].values()})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{folder / _INDEX} is damaged: {error!r}.") from error
    elif _SINGLE in names or shards:
        files = shards or [_SINGLE]
    elif has_adapter:
        raise UsageError(
            f"{folder} holds only an adapter. Merge it with merge_and_unload(), and save that."
        )
    else:
        raise UsageError(f"{folder} holds no {_SINGLE}.")
    if _SINGLE in names and files != [_SINGLE]:
        raise UsageError(
            f"{folder} holds both {_SINGLE} and {_INDEX if _INDEX in names else files[0]}, so it "
            "is ambiguous which are the weights. Delete the files of the older save."
        )
    if shards and _INDEX not in names:
        raise UsageError(f"{folder} is not whole: it has {shards[0]}, but no {_INDEX}.")
    if absent := [name for name in files if name not in names]:
        raise UsageError(f"{folder} is not whole: {_INDEX} names {absent[0]}, which is missing.")
    if has_adapter:
        raise UsageError(
            f"{folder} holds both a model and an adapter, so it is ambiguous which to score. "
            "Merge the adapter with merge_and_unload(), or move it away."
        )
    return files


def layer_of(name: str) -> str:
    """The name up to its first number, or else that of its module."""
    return _LAYER.findall(name)[0]


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """In the order of a forward pass."""
    layers = defaultdict(list)
    for name in names:
        layers[layer_of(name)].append(name)

    def place(layer: str) -> tuple[int, list[Any]]:
        parts = [part.zfill(9) if part.isdigit() else part for part in layer.split(".")]
        if any(map(str.isdigit, parts)):
            return 1, parts
        if re.search("lm_head|embed_out", layer):
            return 3, parts
        return 0 if re.search("embed|wte|wpe", layer) else 2, parts

    return [layers[layer] for layer in sorted(layers, key=place)]


def _from_pretrained(
    skeleton: Any, folder: Path | None, progress: Heartbeat = lambda: None, **options: Any
) -> tuple[Any, Any]:
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # its report says that unused tensors can be ignored
    try:
        with register_module_parameter_registration_hook(lambda *_: progress()):
            return type(skeleton).from_pretrained(
                folder,
                config=skeleton.config,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
    finally:
        transformers_logging.set_verbosity(verbosity)


def streamed_model(weights: Weights, dtype: torch.dtype, progress: Heartbeat) -> Any:
    """It holds one layer at a time, on the CPU, so a pass at 70B takes a few gigabytes."""
    if not (readers := weights.live_readers(dtype, _own_pages)):
        return weights.new_model(dtype, None, progress)
    with init_empty_weights(include_buffers=False):  # rotary tables are computed, and not stored
        model = weights.model_class._from_config(copy.deepcopy(weights.config), dtype=dtype)
        if type(head := model.get_output_embeddings()) is torch.nn.Linear:
            has_bias = head.bias is not None
            model.set_output_embeddings(
                _HeadInPieces(head.in_features, head.out_features, has_bias, "meta", dtype)
            )
    precise = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    blanks = {}
    for name, tensor in model.state_dict().items():
        own = torch.float32 if any(part in name for part in precise) else tensor.dtype
        # NaN, so that a tensor that is used outside its layer's turn cannot pass for a right one.
        blank = torch.tensor(torch.nan if own.is_floating_point else 0, dtype=own)
        blanks[name] = blank.expand(tensor.shape)
    model.requires_grad_(False).load_state_dict(blanks, assign=True)
    tensors = model.state_dict(keep_vars=True)
    stored = {
        name: own for same in weights.tied_names() for own in readers.keys() & same for name in same
    }

    def fill(names: list[str], *_: Any) -> None:
        layer: Layer = {}
        for read in {readers[stored[name]] for name in names}:
            layer |= read()
        for name in names:
            tensors[name].data = layer[stored[name]].to(blanks[name].dtype)
        progress()

    def empty(names: list[str], *_: Any) -> None:
        for name in names:
            tensors[name].data = blanks[name]

    for names in by_layer(stored):
        module = model.get_submodule(layer_of(names[0]).removesuffix("."))
        module.register_forward_pre_hook(partial(fill, names))
        module.register_forward_hook(partial(empty, names))
    return model.eval()


def _own_pages(shape: tuple[int, ...], *, dtype: torch.dtype) -> torch.Tensor:
    """These go back to the system with the tensor, where malloc would keep them."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype)[:count].view(shape)


class _HeadInPieces(torch.nn.Linear):
    """A CPU's bfloat16 kernel copies the whole matrix that it is given."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = torch.cat([hidden @ rows.T for rows in self.weight.split(_HEAD_ROWS)], dim=-1)
        return logits if self.bias is None else logits + self.bias

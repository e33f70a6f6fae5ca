"""The formats of saved weights: one class for each, and what to say of those that have none."""

import json
import re
import zipfile
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from safetensors import safe_open

from aptbench_callback.base.entry_points import guarded, installed
from aptbench_callback.base.errors import EvaluationError, UsageError, describe
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.checkpoint_sources import Location
from aptbench_callback.weights.hf_folder import weight_names
from aptbench_callback.weights.model_weights import SavedWeights, Weights
from aptbench_callback.weights.torch_checkpoints import (
    Index,
    distributed_index,
    indexed_weights,
    load_metadata,
    reading,
    state_dict_index,
    tensor_index,
    zero_index,
)

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
ANY_CONVERTER = "--convert 'COMMAND {checkpoint} {output}' (see docs/recipes.md)"
# The files that tell a trainer's own format, and what would read it.
_TRAINERS = {
    ("model_and_optim/*",): (
        "OLMo-core. Add --convert 'python src/examples/huggingface/convert_checkpoint_to_hf.py "
        "-i {checkpoint} -o {output}' in a clone of OLMo-core, or see docs/recipes.md"
    ),
    ("lit_model.pth",): (
        "litgpt. Add --convert 'litgpt convert_from_litgpt {checkpoint} {output}' "
        "--model-config FOLDER"
    ),
    ("checkpoint_metadata.json",): (
        "nanotron. Add --convert 'torchrun --standalone --nproc-per-node 1 "
        "-m examples.llama.convert_nanotron_to_hf --checkpoint_path {checkpoint} "
        "--save_path {output} --tokenizer_name YOUR_TOKENIZER' in a clone of nanotron"
    ),
    ("model/.hf_metadata/*",): (
        f"NeMo Automodel. Set save_consolidated: every in its config, or add {ANY_CONVERTER}"
    ),
    ("common.pt", "run_config.yaml", "*model_optim_rng*"): (
        "Megatron. Add --convert with Megatron-Bridge's exporter: see docs/recipes.md"
    ),
}


class Format(Protocol):
    name: str
    marks: tuple[str, ...]  # patterns for the files that tell it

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
    index: Callable[[Sequence[Path]], Index]

    def open(self, folder: Path, files: Sequence[Path], settings: Settings) -> Weights:
        return indexed_weights(folder, self.index(files), settings.trust_remote_code)

    def require_whole(self, files: Sequence[Path]) -> None:
        self.index(files)


class ZeRO(_Pickled):
    name = "DeepSpeed ZeRO"
    marks = ("*mp_rank_*_states.pt",)
    index = staticmethod(zero_index)

    def files(self, folder: Location, names: Collection[str]) -> list[str]:
        if any(re.search(r"mp_rank_(?!00_)|^layer_\d+.*states|expert", name) for name in names):
            raise UsageError(
                f"{folder} is a DeepSpeed checkpoint with tensor, pipeline or expert parallelism. "
                f"Give the trainer's own converter: {ANY_CONVERTER}."
            )
        # Below stage 3, one file holds the whole model.
        return matching(names, ["mp_rank_00_model_states.pt"]) or matching(names, self.marks)


class Distributed(_Pickled):
    name = "torch.distributed"
    marks = ("*.distcp",)
    index = staticmethod(distributed_index)

    def files(self, folder: Location, names: Collection[str]) -> list[str]:
        if ".metadata" not in names:
            raise UsageError(f"{folder} is not whole: it has no .metadata, which is written last.")
        content = (folder / ".metadata").read_bytes()
        with reading():  # a launch with more ranks may have left files that the index omits
            places = load_metadata(content).storage_data.values()
            files = sorted({place.relative_path for place in places})
        if absent := [name for name in files if name not in names]:
            raise UsageError(f"{folder} is not whole: {absent[0]} is missing.")
        return [".metadata", *files]


class StateDict(_Pickled):
    """As litgpt's converter writes it, and as older hub models are published."""

    name = "state dict"
    marks = ("model.pth", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
    index = staticmethod(state_dict_index)

    def files(self, folder: Location, names: Collection[str]) -> list[str]:
        files = matching(names, self.marks)
        counts = {int(count) for name in files for count in re.findall(r"-of-(\d+)\.", name)}
        if (counts or {1}) != {len(files)}:
            raise UsageError(f"{folder} is not whole: {', '.join(files)} are not one save's files.")
        return files


class _Extension(Format):
    def __init__(self, name: str, kind: Any) -> None:
        self.name, self.marks, self._kind = name, tuple(kind.marks), kind

    def open(self, folder: Path, files: Sequence[Path], settings: Settings) -> Weights:
        try:
            tensors = self._kind(settings.options(self.name)).tensors(files)
        except Exception as error:
            raise EvaluationError(f"The extension {self.name} failed: {describe(error)}") from error
        return indexed_weights(folder, tensor_index(tensors), settings.trust_remote_code)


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


def refuse_trainers_own(root: Location, paths: Collection[str]) -> None:
    for marks, advice in _TRAINERS.items():
        if matching(paths, marks):
            raise UsageError(f"{root} is a checkpoint of {advice}.")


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

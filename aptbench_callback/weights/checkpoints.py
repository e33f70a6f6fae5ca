"""Finds the weights in a checkpoint as a trainer wrote it, or says what would read them."""

import json
import os
import re
import shlex
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.weights.hf_folder import weight_files
from aptbench_callback.weights.native import native_weights, read_index
from aptbench_callback.weights.sources import SavedWeights, Weights

Format = Literal["Hugging Face", "DeepSpeed ZeRO", "torch.distributed", "state dict", "other"]
# The files that tell each format, the best first. A state dict is taken only from a converter.
_MARKS: dict[Format, tuple[str, ...]] = {
    "Hugging Face": ("model.safetensors*", "model-*-of-*.safetensors", "adapter_config.json"),
    "DeepSpeed ZeRO": ("*mp_rank_*_states.pt",),
    "torch.distributed": ("*.distcp",),
    "state dict": ("model.pth", "pytorch_model*.bin"),
}
# A file that tells each trainer, and the flags that read its checkpoints.
_TRAINERS = {
    "OLMo-core": (
        "model_and_optim/*",
        "--convert 'python src/examples/huggingface/convert_checkpoint_to_hf.py "
        "-i {checkpoint} -o {output}' in a clone of OLMo-core, or see docs/recipes.md",
    ),
    "litgpt": (
        "lit_model.pth",
        "--convert 'litgpt convert_from_litgpt {checkpoint} {output}' --model-config FOLDER",
    ),
    "nanotron": (
        "checkpoint_metadata.json",
        "--convert 'torchrun --standalone --nproc-per-node 1 "
        "examples/llama/convert_nanotron_to_hf.py --checkpoint_path {checkpoint} "
        "--save_path {output}'",
    ),
}
_ANY_CONVERTER = "--convert 'COMMAND {checkpoint} {output}' (see docs/recipes.md)"
# The surest first. A number such as 7b, 10k or 1.5 is no step.
_STEP_IN_NAME = [
    re.compile(rf"(?:{start})(\d++)(?!\.\d|[kmbt](?![a-z]))", re.I)
    for start in (
        r"(?:step|(?<![a-z])iter(?:ation)?)s?[-_=]?",
        r"(?:checkpoint|ckpt)s?[-_=]?",
        r"^(?=\d+$)",
    )
]
# Folders that trainers make inside a step's folder.
_INNER = re.compile(r"hf(_\w+)?|huggingface|consolidated|model(_and_optim)?|pytorch_model_fsdp_0")
_UNFINISHED = re.compile(r"^(\.|tmp)|[-_.](tmp|temp|partial|unfinished)$")
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_DEEPEST = 8  # links may form a loop


@dataclass(frozen=True)
class SavedCheckpoint:
    root: Path  # as the user or the trainer named it
    folder: Path  # that of the weights: the root, or one inside it
    format: Format
    files: list[Path]
    config: Path | None  # the folder of config.json; none before a conversion

    @property
    def folders(self) -> list[Path]:
        """Where to look for its other files, the nearest first."""
        return [p for p in (self.folder, *self.folder.parents) if p.is_relative_to(self.root)]

    def require_whole(self) -> None:
        try:
            if self.config:
                json.loads((self.config / "config.json").read_bytes())
            if self.format in ("Hugging Face", "other"):
                for file in self.files:
                    _require_whole_file(file)
            else:
                read_index(self.files)
        except EvaluationError as error:
            raise UsageError(f"{self.folder}: {error}") from error
        except (OSError, ValueError, SafetensorError) as error:
            raise UsageError(f"{self.folder} is not whole: {error}") from error

    def link_into(self, folder: Path, *, outlast: bool) -> None:
        """Makes a folder for `open_weights`. With `outlast`, it survives the original's deletion.

        Files with optimizer state are too large to copy, so they get at most a link.
        """
        assert self.config is not None
        folder.mkdir(parents=True, exist_ok=True)
        others = [*self.folder.glob("*.index.json"), *self.config.glob("*.py")]
        for file in (*self.files, *others, self.config / "config.json"):
            target, large = folder / file.name, file.name.endswith((".distcp", "_states.pt"))
            target.unlink(missing_ok=True)
            if outlast:
                with suppress(OSError):  # another file system, or another owner
                    os.link(file.resolve(), target)
                    continue
            if outlast and not large:
                shutil.copyfile(file, target)
            else:
                target.symlink_to(file.resolve())


def open_weights(folder: Path, trust_remote_code: bool) -> Weights:
    """`folder` holds the weights and their config side by side."""
    saved = find_checkpoint(folder, None, converted=True)
    if saved.format == "Hugging Face":
        return SavedWeights(folder, trust_remote_code)
    return native_weights(folder, saved.files, trust_remote_code)


def find_checkpoint(
    root: Path, model_config: Path | None, *, can_convert: bool = False, converted: bool = False
) -> SavedCheckpoint:
    """With `can_convert`, all but a Hugging Face model is left to the converter."""
    plain = has_config(root) and any(root.glob("model*.safetensors"))
    files = [path for path, _ in walk(root, 1 if plain else _DEEPEST)]
    found = defaultdict(set)
    for file in files if root.is_dir() else []:
        for kind in _MARKS:
            if _marks(kind, file.name) and (converted or kind != "state dict"):
                found[kind].add(file.parent)
    inner = [] if converted or progress_of(root)[0] is not None else step_paths(root)
    if inner and not any(root in folders for folders in found.values()) and not _latest(root):
        raise UsageError(
            f"{root} holds checkpoints, such as {inner[-1].name}. Name one of them, or score them "
            f"all with `aptbench watch {shlex.quote(str(root))} --once`."
        )
    kind = next((kind for kind in _MARKS if found[kind]), "other")
    if can_convert and not any(map(has_config, found["Hugging Face"])):
        if not files:
            raise UsageError(f"{root} is empty.")
        return SavedCheckpoint(root, root, "other", files, None)
    if kind != "Hugging Face":
        _refuse_other_formats(root, kind, files)
    folder = _choose(root, found[kind])
    own = SavedCheckpoint(root, folder, kind, _files(folder, kind), None)
    config = next(filter(has_config, own.folders), model_config)
    if config is None and kind == "Hugging Face" and (folder / "config.json").is_file():
        config = folder  # for transformers to say what is wrong with it
    if config is None:
        remedy = "Name a folder or hub model that has it with --model-config."
        if kind == "torch.distributed":
            remedy += f" If its tensors have the trainer's own names, add {_ANY_CONVERTER}."
        raise UsageError(f"{folder} holds no config.json for its {kind} weights. {remedy}")
    return SavedCheckpoint(root, folder, kind, own.files, config)


def progress_of(path: Path) -> tuple[int | None, int | None]:
    """A checkpoint's step and tokens, from Trainer's state or else from its name."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        state = json.loads((path / "trainer_state.json").read_bytes())
        return state["global_step"], state.get("num_input_tokens_seen") or None
    found = (pattern.search(path.name) for pattern in _STEP_IN_NAME)
    return next((int(match[1]) for match in found if match), None), None


def step_folder(path: Path) -> Path:
    """`iter_0001000` for `iter_0001000/hf`. Any other path is its own."""
    outer = next((p for p in (path, *path.parents) if not _INNER.fullmatch(p.name)), path)
    return outer if progress_of(path)[0] is None and not outer.name.isdigit() else path


def children(folder: Path) -> list[Path]:
    """The folders and files that could be checkpoints, without saves in progress."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [
        path
        for path in paths
        if not _UNFINISHED.search(path.name)
        and (path.is_dir() or (path.suffix in TORCH_SUFFIXES and "optim" not in path.name))
    ]


def step_paths(folder: Path) -> list[Path]:
    return [path for path in children(folder) if progress_of(path)[0] is not None]


def walk(path: Path, depth: int = _DEEPEST) -> Iterator[tuple[Path, os.stat_result]]:
    """A checkpoint's files at any depth, without saves in progress or a run folder of ours."""
    with suppress(OSError):  # it may be deleted meanwhile
        if not path.is_dir():
            yield path, path.stat()
        elif depth:
            for child in sorted(path.iterdir()):
                skipped = _UNFINISHED.search(child.name) or child.name == "__pycache__"
                if not (child.is_dir() and (skipped or is_run_folder(child))):
                    yield from walk(child, depth - 1)


def is_run_folder(path: Path) -> bool:
    return any((path / name).is_dir() for name in ("attempts", "locks"))


def _marks(kind: Format, name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _MARKS[kind])


def has_config(folder: Path) -> bool:
    """Other trainers call their own settings config.json too."""
    with suppress(OSError, ValueError, TypeError):
        return "model_type" in json.loads((folder / "config.json").read_bytes())
    return False


def _latest(root: Path) -> Path | None:
    """The save that DeepSpeed itself would load."""
    with suppress(OSError, ValueError):
        return root / (root / "latest").read_text(encoding="utf-8").strip()
    return None


def _choose(root: Path, folders: set[Path]) -> Path:
    if (latest := _latest(root)) in folders and root not in folders:
        return latest
    # Accelerate saves the optimizer in a folder of its own.
    models = {f for f in folders if f == root or not f.name.startswith("optim")}
    if not models:
        raise UsageError(f"{root} is not whole: it holds only an optimizer's state.")
    depth = min(len(folder.parts) for folder in models)
    first, *others = sorted(folder for folder in models if len(folder.parts) == depth)
    if others:
        raise UsageError(
            f"{root} holds checkpoints in {first.relative_to(root)} and "
            f"{others[-1].relative_to(root)}, so it is ambiguous which to score. Name one, as in "
            f"`aptbench eval {shlex.quote(str(first))}`."
        )
    return first


def _files(folder: Path, kind: Format) -> list[Path]:
    if kind == "Hugging Face":
        return weight_files(folder)
    files = sorted(path for path in folder.iterdir() if _marks(kind, path.name))
    if kind == "torch.distributed":
        if not (folder / ".metadata").is_file():
            raise UsageError(f"{folder} is not whole: it has no .metadata, which is written last.")
        return [folder / ".metadata", *files]
    if kind == "DeepSpeed ZeRO":
        split = r"mp_rank_(?!00_)|^layer_\d+.*states|expert"
        if any(re.search(split, path.name) for path in folder.iterdir()):
            raise UsageError(
                f"{folder} is a DeepSpeed checkpoint with tensor, pipeline or expert parallelism. "
                f"Give the trainer's own converter: {_ANY_CONVERTER}."
            )
        if (whole := folder / "mp_rank_00_model_states.pt") in files:
            return [whole]
    return files


def _refuse_other_formats(root: Path, kind: Format, files: list[Path]) -> None:
    names = [str(file.relative_to(root)) if file != root else file.name for file in files]
    for trainer, (pattern, flags) in _TRAINERS.items():
        if any(fnmatch(name, pattern) for name in names):
            raise UsageError(f"{root} is a checkpoint of {trainer}. Add {flags}.")
    if {"common.pt", "run_config.yaml"} & {*names} or any("model_optim_rng" in n for n in names):
        raise UsageError(
            f"{root} is a checkpoint of Megatron. Set also_save_hf_checkpoint in Megatron-Bridge, "
            f"or add {_ANY_CONVERTER}."
        )
    if kind == "other":
        remedy = f"For another format, give the trainer's own converter: {_ANY_CONVERTER}."
        if root.is_file():
            raise UsageError(f"{root} is not a folder. {remedy}")
        try:
            weight_files(root)
        except UsageError as error:
            raise UsageError(f"{error} {remedy}") from error


def _require_whole_file(file: Path) -> None:
    """As far as it tells. Archives and safetensors know their length."""
    if file.suffix == ".safetensors":
        safe_open(file, "pt")
    elif file.suffix == ".distcp" and not file.with_name(".metadata").is_file():
        raise ValueError("it has no .metadata, which is written last.")
    elif file.suffix in TORCH_SUFFIXES:
        with file.open("rb") as stream:
            start = stream.read(4)
        if start == b"PK\x03\x04" and not zipfile.is_zipfile(file):
            raise ValueError(f"{file.name} is cut short.")


def require_unchanged(folder: Path) -> None:
    """A link is no copy: a trainer that saves in place writes into the files that are scored."""
    record = folder / "aptbench_stamps.json"
    for name, stamp in json.loads(record.read_bytes()).items() if record.is_file() else []:
        stat = (folder / name).stat()
        if [stat.st_size, stat.st_mtime_ns] != stamp:
            raise EvaluationError(f"{name} changed while it was being read.")

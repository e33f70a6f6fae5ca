"""Finds the weights in a checkpoint as a trainer wrote it, and brings them to a local folder."""

import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.checkpoint_formats import (
    ANY_CONVERTER,
    HUGGING_FACE,
    TORCH_SUFFIXES,
    Format,
    formats,
    matching,
    refuse_trainers_own,
    require_whole_files,
)
from aptbench_callback.weights.checkpoint_sources import Location, Stamp, open_location, stamp_of
from aptbench_callback.weights.checkpoint_steps import STATE, step_in_name
from aptbench_callback.weights.model_weights import Weights
from aptbench_callback.weights.tokenizer import TOKENIZER_FILES, TOKENIZER_MARKS

Listing = dict[Location, Stamp]
CONFIG_FILES = ("config.json", "*.py")
_STAMPS = "aptbench_stamps.json"
_UNFINISHED = re.compile(
    r"^(\.(?!hf_metadata)|tmp|__pycache__)|[-_.](tmp|temp|partial|unfinished)$"
)
_DEEPEST = 8  # links may form a loop


@dataclass(frozen=True)
class SavedCheckpoint:
    root: Location  # as the user or the trainer named it
    listing: Listing  # all its files, as they were when it was found
    folder: Location  # that of the weights: the root, or one inside it
    format: Format | None  # none if it is left to a converter
    weights: list[Location]
    config: list[Location]  # config.json and the model's own code, here or at --model-config
    tokenizer: list[Location]

    @property
    def stamps(self) -> Listing:
        """Of each of its files that scoring reads."""
        files = (*self.weights, *self._indexes, *self.config, *self.tokenizer)
        return {file: self.listing[file] for file in files if file in self.listing}

    @property
    def _indexes(self) -> list[Location]:
        return [
            f for f in self.listing if f.name.endswith(".index.json") and f.parent == self.folder
        ]

    def require_whole(self) -> None:
        """Only files on a disk can tell, so others are checked once they have been fetched."""
        if not self.root.local:
            return
        try:
            require_whole_files(_paths([*self.config, *self.tokenizer]))
            check = self.format.require_whole if self.format else require_whole_files
            check(_paths(self.weights))
        except EvaluationError as error:
            raise UsageError(f"{self.folder}: {error}") from error
        except (OSError, ValueError, SafetensorError) as error:
            raise UsageError(f"{self.folder} is not whole: {error}") from error

    def require_as_listed(self) -> None:
        now = list_files(self.root)
        if any(now.get(file) != stamp for file, stamp in self.stamps.items()):
            fate = "changed" if now else "was deleted"
            raise UsageError(f"{self.root} {fate} while it was being read.")

    def fetch_description(self, folder: Path) -> None:
        """The config and the tokenizer."""
        folder.mkdir(parents=True, exist_ok=True)
        for file in (*self.tokenizer, *self.config):
            file.fetch(folder / file.name)

    def link_into(self, folder: Path, *, outlast: bool) -> None:
        """Makes a folder for `open_weights`. With `outlast`, the original may be deleted."""
        folder.mkdir(parents=True, exist_ok=True)
        large, stamps = {*self.weights}, {}
        for name, file in {f.name: f for f in (*self.stamps, *self.config)}.items():
            (target := folder / name).unlink(missing_ok=True)
            if not file.local or (outlast and file not in large):
                file.fetch(target)
            elif outlast:
                _link_or_copy(file, target)
            else:
                target.symlink_to(file.local.resolve())
            stamps[name] = stamp_of(target)
            if file in large and stamps[name].size != self.listing[file].size:
                self.require_as_listed()
                raise OSError(f"The transfer of {file} was cut short.")
        self.require_as_listed()  # so these stamps are of the save that was listed
        (folder / _STAMPS).write_text(json.dumps(stamps))


def open_weights(folder: Path, settings: Settings) -> Weights:
    """`folder` holds the weights and their config side by side."""
    require_unchanged(folder)
    saved = find_checkpoint(folder, None)
    assert saved.format is not None
    return saved.format.open(folder, _paths(saved.weights), settings)


def require_unchanged(folder: Path) -> None:
    """A link is no copy: a trainer that saves in place writes into the files that are scored."""
    record = folder / _STAMPS
    for name, stamp in json.loads(record.read_bytes()).items() if record.is_file() else []:
        if stamp_of(folder / name) != Stamp(*stamp):
            raise EvaluationError(f"{name} changed while it was being read.")


def find_checkpoint(
    given: Location | Path,
    model_config: Path | None,
    listing: Listing | None = None,
    *,
    can_convert: bool = False,
) -> SavedCheckpoint:
    """With `can_convert`, all but a Hugging Face model is left to the converter."""
    root, names = open_location(given), defaultdict[Location, list[str]](list)
    listing = list_files(root) if listing is None else listing
    for file in listing.keys() - {root}:
        names[file.parent].append(file.name)
    found = {kind: [f for f in names if matching(names[f], kind.marks)] for kind in formats()}
    kind = next((kind for kind in found if found[kind]), None)
    # torchtitan exports no config, and leaves its shards in `sharded`.
    if can_convert and not any(
        has_config(folder) or (model_config and folder / "sharded" in names)
        for folder in found[HUGGING_FACE]
    ):
        if not listing:
            raise UsageError(f"{root} is empty.")
        return SavedCheckpoint(root, listing, root, None, [*listing], [], _tokenizer([root], names))
    if kind is not HUGGING_FACE:
        refuse_trainers_own(root, [str(file.path.relative_to(root.path)) for file in listing])
    remedy = f"For another format, give the trainer's own converter: {ANY_CONVERTER}."
    if kind is None:
        raise UsageError(f"{root} {_why_no_weights(root, listing)} {remedy}")
    folder = _choose(root, found[kind], "latest" in names[root])
    try:
        weights = [folder / name for name in kind.files(folder, names[folder])]
    except EvaluationError as error:
        raise UsageError(f"{folder}: {error}") from error
    nearby = [folder]
    while nearby[-1] != root:
        nearby.append(nearby[-1].parent)
    config = _config(nearby, names, model_config, kind)
    return SavedCheckpoint(root, listing, folder, kind, weights, config, _tokenizer(nearby, names))


def list_files(location: Location, depth: int = _DEEPEST) -> Listing:
    """A checkpoint's files at any depth, without saves in progress or a run folder of ours."""
    entries = location.entries()
    listing = {location / name: stamp for name, stamp in entries.items() if stamp}
    folders = [name for name, stamp in entries.items() if not (stamp or _UNFINISHED.search(name))]
    if {"attempts", "locks"} & {*folders}:
        return listing
    if folders and matching(entries, ["model*.safetensors"]) and has_config(location):
        return listing  # nothing below it is read
    for name in folders if depth > 1 else []:
        listing |= list_files(location / name, depth - 1)
    return dict(sorted(listing.items(), key=lambda entry: entry[0].path))


def children(folder: Location) -> list[Location]:
    """The folders and files that could be checkpoints, without saves in progress."""
    return [
        folder / name
        for name, stamp in folder.entries().items()
        if not _UNFINISHED.search(name)
        and (not stamp or (name.endswith(TORCH_SUFFIXES) and "optim" not in name))
    ]


def has_step(location: Location, pattern: str | None = None) -> bool:
    return step_in_name(location.name, pattern) is not None or STATE in location.entries()


def holds_weights(files: Iterable[Location]) -> bool:
    return any(f.name.endswith((*TORCH_SUFFIXES, ".safetensors", ".distcp")) for f in files)


def has_config(folder: Location) -> bool:
    """Other trainers call their own settings config.json too."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return "model_type" in json.loads((folder / "config.json").read_bytes())
    return False


def _choose(root: Location, folders: list[Location], has_latest: bool) -> Location:
    if has_latest and root not in folders:  # the save that DeepSpeed itself would load
        latest = root / (root / "latest").read_bytes().decode(errors="replace").strip()
        if latest in folders:
            return latest
    # Accelerate saves the optimizer in a folder of its own.
    models = [f for f in folders if f == root or not f.name.startswith("optim")]
    if not models:
        raise UsageError(f"{root} is not whole: it holds only an optimizer's state.")
    depth = min(len(folder.path.parts) for folder in models)
    first, *others = sorted((f for f in models if len(f.path.parts) == depth), key=str)
    if others:
        raise UsageError(
            f"{root} holds checkpoints in {first.path.relative_to(root.path)} and "
            f"{others[-1].path.relative_to(root.path)}, so it is ambiguous which to score. "
            f"Name one, as in `aptbench eval {shlex.quote(str(first))}`."
        )
    return first


def _config(
    nearby: list[Location], names: dict[Location, list[str]], given: Path | None, kind: Format
) -> list[Location]:
    own = [folder for folder in nearby if "config.json" in names[folder]]
    if folder := next(filter(has_config, own), None):
        return [folder / name for name in matching(names[folder], CONFIG_FILES)]
    if given:
        folder = open_location(given)
        return [folder / name for name in matching(folder.entries(), CONFIG_FILES)]
    if kind is HUGGING_FACE and nearby[0] in own:
        return [nearby[0] / "config.json"]  # for transformers to say what is wrong with it
    remedy = "Name a folder or hub model that has it with --model-config."
    if kind is not HUGGING_FACE:
        remedy += f" If its tensors have the trainer's own names, add {ANY_CONVERTER}."
    raise UsageError(f"{nearby[0]} holds no config.json for its {kind.name} weights. {remedy}")


def _tokenizer(nearby: list[Location], names: dict[Location, list[str]]) -> list[Location]:
    for folder in nearby:
        if matching(names[folder], TOKENIZER_MARKS):
            return [folder / name for name in matching(names[folder], TOKENIZER_FILES)]
    return []


def _why_no_weights(root: Location, listing: Listing) -> str:
    if root in listing:
        return "is not a folder."
    if others := matching([f.name for f in listing if f.parent == root], ["*.safetensors"]):
        return (
            f"holds {others[0]}, but no model.safetensors. Rename it if it is the whole model in "
            "Hugging Face format."
        )
    return "holds no model.safetensors."


def _link_or_copy(file: Location, target: Path) -> None:
    original = Path(file.path).resolve()
    try:
        os.link(original, target)
    except OSError:  # another file system, or another owner
        if file.name.endswith((".distcp", "_states.pt")):  # with optimizer state, too large to copy
            target.symlink_to(original)
        else:
            file.fetch(target)


def _paths(files: Iterable[Location]) -> list[Path]:
    return [Path(file.path) for file in files]

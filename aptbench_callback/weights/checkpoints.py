"""Finds the weights in a checkpoint as a trainer wrote it, and brings them to a local folder."""

import json
import os
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from subprocess import TimeoutExpired
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.base.processes import TetheredProcess, child_environment
from aptbench_callback.config.settings import Settings, SidecarSettings
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.weights.checkpoint_formats import (
    ANY_CONVERTER,
    HUGGING_FACE,
    TORCH_SUFFIXES,
    Format,
    formats,
    matching,
    require_whole_files,
)
from aptbench_callback.weights.checkpoint_sources import (
    Location,
    Stamp,
    locate,
    open_location,
    stamp_of,
)
from aptbench_callback.weights.checkpoint_steps import STATE, TrainerState, step_in_name
from aptbench_callback.weights.model_weights import Weights
from aptbench_callback.weights.tokenizer import (
    TOKENIZER_FILES,
    TOKENIZER_MARKS,
    has_tokenizer,
    load_tokenizer,
)

Listing = dict[Location, Stamp]
CONFIG_FILES = ("config.json", "*.py")
_STAMPS = "aptbench_stamps.json"
_UNFINISHED = re.compile(
    r"^(\.(?!hf_metadata)|tmp|__pycache__)|[-_.](tmp|temp|partial|unfinished)$"
)
_WEIGHT_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors")
# What Trainer saves beside a model, and all shards but the first.
_NO_MODEL = re.compile(r"optim|^(training_args|rng_state|scheduler|scaler)|(?<!0001)-of-\d")
_DEEPEST = 8  # links may form a loop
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
_PLACEHOLDER = re.compile(r"\{(checkpoint|output)\}")
_SHELL_SIGNS = {"&&", "||", "|", ";", "&", "<", ">", ">>", "2>", "2>&1"}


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
        indexes = _pick(self.listing, self.folder, ["*.index.json"])
        files = (*self.weights, *indexes, *self.config, *self.tokenizer)
        return {file: self.listing[file] for file in files if file in self.listing}

    def holds(self, name: str) -> bool:
        return self.root / name in self.listing

    def read_state(self) -> TrainerState | None:
        return TrainerState.read(self.root) if self.holds(STATE) else None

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
    root = open_location(given)
    listing = list_files(root) if listing is None else listing
    names = defaultdict[Location, list[str]](list)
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
        tokenizer = _tokenizer(listing, [root])
        return SavedCheckpoint(root, listing, root, None, [*listing], [], tokenizer)
    for marks, advice in _TRAINERS.items() if kind is not HUGGING_FACE else []:
        if matching([str(file.path.relative_to(root.path)) for file in listing], marks):
            raise UsageError(f"{root} is a checkpoint of {advice}.")
    if kind is None:
        remedy = f"For another format, give the trainer's own converter: {ANY_CONVERTER}."
        raise UsageError(f"{root} {_why_no_weights(root, listing)} {remedy}")
    folder = _choose(root, found[kind], "latest" in names[root])
    try:
        weights = [folder / name for name in kind.files(folder, names[folder])]
    except EvaluationError as error:
        raise UsageError(f"{folder}: {error}") from error
    nearby = [folder]
    while nearby[-1] != root:
        nearby.append(nearby[-1].parent)
    config, tokenizer = _config(listing, nearby, model_config, kind), _tokenizer(listing, nearby)
    return SavedCheckpoint(root, listing, folder, kind, weights, config, tokenizer)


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
        and (not stamp or (name.endswith(_WEIGHT_SUFFIXES) and not _NO_MODEL.search(name)))
    ]


def has_step(location: Location, pattern: str | None = None) -> bool:
    return step_in_name(location.name, pattern) is not None or STATE in location.entries()


def holds_weights(files: Iterable[Location]) -> bool:
    return any(f.name.endswith((*_WEIGHT_SUFFIXES, ".distcp")) for f in files)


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
    listing: Listing, nearby: list[Location], given: Path | None, kind: Format
) -> list[Location]:
    own = [folder for folder in nearby if folder / "config.json" in listing]
    if folder := next(filter(has_config, own), None):
        return _pick(listing, folder, CONFIG_FILES)
    if given:
        return _pick(list_files(folder := open_location(given), 1), folder, CONFIG_FILES)
    if kind is HUGGING_FACE and nearby[0] in own:
        return [nearby[0] / "config.json"]  # for transformers to say what is wrong with it
    remedy = "Name a folder or hub model that has it with --model-config."
    if kind is not HUGGING_FACE:
        remedy += f" If its tensors have the trainer's own names, add {ANY_CONVERTER}."
    raise UsageError(f"{nearby[0]} holds no config.json for its {kind.name} weights. {remedy}")


def _tokenizer(listing: Listing, nearby: list[Location]) -> list[Location]:
    holders = (folder for folder in nearby if _pick(listing, folder, TOKENIZER_MARKS))
    return next((_pick(listing, folder, TOKENIZER_FILES) for folder in holders), [])


def _pick(listing: Listing, folder: Location, patterns: Collection[str]) -> list[Location]:
    names = [file.name for file in listing if file.path.parent == folder.path]
    return [folder / name for name in matching(names, patterns)]


def _why_no_weights(root: Location, listing: Listing) -> str:
    if root in listing:
        return "is not a folder."
    if others := _pick(listing, root, ["*.safetensors"]):
        return (
            f"holds {others[0].name}, but no model.safetensors. Rename it if it is the whole model "
            "in Hugging Face format."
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


class CheckpointReader:
    """Applies --tokenizer, --model-config and --convert, for `eval` and `watch` alike."""

    def __init__(
        self,
        run: RunFolder,
        settings: Settings,
        tokenizer: str | None = None,
        model_config: str | None = None,
        convert: str | None = None,
    ) -> None:
        self.run, self.settings = run, settings
        self._tokenizer = locate(tokenizer, weights=False) if tokenizer else None
        self._model_config = _config_folder(model_config) if model_config else None
        self.converter = Converter(convert, settings.sidecar, run.logs) if convert else None

    def find(self, root: Location | Path, listing: Listing | None = None) -> SavedCheckpoint:
        converts = self.converter is not None
        saved = find_checkpoint(root, self._model_config, listing, can_convert=converts)
        given = self._tokenizer or (self._model_config and has_tokenizer(self._model_config))
        if saved.format and not (saved.tokenizer or given):
            raise UsageError(
                f"{saved.root} holds no tokenizer. Name a folder or hub model that has it with "
                "--tokenizer."
            )
        return saved

    def describe(self, saved: SavedCheckpoint, attempt: int, step: int) -> Checkpoint:
        state, per_step = saved.read_state(), self.settings.tokens_per_step
        if saved.holds(STATE) and not state:
            warn_once(f"{saved.root / STATE} cannot be read, so it gives no step, tokens or rates.")
        counted = (state.num_input_tokens_seen or None) if state else None
        tokens = step * per_step if per_step else counted
        source, weights_id = str(saved.folder), self.weights_id(saved)
        return Checkpoint(
            step=step, attempt=attempt, tokens=tokens, source=source, weights_id=weights_id
        )

    def weights_id(self, saved: SavedCheckpoint) -> str:
        """A hash for the config and the weights, and one for the other files that are read."""
        stamps, facts = saved.stamps, list[object]()
        config = [file for file in saved.config if file.name == "config.json" and file in stamps]
        if self._model_config and not config:
            facts.append((self._model_config / "config.json").read_bytes())
        if saved.format and (options := self.settings.options(saved.format.name)):
            facts.append(options)
        if self.converter and not saved.format:
            facts.append(self.converter.command)
        facts += [tuple(stamps.pop(file)) for file in (*config, *saved.weights)]
        if (first := short_hash(ascii(facts))) in self._stored_ids:  # some have only that one
            return first
        return first + short_hash(ascii([*map(tuple, stamps.values())]))

    @cached_property
    def _stored_ids(self) -> set[str | None]:
        return {evaluation.weights_id for evaluation in self.run.stored()}

    def fetch(self, saved: SavedCheckpoint, folder: Path, *, outlast: bool) -> None:
        """Makes a folder for `open_weights`, through the converter if it takes that."""
        if saved.format:
            saved.link_into(folder, outlast=outlast)
            return
        assert self.converter is not None
        saved.fetch_description(folder)  # a tokenizer that the converter writes replaces this one
        with TemporaryDirectory(dir=folder.parent) as scratch:
            original = saved.root.local or _download(saved, Path(scratch, saved.root.name))
            self.converter.run(original, output := Path(scratch, "converted"))
            saved.require_as_listed()
            try:
                product = find_checkpoint(output, self._model_config)
                product.require_whole()
            except UsageError as error:
                raise EvaluationError(f"The converter's output cannot be read. {error}") from error
            for file in saved.tokenizer if product.tokenizer else []:
                (folder / file.name).unlink()
            product.link_into(folder, outlast=True)

    def tokenizer(self, folder: Path) -> Any:
        """That of --tokenizer, or else the fetched folder's, or else that of --model-config."""
        own = folder if has_tokenizer(folder) else None
        chosen = self._tokenizer or own or self._model_config or folder
        return load_tokenizer(chosen, self.settings.trust_remote_code)


def _download(saved: SavedCheckpoint, copy: Path) -> Path:
    """Nobody knows which files a converter needs."""
    for file in saved.listing:
        target = copy / file.path.relative_to(saved.root.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.fetch(target)
    find_checkpoint(copy, None, can_convert=True).require_whole()
    return copy


def _config_folder(name: str) -> Path:
    path = Path(name)
    folder = locate(
        str(path.absolute().parent) if path.name == "config.json" else name, weights=False
    )
    if not has_config(open_location(folder)):
        raise UsageError(f"--model-config: {folder} holds no config.json with a model_type.")
    return folder


class Converter:
    def __init__(self, command: str, sidecar: SidecarSettings, logs: Path) -> None:
        self.command, self._sidecar, self._log = command, sidecar, logs / "convert.log"
        try:
            self._words = words = shlex.split(command)
        except ValueError as error:
            raise UsageError(f"--convert cannot be split into words: {error}.") from error
        if set(_PLACEHOLDER.findall(command)) != {"checkpoint", "output"}:
            raise UsageError(
                "--convert needs both placeholders, as in 'COMMAND {checkpoint} {output}'."
            )
        if signs := _SHELL_SIGNS.intersection(words):
            raise UsageError(
                f"--convert runs without a shell, so {min(signs)} has no meaning. "
                "Put the commands in a script, and name that."
            )
        if not (_PLACEHOLDER.search(words[0]) or shutil.which(words[0])):
            raise UsageError(f"--convert: {words[0]} is no program that can be run from here.")

    def run(self, checkpoint: Path, output: Path) -> None:
        if "convert_nanotron_to_hf" in self.command and _has_interleaved_rope(checkpoint):
            raise EvaluationError(
                f"{checkpoint} has rope_interleaved: true. nanotron's converter does not reorder "
                "Q and K for that, so the scores would be wrong. Give a converter that does."
            )
        paths = {"checkpoint": str(checkpoint), "output": str(output.absolute())}
        command = [_PLACEHOLDER.sub(lambda found: paths[found[1]], word) for word in self._words]
        output.mkdir(parents=True)
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            log.write(f"\n$ {shlex.join(command)}\n".encode(errors="replace"))
            start = log.tell()
        logger.info(f"Converting {checkpoint}. The converter's log is {self._log}.")
        devices, limit_s = self._sidecar.devices, self._sidecar.timeout_s
        environment = child_environment([str(device) for device in devices] if devices else None)
        process = TetheredProcess(command, environment, self._log, piped=False)
        try:
            process.process.wait(limit_s)
        except TimeoutExpired:
            raise EvaluationError(
                f"The converter had not finished {checkpoint} after {limit_s:g} s "
                f"(sidecar.timeout_s). See {self._log}."
            ) from None
        finally:
            process.stop()
        if b"The process ended with exit code 0.\n" not in self._log.read_bytes()[start:]:
            raise EvaluationError(f"The converter failed on {checkpoint}. {process.last_errors()}")


def _has_interleaved_rope(checkpoint: Path) -> bool:
    config = checkpoint / "model_config.json"
    return config.is_file() and bool(re.search(rb'"rope_interleaved":\s*true', config.read_bytes()))

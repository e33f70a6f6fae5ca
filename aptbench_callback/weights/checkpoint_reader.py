"""Applies --tokenizer, --model-config and --convert, for `eval` and `watch` alike."""

import re
import shlex
import shutil
import time
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.base.processes import TetheredProcess, child_environment
from aptbench_callback.config.settings import Settings, SidecarSettings
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.weights.checkpoint_sources import Location, open_location
from aptbench_callback.weights.checkpoint_steps import STATE, TrainerState
from aptbench_callback.weights.checkpoints import (
    Listing,
    SavedCheckpoint,
    find_checkpoint,
    has_config,
)
from aptbench_callback.weights.hf_folder import locate
from aptbench_callback.weights.tokenizer import has_tokenizer, load_tokenizer

_PLACEHOLDER = re.compile(r"\{(checkpoint|output)\}")
_SHELL_SIGNS = {"&&", "||", "|", ";", "&", "<", ">", ">>", "2>", "2>&1"}
_ENDING = re.compile(rb"The process ended with ([^.\n]+)\.\n")


class CheckpointReader:
    def __init__(
        self,
        run: RunFolder,
        settings: Settings,
        tokenizer: str | None = None,
        model_config: str | None = None,
        convert: str | None = None,
    ) -> None:
        self.run, self._settings = run, settings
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
        if self._settings.tokens_per_step:
            tokens: int | None = step * self._settings.tokens_per_step
        else:
            state = TrainerState.read(saved.root) if saved.root / STATE in saved.listing else None
            tokens = (state.num_input_tokens_seen or None) if state else None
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
        if saved.format and (options := self._settings.options(saved.format.name)):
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
        return load_tokenizer(chosen, self._settings.trust_remote_code)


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
        """Empties `output` first."""
        if "convert_nanotron_to_hf" in self.command and _has_interleaved_rope(checkpoint):
            raise EvaluationError(
                f"{checkpoint} has rope_interleaved: true. nanotron's converter does not reorder "
                "Q and K for that, so the scores would be wrong. Give a converter that does."
            )
        paths = {"checkpoint": str(checkpoint), "output": str(output.absolute())}
        command = [_PLACEHOLDER.sub(lambda found: paths[found[1]], word) for word in self._words]
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir(parents=True)
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            log.write(f"\n$ {shlex.join(command)}\n".encode(errors="replace"))
            start = log.tell()
        logger.info(f"Converting {checkpoint}. The converter's log is {self._log}.")
        devices, limit_s = self._sidecar.devices, self._sidecar.timeout_s
        environment = child_environment([str(device) for device in devices] if devices else None)
        deadline = time.monotonic() + limit_s
        process = TetheredProcess(command, environment, self._log, piped=False)
        try:
            while process.alive:
                if time.monotonic() > deadline:
                    raise EvaluationError(
                        f"The converter had not finished {checkpoint} after {limit_s:g} s "
                        f"(sidecar.timeout_s). See {self._log}."
                    )
                time.sleep(0.05)
        finally:
            process.stop()
        with self._log.open("rb") as log:
            log.seek(max(start, self._log.stat().st_size - 4096))
            endings = _ENDING.findall(log.read())
        if endings[-1:] != [b"exit code 0"]:
            raise EvaluationError(f"The converter failed on {checkpoint}. {process.last_errors()}")


def _has_interleaved_rope(checkpoint: Path) -> bool:
    config = checkpoint / "model_config.json"
    return config.is_file() and bool(re.search(rb'"rope_interleaved":\s*true', config.read_bytes()))

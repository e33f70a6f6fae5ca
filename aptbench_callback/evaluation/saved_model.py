"""Jobs on checkpoints that are already saved: how they are read, and scoring one of them."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from aptbench_callback.base.errors import EvaluationError, UsageError, describe
from aptbench_callback.base.log import logger
from aptbench_callback.config.loading import choose_window
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.evaluator import Evaluator
from aptbench_callback.evaluation.request_runner import Progress
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import Checkpoint, Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.weights.checkpoints import (
    SavedCheckpoint,
    children,
    find_checkpoint,
    has_config,
    progress_of,
    step_folder,
)
from aptbench_callback.weights.convert import Converter
from aptbench_callback.weights.hf_folder import locate
from aptbench_callback.weights.model_config import load_config, model_window
from aptbench_callback.weights.tokenizer import has_tokenizer, load_tokenizer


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
        self._settings = settings
        self._tokenizer = locate(tokenizer, weights=False) if tokenizer else None
        self.model_config = _config_folder(model_config) if model_config else None
        self.converter = Converter(convert, settings.sidecar, run.logs) if convert else None

    def find(self, path: Path) -> SavedCheckpoint:
        return find_checkpoint(path, self.model_config, can_convert=self.converter is not None)

    def describe(self, saved: SavedCheckpoint | Path, attempt: int, step: int | None) -> Checkpoint:
        """A path stands for a checkpoint that cannot be read."""
        folders = [saved] if isinstance(saved, Path) else saved.folders
        known = (progress_of(path) for path in (step_folder(folders[-1]), *folders))
        own_step, tokens = next((pair for pair in known if pair[0] is not None), (0, None))
        step = step if step is not None else own_step or 0
        if self._settings.tokens_per_step:
            tokens = step * self._settings.tokens_per_step
        weights_id = None if isinstance(saved, Path) else self.weights_id(saved)
        return Checkpoint(
            step=step, attempt=attempt, tokens=tokens, source=str(folders[0]), weights_id=weights_id
        )

    def weights_id(self, saved: SavedCheckpoint) -> str | None:
        """From sizes and dates, since hashing large weights takes minutes."""
        with suppress(OSError):
            files, facts = saved.files, list[object]()
            if saved.config in saved.folders:
                files = [saved.config / "config.json", *files]
            elif self.model_config:
                facts.append((self.model_config / "config.json").read_bytes())
            if self.converter and saved.format == "other":
                facts.append(self.converter.command)
            stats = map(Path.stat, files)
            return short_hash(ascii(facts + [(stat.st_size, stat.st_mtime_ns) for stat in stats]))
        return None

    @contextmanager
    def converted(self, saved: SavedCheckpoint, output: Path) -> Iterator[SavedCheckpoint]:
        """The converter's product, which is deleted afterwards, or else the checkpoint itself."""
        if not (self.converter and saved.format == "other"):
            yield saved
            return
        try:
            before = self.weights_id(saved)
            self.converter.run(saved.root, output)
            if self.weights_id(saved) != before:
                raise EvaluationError(f"{saved.root} changed while it was being converted.")
            try:
                product = find_checkpoint(output, self.model_config, converted=True)
                product.require_whole()
            except UsageError as error:
                raise EvaluationError(f"The converter's output cannot be read. {error}") from error
            yield product
        finally:
            shutil.rmtree(output, ignore_errors=True)

    def tokenizer(self, *folders: Path) -> Any:
        """That of --tokenizer, or else the first one in these folders or beside --model-config."""
        places = [*folders, *filter(None, [self.model_config])]
        chosen = self._tokenizer or next(filter(has_tokenizer, places), folders[-1])
        return load_tokenizer(chosen, self._settings.trust_remote_code)


def _config_folder(name: str) -> Path:
    path = Path(name)
    folder = locate(
        str(path.absolute().parent) if path.name == "config.json" else name, weights=False
    )
    if not has_config(folder):
        raise UsageError(f"--model-config: {folder} holds no config.json with a model_type.")
    return folder


def evaluate_saved(
    model: str,
    run: RunFolder,
    settings: Settings,
    *,
    tokenizer: str | None,
    step: int | None,
    progress: Progress,
    model_config: str | None = None,
    convert: str | None = None,
) -> Evaluation:
    """The caller has made `sidecar.devices` the visible GPUs."""
    devices = settings.sidecar.devices
    reader = CheckpointReader(run, settings, tokenizer, model_config, convert)
    path = Path(model).absolute() if Path(model).is_file() else locate(model, weights=True)
    saved = _find_here_or_beside(reader, path)
    gpus = len(devices) if devices else min(1, torch.cuda.device_count())
    checkpoint = reader.describe(saved, attempt=0, step=step)
    if saved.folder != path:
        logger.info(f"Scoring the {saved.format} weights in {saved.folder}.")
    for earlier in run.evaluations():
        if (
            earlier.step == checkpoint.step
            and earlier.method
            and earlier.source != checkpoint.source
        ):
            raise UsageError(
                f"{run.path} already holds step {earlier.step} of "
                f"{earlier.source or 'a training run'}. Give another --output-dir or --step."
            )
    with ExitStack() as stack:
        folder, ready = saved.folder, saved
        if (saved.format, saved.config) != ("Hugging Face", folder):
            if saved.format != "Hugging Face":
                saved.require_whole()
            run.unfinished.mkdir(parents=True, exist_ok=True)
            scratch = Path(stack.enter_context(TemporaryDirectory(dir=run.unfinished))).absolute()
            ready = stack.enter_context(reader.converted(saved, scratch / "converted"))
            ready.link_into(folder := scratch / "model", outlast=False)
        config = load_config(folder, settings.trust_remote_code)
        window = choose_window(settings, model_window(config))
        loaded = reader.tokenizer(*ready.folders, *saved.folders)
        evaluator = Evaluator(run, settings, window, loaded, config, gpus)
        stack.enter_context(closing(evaluator))
        logger.info(evaluator.summary)
        for warning in evaluator.warnings:
            logger.warning(warning)
        checkpoint.attempt = run.begin_attempt(settings, window, start_step=None).number
        try:
            return evaluator.evaluate_resumably(folder, checkpoint, progress)
        except UsageError:
            raise
        except Exception as error:  # a bad checkpoint can make transformers raise anything
            failure = Evaluation.of(checkpoint, status="failed", reason=describe(error))
            run.write(failure)
            return failure


def _find_here_or_beside(reader: CheckpointReader, path: Path) -> SavedCheckpoint:
    """A trainer's own folder may lie beside its conversion: step1000 and step1000-hf."""
    try:
        return reader.find(path)
    except UsageError:
        for other in children(path.parent) if progress_of(path)[0] is not None else []:
            if re.fullmatch(rf"{re.escape(path.name)}[-_.](hf|huggingface)", other.name, re.I):
                return reader.find(other)
        raise

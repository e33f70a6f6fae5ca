"""Scores one checkpoint that is already saved."""

import re
import shlex
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.base.log import OnProgress, logger
from aptbench_callback.config.loading import choose_context
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.evaluator import Evaluator
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.weights.checkpoint_formats import HUGGING_FACE
from aptbench_callback.weights.checkpoint_sources import Location, locate, open_location
from aptbench_callback.weights.checkpoint_steps import (
    CONVERTED,
    COUNTS_SAVES,
    counts_saves,
    step_in_name,
    step_of,
)
from aptbench_callback.weights.checkpoints import (
    CheckpointReader,
    SavedCheckpoint,
    children,
    has_step,
    holds_weights,
)
from aptbench_callback.weights.model_config import load_config, model_context

# Folders that trainers make inside a step's folder.
_INNER = re.compile(r"hf(_\w+)?|huggingface|consolidated|model(_and_optim)?|pytorch_model_fsdp_0")


def evaluate_saved(
    model: str,
    run: RunFolder,
    settings: Settings,
    *,
    step: int | None,
    progress: OnProgress,
    revision: str | None = None,
    **reading: str | None,
) -> Evaluation:
    """`reading` is for a CheckpointReader. `sidecar.devices` are already the visible GPUs."""
    devices = settings.sidecar.devices
    gpus = len(devices) if devices else min(1, torch.cuda.device_count())
    reader = CheckpointReader(run, settings, **reading)
    location = _open(model, revision)
    saved = _find_here_or_beside(reader, location)
    checkpoint = reader.describe(saved, attempt=0, step=_step(saved) if step is None else step)
    if saved.format and saved.folder != location:
        logger.info(f"Scoring the {saved.format.name} weights in {saved.folder}.")
    for earlier in (e for e in run.evaluations() if e.step == checkpoint.step):
        if earlier.method and earlier.source != checkpoint.source:
            raise UsageError(
                f"{run.path} already holds step {earlier.step} of "
                f"{earlier.source or 'a training run'}. Give another --output-dir or --step."
            )
    if saved.format is not HUGGING_FACE:  # whose faults are found as it is opened
        saved.require_whole()
    try:
        run.unfinished.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"output_dir: cannot write {run.path}: {error.strerror}.") from error
    with TemporaryDirectory(dir=run.unfinished) as scratch:
        reader.fetch(saved, folder := Path(scratch, "model").absolute(), outlast=False)
        config = load_config(folder, settings.trust_remote_code)
        max_context = choose_context(settings, model_context(config))
        loaded = reader.tokenizer(folder)
        with closing(Evaluator(run, settings, max_context, loaded, config, gpus)) as evaluator:
            logger.info(evaluator.summary)
            for warning in evaluator.warnings:
                logger.warning(warning)
            checkpoint.attempt = run.begin_attempt(settings, max_context, start_step=None).number
            try:
                return evaluator.evaluate_resumably(folder, checkpoint, progress)
            except UsageError:
                raise
            except Exception as error:  # a bad checkpoint can make transformers raise anything
                failure = Evaluation.of(checkpoint, status="failed", reason=describe(error))
                run.write(failure)
                return failure


def _open(model: str, revision: str | None) -> Location:
    if model.startswith("hf://") and "@" not in model:
        revision = revision or "main"
    if not (revision or "://" in model or Path(model).is_file()):
        return open_location(locate(model, weights=True))
    location = open_location(model, revision)
    if not location.entries():
        raise UsageError(f"Nothing is at {location}, or your credentials do not show it.")
    return location


def _find_here_or_beside(reader: CheckpointReader, root: Location) -> SavedCheckpoint:
    """A trainer's own folder may lie beside its conversion: step1000 and step1000-hf."""
    names = root.entries()
    is_one = "latest" in names or has_step(root) or holds_weights(root / name for name in names)
    if inner := [] if is_one else [child for child in children(root) if has_step(child)]:
        raise UsageError(
            f"{root} holds checkpoints, such as {inner[-1].name}. Name one of them, or score them "
            f"all with `aptbench watch {shlex.quote(str(root))} --once`."
        )
    try:
        return reader.find(root)
    except UsageError:
        for other in children(root.parent) if step_in_name(root.name) is not None else []:
            if other != root and CONVERTED.sub("", other.name) == root.name:
                return reader.find(other)
        raise


def _step(saved: SavedCheckpoint) -> int:
    """`iter_0001000/hf` has the step of `iter_0001000`."""
    outer = saved.root
    while _INNER.fullmatch(outer.name):
        outer = outer.parent
    if counts_saves(outer.name, saved.listing):
        logger.warning(f"{outer} {COUNTS_SAVES} It is stored as step 0 unless you give --step.")
        return 0
    inner = [] if saved.folder == saved.root else [saved.folder, saved.folder.parent]
    folders = [saved.root, *inner, *([] if outer.name.isdigit() else [outer])]
    steps = (step_of(folder, folder.entries()) for folder in folders)
    return next((step for step in steps if step is not None), 0)

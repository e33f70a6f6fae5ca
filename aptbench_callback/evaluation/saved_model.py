"""Jobs on checkpoints that are already saved: what they are about, and scoring one of them."""

import json
import re
from contextlib import closing, suppress
from pathlib import Path

import torch

from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.base.log import logger
from aptbench_callback.config.loading import choose_window
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.evaluator import Evaluator
from aptbench_callback.evaluation.request_runner import Progress
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import Checkpoint, Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.weights.loading import (
    load_config,
    load_tokenizer,
    locate,
    model_window,
    weight_files,
)

_STEP_IN_NAME = re.compile(r"(?:checkpoint|ckpt|step|iter(?:ation)?)s?[-_=]?(\d+)|^(\d+)$", re.I)


def progress_of(folder: Path) -> tuple[int | None, int | None]:
    """A checkpoint's step and tokens, from Trainer's state or else from the folder's name."""
    with suppress(OSError, ValueError, KeyError):
        state = json.loads((folder / "trainer_state.json").read_bytes())
        return state["global_step"], state.get("num_input_tokens_seen") or None
    found = _STEP_IN_NAME.search(folder.name)
    return (int(found[1] or found[2]) if found else None), None


def describe_saved(folder: Path, settings: Settings, attempt: int, step: int | None) -> Checkpoint:
    own_step, tokens = progress_of(folder)
    step = step if step is not None else own_step or 0
    if settings.tokens_per_step:
        tokens = step * settings.tokens_per_step
    return Checkpoint(
        step=step,
        attempt=attempt,
        tokens=tokens,
        source=str(folder),
        weights_id=_weights_id(folder),
    )


def _weights_id(folder: Path) -> str | None:
    """From sizes and dates, since hashing large weights takes minutes."""
    with suppress(OSError, UsageError):
        stats = [file.stat() for file in (folder / "config.json", *weight_files(folder))]
        return short_hash(ascii([(stat.st_size, stat.st_mtime_ns) for stat in stats]))
    return None


def evaluate_saved(
    model: str,
    run: RunFolder,
    settings: Settings,
    *,
    tokenizer: str | None,
    step: int | None,
    progress: Progress,
) -> Evaluation:
    """The caller has made `sidecar.devices` the visible GPUs."""
    devices = settings.sidecar.devices
    folder = locate(model, weights=True)
    weight_files(folder)
    gpus = len(devices) if devices else min(1, torch.cuda.device_count())
    checkpoint = describe_saved(folder, settings, attempt=0, step=step)
    for earlier in run.evaluations():
        if earlier.step == checkpoint.step and earlier.method and earlier.source != str(folder):
            raise UsageError(
                f"{run.path} already holds step {earlier.step} of "
                f"{earlier.source or 'a training run'}. Give another --output-dir or --step."
            )
    config = load_config(folder, settings.trust_remote_code)
    window = choose_window(settings, model_window(config))
    tokenizer_folder = locate(tokenizer, weights=False) if tokenizer else folder
    loaded = load_tokenizer(tokenizer_folder, settings.trust_remote_code)
    with closing(Evaluator(run, settings, window, loaded, config, gpus)) as evaluator:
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

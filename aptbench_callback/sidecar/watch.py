"""The sidecar as a job of its own, over a run's spool or a folder of checkpoints."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from aptbench_callback.backends.registry import choose_runtime
from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.config.loading import Config, choose_window, load_settings
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.saved_model import progress_of
from aptbench_callback.sidecar.checkpoint_folder import CheckpointFolder, Stager, subfolders
from aptbench_callback.sidecar.queue import SnapshotQueue
from aptbench_callback.sidecar.supervisor import Job, Supervisor
from aptbench_callback.store.lineage import Attempt
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.registry import check_settings
from aptbench_callback.weights.loading import (
    count_parameters,
    load_config,
    load_tokenizer,
    locate,
    model_window,
    save_tokenizer,
)
from aptbench_callback.weights.sizing import Sizing

Report = Callable[[Evaluation], None]
_BUSY_POLL_S, _IDLE_POLL_S = 0.1, 2.0
# These belong to the training job's own machine and mode.
_NOT_INHERITED = {"mode": "async", "sidecar": {"devices": None, "share": None}}


def watch_folder(
    folder: Path,
    output_dir: Path | None,
    layers: Sequence[Config],
    report: Callable[[RunFolder, Evaluation], None],
    *,
    tokenizer: str | None,
    once: bool,
) -> None:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    run = RunFolder.find(folder)
    steps = (progress_of(path)[0] for path in subfolders(folder))
    holds_checkpoints = folder.name != "spool" and any(step is not None for step in steps)
    if run and run.last_training() and not (output_dir and holds_checkpoints):
        if output_dir and output_dir.absolute() != run.path:
            raise UsageError(
                f"--output-dir is for checkpoints. This spool's results go to {run.path}."
            )
        # A new launch may have other settings, or another tokenizer.
        while (training := run.last_training()) and not _watch_launch(
            run, training, layers, partial(report, run), once=once
        ):
            logger.info("Training was launched again, so the sidecar starts again.")
        return
    settings = load_settings(*layers)
    run = RunFolder(Path(output_dir or settings.output_dir or folder / "aptbench").absolute())
    _watch_checkpoints(
        folder.absolute(), run, settings, partial(report, run), tokenizer=tokenizer, once=once
    )


def _watch_launch(
    run: RunFolder, training: Attempt, layers: Sequence[Config], report: Report, *, once: bool
) -> bool:
    """True once training has ended and all is scored. False if it was launched again."""
    settings = load_settings(training.settings, _NOT_INHERITED, *layers)
    _check(settings)
    config = load_config(run.model_folder(training.number), settings.trust_remote_code)
    window = choose_window(settings, model_window(config), training.window)
    run.begin_attempt(settings, window, start_step=None)
    with _sidecar(run, settings, training.number, window, report) as (supervisor, queue):
        queue.training_attempt = training.number
        while True:
            ended = run.progress(training.number).ended  # before the scan, to miss nothing
            _score_what_is_whole(supervisor, queue)
            if (latest := run.last_training()) and latest.number != training.number:
                return False
            if once or (ended and queue.settled):
                return True
            time.sleep(_IDLE_POLL_S)


def _watch_checkpoints(
    folder: Path,
    run: RunFolder,
    settings: Settings,
    report: Report,
    *,
    tokenizer: str | None,
    once: bool,
) -> None:
    _check(settings)
    checkpoints = CheckpointFolder(folder, patient=not once)
    first = _first_whole(checkpoints, once=once)
    trusted = settings.trust_remote_code
    kept = next((e.method.window for e in reversed(run.evaluations()) if e.method), None)
    config = load_config(first, trusted)
    window = choose_window(settings, model_window(config), kept)
    size = count_parameters(config, trusted)
    settings = Sizing(size, 2 * size).fill_in(settings)
    loaded = load_tokenizer(locate(tokenizer, weights=False) if tokenizer else first, trusted)

    def begin_attempt() -> int:
        return run.begin_attempt(settings, window, start_step=None).number

    attempt = begin_attempt()
    save_tokenizer(loaded, run.model_folder(attempt))
    for file in (first / "config.json", *first.glob("*.py")):
        shutil.copy(file, run.model_folder(attempt))
    with _sidecar(run, settings, attempt, window, report) as (supervisor, queue):
        stager, staged = Stager(checkpoints, run, queue, settings, begin_attempt, attempt), True
        while True:
            _score_what_is_whole(supervisor, queue)
            if once and not staged:
                return
            time.sleep(0 if staged else _IDLE_POLL_S)
            ready = supervisor.introduction
            staged = stager.stage_next(ready.method if ready else None)


def _check(settings: Settings) -> None:
    devices = [str(device) for device in settings.sidecar.devices or []]
    choose_runtime(settings, len(devices), devices)
    check_settings(settings)  # downloads here, where its progress shows


def _first_whole(checkpoints: CheckpointFolder, *, once: bool) -> Path:
    told = None
    while True:
        problems = {path: problem for _, path, problem in checkpoints.changes()}
        checkpoints.offer_again()
        if whole := [path for path, problem in problems.items() if not problem]:
            return whole[0]
        state = "\n".join(filter(None, problems.values())) or (
            f"{checkpoints.path} holds no checkpoint folder that is whole and has a step in its "
            "name, such as checkpoint-500."
        )
        if once:
            raise UsageError(state)
        if state != told and not checkpoints.is_changing():
            logger.info(f"{state} Waiting.")
            told = state
        time.sleep(_IDLE_POLL_S)


@contextmanager
def _sidecar(
    run: RunFolder, settings: Settings, attempt: int, window: int, report: Report
) -> Iterator[tuple[Supervisor, SnapshotQueue]]:
    devices = settings.sidecar.devices
    job = Job(
        run=run.path,
        attempt=attempt,
        settings=settings.model_dump(),
        window=window,
        devices=[str(device) for device in devices] if devices else None,
    )
    queue = SnapshotQueue(run, report, "all", settings.sidecar.timeout_s)
    if not queue.lock.acquire():
        raise UsageError(f"Another job is scoring {run.path}.")
    with closing(queue), closing(Supervisor(job, settings, queue)) as supervisor:
        supervisor.wait_until_ready(settings.sidecar.timeout_s)
        yield supervisor, queue


def _score_what_is_whole(supervisor: Supervisor, queue: SnapshotQueue) -> None:
    queue.tick(scan=True)
    while True:
        supervisor.tick()
        if supervisor.gave_up or not queue.scoring:
            cause = supervisor.gave_up or "Another job has taken the scoring over."
            raise EvaluationError(f"{cause} Unscored snapshots are kept.")
        if not queue.has_whole_snapshots:
            return
        time.sleep(_BUSY_POLL_S)

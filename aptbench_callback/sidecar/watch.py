"""The sidecar as a job of its own, over a run's spool or a folder of checkpoints."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.config.loading import Config, choose_window, load_settings
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.sidecar.messages import Job
from aptbench_callback.sidecar.staging import Stager, checkpoints_in, problem_with
from aptbench_callback.sidecar.supervisor import Supervisor, lock_spool
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.weights.loading import load_config, load_tokenizer, locate, model_window

Report = Callable[[Evaluation], None]
_BUSY_POLL_S, _IDLE_POLL_S = 0.1, 2.0
# These belong to the training job's own machine.
_NOT_INHERITED = {"sidecar": {"devices": None, "share": None}}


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
    holds_checkpoints = bool(checkpoints_in(folder)) and folder.name != "spool"
    if run and run.last_training() and not (output_dir and holds_checkpoints):
        if output_dir and output_dir.absolute() != run.path:
            raise UsageError(
                f"--output-dir is for checkpoints. This spool's results go to {run.path}."
            )
        _watch_spool(run, layers, partial(report, run), once=once)
        return
    settings = load_settings(*layers)
    run = RunFolder(Path(output_dir or settings.output_dir or folder / "aptbench").absolute())
    _watch_checkpoints(
        folder.absolute(), run, settings, partial(report, run), tokenizer=tokenizer, once=once
    )


def _watch_spool(run: RunFolder, layers: Sequence[Config], report: Report, *, once: bool) -> None:
    """Ends once training has ended and nothing is left to score."""
    training = run.last_training()
    assert training is not None
    settings = load_settings(training.settings, _NOT_INHERITED, *layers)
    config = load_config(run.model_folder(training.number), settings.trust_remote_code)
    window = choose_window(settings, model_window(config), training.window)
    open_items(settings.items, settings.tasks)  # downloads here, where its progress shows

    def training_has_ended() -> bool:
        latest = run.last_training()
        return latest is None or run.progress(latest.number).ended

    run.begin_attempt(settings, window, start_step=None)
    with _supervising(run, settings, training.number, window, report) as supervisor:
        while True:
            ended = training_has_ended()  # before the look at the spool, to miss nothing
            _drain(supervisor, wait_for_writers=not once)
            if once or ended:
                return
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
    open_items(settings.items, settings.tasks)
    first = _first_whole_checkpoint(folder, once=once)
    trusted = settings.trust_remote_code
    kept = next((e.method.window for e in reversed(run.evaluations()) if e.method), None)
    window = choose_window(settings, model_window(load_config(first, trusted)), kept)
    loaded = load_tokenizer(locate(tokenizer, weights=False) if tokenizer else first, trusted)
    attempt = run.begin_attempt(settings, window, start_step=None).number
    loaded.save_pretrained(run.model_folder(attempt))
    for file in (first / "config.json", *first.glob("*.py")):
        shutil.copy(file, run.model_folder(attempt))
    with _supervising(run, settings, attempt, window, report) as supervisor:
        stager = Stager(folder, run, settings, attempt, _storing(run, report))
        while True:
            staged = stager.stage_next(patient=not once)
            _drain(supervisor, wait_for_writers=False)
            if once and not staged:
                return
            time.sleep(0 if staged else _IDLE_POLL_S)


def _first_whole_checkpoint(folder: Path, *, once: bool) -> Path:
    told = None
    while True:
        problems = {path: problem_with(path) for path in checkpoints_in(folder)}
        if whole := [path for path, problem in problems.items() if not problem]:
            return whole[0]
        state = "\n".join(filter(None, problems.values())) or (
            f"{folder} holds no checkpoint folder with a step in its name, such as checkpoint-500."
        )
        if once:
            raise UsageError(state)
        if state != told:
            logger.info(f"{state} Waiting.")
        told = state
        time.sleep(_IDLE_POLL_S)


def _storing(run: RunFolder, report: Report) -> Report:
    def store_and_report(evaluation: Evaluation) -> None:
        if evaluation.status != "ok":  # the worker has stored the others
            run.write(evaluation)
        report(evaluation)

    return store_and_report


@contextmanager
def _supervising(
    run: RunFolder, settings: Settings, attempt: int, window: int, report: Report
) -> Iterator[Supervisor]:
    devices = settings.sidecar.devices
    job = Job(
        run=str(run.path),
        attempt=attempt,
        settings=settings.model_dump(),
        window=window,
        devices=[str(device) for device in devices] if devices else None,
    )
    lock = lock_spool(run)
    try:
        supervisor = Supervisor(run, job, settings.sidecar, _storing(run, report), keep_all=True)
        with closing(supervisor):
            supervisor.wait_until_ready(settings.sidecar.timeout_s)
            yield supervisor
    finally:
        lock.release()


def _drain(supervisor: Supervisor, *, wait_for_writers: bool) -> None:
    while True:
        supervisor.tick()
        if supervisor.gave_up:
            raise EvaluationError(f"{supervisor.gave_up} Unscored snapshots are kept.")
        if supervisor.idle and not (wait_for_writers and supervisor.backlog.being_written):
            return
        time.sleep(_BUSY_POLL_S)

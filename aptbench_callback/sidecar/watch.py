"""The sidecar as a job of its own, over a run's spool or a folder of checkpoints."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from aptbench_callback.backends.runtime import choose_runtime
from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.config.loading import Config, choose_window, load_settings
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.saved_model import CheckpointReader
from aptbench_callback.sidecar.checkpoint_folder import CheckpointFolder, Conversions, Stager
from aptbench_callback.sidecar.outputs import Outputs
from aptbench_callback.sidecar.queue import SnapshotQueue
from aptbench_callback.sidecar.supervisor import Job, Supervisor
from aptbench_callback.stats.stopping import rule_of
from aptbench_callback.store.lineage import Attempt
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.registry import check_settings
from aptbench_callback.weights.checkpoints import SavedCheckpoint, step_paths
from aptbench_callback.weights.model_config import count_parameters, load_config, model_window
from aptbench_callback.weights.sizing import Sizing
from aptbench_callback.weights.tokenizer import save_tokenizer

_BUSY_POLL_S, _IDLE_POLL_S = 0.1, 2.0
# These belong to the training job's own machine and mode.
_NOT_INHERITED = {"mode": "async", "sidecar": {"devices": None, "share": None}}


def watch_folder(
    folder: Path,
    output_dir: Path | None,
    layers: Sequence[Config],
    show: Callable[[RunFolder, Evaluation], None],
    reading: Mapping[str, str | None],
    wandb_project: str | None,
    *,
    once: bool,
) -> None:
    """`reading` holds the options of a CheckpointReader."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    run = RunFolder.find(folder)
    holds_checkpoints = folder.name != "spool" and step_paths(folder)
    if run and run.last_training() and not (output_dir and holds_checkpoints):
        if output_dir and output_dir.absolute() != run.path:
            raise UsageError(
                f"--output-dir is for checkpoints. This spool's results go to {run.path}."
            )
        if reading["convert"] or reading["model_config"]:
            raise UsageError(
                f"{run.path} is a callback's run folder, whose snapshots need no --convert or "
                "--model-config. To score saved checkpoints, give an --output-dir of their own."
            )
        with closing(Outputs(run, show, wandb_project)) as outputs:
            # A new launch may have other settings, or another tokenizer.
            while (training := run.last_training()) and not _watch_launch(
                run, training, layers, outputs, once=once
            ):
                logger.info("Training was launched again, so the sidecar starts again.")
        return
    settings = load_settings(*layers)
    run = RunFolder(Path(output_dir or settings.output_dir or folder / "aptbench").absolute())
    _check(settings)
    _check_stop_rule(settings, run)
    reader = CheckpointReader(run, settings, **reading)
    checkpoints = CheckpointFolder(folder.absolute(), reader, patient=not once)
    with closing(Outputs(run, show, wandb_project)) as outputs:
        _watch_checkpoints(checkpoints, run, settings, outputs, once=once)


def _watch_launch(
    run: RunFolder, training: Attempt, layers: Sequence[Config], outputs: Outputs, *, once: bool
) -> bool:
    """True once training has ended and all is scored. False if it was launched again."""
    settings = load_settings(training.settings, _NOT_INHERITED, *layers)
    _check(settings)
    if rule_of(settings) != rule_of(own := load_settings(training.settings)):
        logger.warning("Snapshots are judged by the training job's stop rule, and not by this one.")
    config = load_config(run.model_folder(training.number), settings.trust_remote_code)
    window = choose_window(settings, model_window(config), training.window)
    run.begin_attempt(settings, window, start_step=None)
    queue = SnapshotQueue(run, outputs.add, "all", settings.sidecar.timeout_s)
    with closing(queue), _sidecar(run, settings, training.number, window, queue) as supervisor:
        queue.training_attempt = training.number
        outputs.begin(own)
        while True:
            ended = run.progress(training.number).ended  # before the scan, to miss nothing
            _score_what_is_whole(supervisor, queue)
            if (latest := run.last_training()) and latest.number != training.number:
                return False
            if once or (ended and queue.settled):
                return True
            outputs.advance()
            time.sleep(_IDLE_POLL_S)


def _watch_checkpoints(
    folder: CheckpointFolder, run: RunFolder, settings: Settings, outputs: Outputs, *, once: bool
) -> None:
    queue = SnapshotQueue(run, outputs.add, "all", settings.sidecar.timeout_s)
    with closing(queue), closing(Conversions(folder.reader, run)) as conversions:
        if folder.reader.converter or run.attempts():
            _take_lock(run, queue)
            shutil.rmtree(conversions.folder, ignore_errors=True)  # left by a job that was killed
            outputs.begin(settings)  # at once, so that a job script finds no stale STOP
        described, others = _first_model(folder, run, conversions, once=once)
        trusted = settings.trust_remote_code
        kept = next((e.method.window for e in reversed(run.evaluations()) if e.method), None)
        config = load_config(described, trusted)
        window = choose_window(settings, model_window(config), kept)
        size = count_parameters(config, trusted)
        settings = Sizing(size, 2 * size).fill_in(settings)
        tokenizer = folder.reader.tokenizer(*others)

        def begin_attempt() -> int:
            return run.begin_attempt(settings, window, start_step=None).number

        attempt = begin_attempt()
        save_tokenizer(tokenizer, run.model_folder(attempt))
        for file in (*described.glob("*.py"), described / "config.json"):
            shutil.copy(file, run.model_folder(attempt))
        with _sidecar(run, settings, attempt, window, queue) as supervisor:
            outputs.begin(settings)
            stager, staged = Stager(folder, run, queue, conversions, begin_attempt, attempt), True
            while True:
                _score_what_is_whole(supervisor, queue)
                if once and not staged:
                    return
                outputs.advance()
                time.sleep(0 if staged else _IDLE_POLL_S)
                ready = supervisor.introduction
                staged = stager.stage_next(ready.method if ready else None)


def _check(settings: Settings) -> None:
    devices = [str(device) for device in settings.sidecar.devices or []]
    choose_runtime(settings, len(devices), devices)
    check_settings(settings)  # downloads here, where its progress shows


def _check_stop_rule(settings: Settings, run: RunFolder) -> None:
    if (rule := settings.early_stop.rule) in ("futility", "forecast") and not run.last_training():
        raise UsageError(
            f"early_stop.rule: {rule} needs the run's learning rates, which checkpoints do not "
            "give. Use plateau or target."
        )


def _first_model(
    folder: CheckpointFolder, run: RunFolder, conversions: Conversions, *, once: bool
) -> tuple[Path, list[Path]]:
    """The folder with the first readable checkpoint's config, and where its tokenizer may be."""
    told: set[str] = set()
    while True:
        failures = []
        for *_, saved in folder.changes():
            if isinstance(saved, str):
                continue
            if saved.format == "other" and (kept := _described_before(run, folder, saved)):
                folder.offer_again()
                return kept, [kept]
            if isinstance(ready := conversions.readable(saved), str):
                failures.append(ready)
                continue
            assert ready.config is not None
            folder.offer_again()
            return ready.config, [*ready.folders, *saved.folders]
        found = folder.problems()
        problems = [*failures, *(found or [])]
        if found == [] and not failures:
            problems = [
                f"{folder.path} holds no checkpoint folder that is whole and has a step in its "
                "name, such as checkpoint-500."
            ]
        if once:
            raise (EvaluationError if failures else UsageError)("\n".join(problems))
        for problem in (problem for problem in problems if problem not in told):
            logger.info(f"{problem} Waiting.")
        told.update(problems)
        time.sleep(_IDLE_POLL_S)


def _described_before(
    run: RunFolder, folder: CheckpointFolder, saved: SavedCheckpoint
) -> Path | None:
    """Spares a restarted job the conversion of a checkpoint that it has scored."""
    weights_id = folder.reader.weights_id(saved)
    scored = [e.attempt for e in run.evaluations() if e.method and e.weights_id == weights_id]
    described = map(run.model_folder, range(max(scored, default=0), 0, -1))
    return next((path for path in described if (path / "config.json").is_file()), None)


def _take_lock(run: RunFolder, queue: SnapshotQueue) -> None:
    if not queue.lock.acquire():
        raise UsageError(f"Another job is scoring {run.path}.")


@contextmanager
def _sidecar(
    run: RunFolder, settings: Settings, attempt: int, window: int, queue: SnapshotQueue
) -> Iterator[Supervisor]:
    devices = settings.sidecar.devices
    job = Job(
        run=run.path,
        attempt=attempt,
        settings=settings.model_dump(),
        window=window,
        devices=[str(device) for device in devices] if devices else None,
    )
    _take_lock(run, queue)
    with closing(Supervisor(job, settings, queue)) as supervisor:
        supervisor.wait_until_ready(settings.sidecar.timeout_s)
        yield supervisor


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

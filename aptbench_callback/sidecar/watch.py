"""The sidecar as a job of its own, over a run's spool or a folder of checkpoints."""

import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from aptbench_callback.backends.gpus import sidecar_devices
from aptbench_callback.backends.runtime import choose_runtime
from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.files import list_names, write_atomically
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.base.processes import in_background
from aptbench_callback.config.loading import Config, choose_context, load_settings
from aptbench_callback.config.settings import Settings, in_scopes
from aptbench_callback.evaluation.annotate import standing_stop
from aptbench_callback.sidecar.checkpoint_folder import CheckpointFolder, Conversions, Stager, Turn
from aptbench_callback.sidecar.queue import SnapshotQueue, Unscored
from aptbench_callback.sidecar.supervisor import Job, Supervisor
from aptbench_callback.stats.stopping import rule_of
from aptbench_callback.store.lineage import Attempt
from aptbench_callback.store.results import Evaluation, Method
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import snapshots
from aptbench_callback.suites.registry import check_settings
from aptbench_callback.trackers import mlflow
from aptbench_callback.trackers.base import TrackerContext
from aptbench_callback.trackers.registry import Trackers
from aptbench_callback.trackers.wandb import open_own_run
from aptbench_callback.weights.checkpoint_formats import matching
from aptbench_callback.weights.checkpoint_sources import open_location
from aptbench_callback.weights.checkpoint_steps import STATE
from aptbench_callback.weights.checkpoints import (
    CONFIG_FILES,
    CheckpointReader,
    SavedCheckpoint,
    children,
    has_step,
)
from aptbench_callback.weights.model_config import count_parameters, load_config, model_context
from aptbench_callback.weights.sizing import Sizing
from aptbench_callback.weights.tokenizer import TOKENIZER_FILES, save_tokenizer

Reading = Mapping[str, str | None]  # the options of a CheckpointReader
_WAIT_AT_END_S = 600  # no training waits for `watch`
_BUSY_POLL_S, _IDLE_POLL_S = 0.1, 2.0
# These belong to the training job's own machine and mode.
_NOT_INHERITED = {"mode": "async", "sidecar": {"devices": None, "share": None}}


class LogTo(NamedTuple):
    show: Callable[[RunFolder, Evaluation], None]
    wandb_project: str | None = None
    tensorboard: Path | None = None
    mlflow_experiment: str | None = None


class Outputs:
    def __init__(self, run: RunFolder, log_to: LogTo, settings: Settings) -> None:
        if log_to.tensorboard and not find_spec("tensorboard"):
            raise UsageError("--tensorboard needs TensorBoard: pip install tensorboard.")
        self._run, self._show, self._settings = run, log_to.show, settings
        self._stop_reason: str | None = None
        self._tracked: set[tuple[str, str]] = set()
        context = TrackerContext(run, settings, "", {"wandb"}, log_to.tensorboard, _WAIT_AT_END_S)
        with ExitStack() as stack:
            if log_to.wandb_project:
                stack.callback(open_own_run(run, log_to.wandb_project).finish)
            if log_to.mlflow_experiment:
                stack.enter_context(mlflow.open_own_run(run, log_to.mlflow_experiment))
            self._trackers = stack.enter_context(closing(Trackers(context)))
            self._open = stack.pop_all()

    def begin(self, settings: Settings) -> None:
        """Once this job holds the scoring lock. `settings` has the stop rule."""
        self._settings = settings
        for evaluation in self._run.evaluations():
            self._track(evaluation)
        self._update_stop_file()
        self.advance()

    def add(self, evaluation: Evaluation) -> None:
        self._track(evaluation)
        if evaluation.status != "skipped":  # which replaces nothing, and may come in thousands
            self._update_stop_file()
        self._show(self._run, evaluation)
        for remark in evaluation.remarks:
            warn_once(remark)
        self.advance()

    def advance(self) -> None:
        self._trackers.advance(sys.maxsize)  # nothing else logs to this run

    def close(self) -> None:
        self._open.close()

    def _track(self, evaluation: Evaluation) -> None:
        if (entry := (evaluation.name, evaluation.status)) not in self._tracked:
            self._tracked.add(entry)
            # The training log's tracker keeps quiet about earlier results.
            self._trackers.add(evaluation, evaluation.health, earlier=True)

    def _update_stop_file(self) -> None:
        """It goes again if the rule has changed, or its checkpoint has been written anew."""
        stop, path = standing_stop(self._settings, self._run), self._run.path / "STOP"
        reason, warn_only = stop.reason if stop else None, self._settings.early_stop.warn_only
        if reason is None or warn_only:
            path.unlink(missing_ok=True)
        elif reason != self._stop_reason:
            write_atomically(path, f"{reason}\n")
        if reason and not self._stop_reason:
            logger.warning(reason if warn_only else f"{reason} That is now in {path}.")
            self._trackers.alert(reason)
        self._stop_reason = reason


def watch_folder(
    folder: str,
    output_dir: Path | None,
    layers: Sequence[Config],
    reading: Reading,
    log_to: LogTo,
    *,
    once: bool,
    pattern: str | None = None,
) -> None:
    location = open_location(folder)
    if location.local and not location.local.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    run = RunFolder.find(location.local) if location.local else None
    if run and (training := run.last_training()):
        beside = location.name != "spool" and any(map(has_step, children(location)))
        if not (output_dir and beside):
            _refuse_checkpoint_flags(run, output_dir, reading)
            with closing(Outputs(run, log_to, load_settings(*layers))) as outputs:
                # A new launch may have other settings, or another tokenizer.
                while not _watch_launch(run, layers, outputs, once):
                    logger.info("Training was launched again, so the sidecar starts again.")
            if not beside:
                return
            if not (run.progress(training.number).ended and _asks_for_more(training, layers)):
                logger.info(f"To score the checkpoints in {folder} too, give an --output-dir.")
                return
            logger.info(f"Other items were asked for, so the checkpoints in {folder} are scored.")
            output_dir, layers, once = run.path, [training.settings, _NOT_INHERITED, *layers], True
    settings = load_settings(*layers)
    output = output_dir or settings.output_dir or (location.local and location.local / "aptbench")
    if not output:
        raise UsageError(f"The results of {location} need a local folder. Give an --output-dir.")
    run = RunFolder(Path(output).absolute())
    reader = CheckpointReader(run, _for_this_machine(settings), **reading)
    checkpoints = CheckpointFolder(location, reader, patient=not once, pattern=pattern)
    outputs = Outputs(run, log_to, settings)
    with closing(outputs), closing(CheckpointWatch(checkpoints, outputs)) as watch:
        watch.start(once=once)
        while (scored := watch.take_turns()) or not once:
            time.sleep(0 if scored else location.poll_s)


def _refuse_checkpoint_flags(run: RunFolder, output_dir: Path | None, reading: Reading) -> None:
    if output_dir and output_dir.absolute() != run.path:
        raise UsageError(f"--output-dir is for checkpoints. This spool's results go to {run.path}.")
    if reading["convert"] or reading["model_config"]:
        raise UsageError(
            f"{run.path} is a callback's run folder, whose snapshots need no --convert or "
            "--model-config. To score saved checkpoints, give an --output-dir of their own."
        )


def _watch_launch(run: RunFolder, layers: Sequence[Config], outputs: Outputs, once: bool) -> bool:
    """True once training has ended and all is scored. False if it was launched again."""
    if not (training := run.last_training()):
        return True
    settings = _for_this_machine(load_settings(training.settings, _NOT_INHERITED, *layers))
    if rule_of(settings) != rule_of(own := load_settings(training.settings)):
        logger.warning("Snapshots are judged by the training job's stop rule, and not by this one.")
    config = load_config(run.model_folder(training.number), settings.trust_remote_code)
    max_context = choose_context(settings, model_context(config), training.window)
    run.begin_attempt(settings, max_context, start_step=None)
    queue = SnapshotQueue(run, outputs.add, "all", settings.sidecar.timeout_s, training.number)
    job = Job(run.path, training.number, settings, max_context, settings.sidecar.device_names)
    with closing(queue), closing(_start_sidecar(job, queue)) as supervisor:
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


class CheckpointWatch:
    """Scores a folder's checkpoints, on a sidecar that has each one's own tokenizer and config."""

    def __init__(self, folder: CheckpointFolder, outputs: Outputs) -> None:
        run, settings = folder.reader.run, folder.reader.settings
        self._folder, self._run, self._settings, self._outputs = folder, run, settings, outputs
        self._queue = SnapshotQueue(run, self._report, "all", settings.sidecar.timeout_s)
        self._conversions = Conversions(folder.reader, run)
        self._stager = Stager(folder, run, self._queue, self._conversions, self._begin_attempt, 0)
        self._supervisor: Supervisor
        self._description: dict[str, bytes] | None = None  # of the sidecar that is running

    def start(self, *, once: bool) -> None:
        """Waits for a checkpoint that can be read, and starts the sidecar with its tokenizer."""
        if self._folder.reader.converter or self._run.attempts():
            _take_lock(self._run.path, self._queue)
            self._outputs.begin(self._settings)  # at once, so that a job script finds no stale STOP
            for snapshot in snapshots(self._run.spool):
                if snapshot.checkpoint().source or not self._run.last_training():
                    snapshot.remove()  # of a job that was killed, and perhaps for another tokenizer
        told: set[str] = set()
        while True:
            failures, problems = [], []
            for step, root, saved in self._folder.changes():
                if isinstance(saved, str):
                    continue
                _check_stop_rule(self._settings, self._run, saved)
                with TemporaryDirectory() as scratch:
                    try:
                        described = self._describe(saved, Path(scratch))
                        self._load(described)
                    except UsageError as error:
                        problems.append(f"{root}: {error}")
                        continue
                    except (EvaluationError, OSError) as error:
                        failures.append(str(error))
                        self._folder.retry(step)
                        continue
                    self._sidecar_for(described)
                self._folder.offer_again()
                self._outputs.begin(self._settings)
                return
            problems += [*failures, *self._folder.problems()]
            if once:
                raise (EvaluationError if failures else UsageError)("\n".join(problems))
            for problem in (problem for problem in problems if problem not in told):
                logger.info(f"{problem} Waiting.")
            told.update(problems)
            time.sleep(self._folder.location.poll_s)

    def take_turns(self) -> bool:
        """Fetches the next checkpoint while the last is scored. False if there was none."""
        if self._folder.reader.converter:  # which may need the sidecar's GPUs
            _score_what_is_whole(self._supervisor, self._queue)
        fetching = in_background(partial(self._stager.stage_next, self._method))
        while not wait([fetching], _BUSY_POLL_S).done:
            self._supervisor.tick()
        _score_what_is_whole(self._supervisor, self._queue)
        for turn in (turns := fetching.result()):
            self._submit(turn)
        self._supervisor.tick()
        self._outputs.advance()
        return bool(turns)

    def close(self) -> None:
        with closing(self._queue):
            if self._description:
                self._supervisor.close()
            if self._queue.scoring:
                self._conversions.close()

    def _submit(self, turn: Turn) -> None:
        if isinstance(turn.outcome, Path):
            try:
                self._sidecar_for(turn.outcome)
            except (UsageError, OSError) as error:  # its tokenizer or config is of no use
                turn = turn._replace(saved=None, outcome=Unscored("failed", str(error)))
        self._stager.submit(turn, self._method)

    def _describe(self, saved: SavedCheckpoint, scratch: Path) -> Path:
        """A folder with its config and tokenizer. What has been scored is not converted again."""
        if saved.format:
            saved.fetch_description(scratch)
            return scratch
        own = self._folder.reader.weights_id(saved)
        scored = [e.attempt for e in self._run.evaluations() if e.method and e.weights_id == own]
        earlier = map(self._run.model_folder, range(max(scored, default=0), 0, -1))
        kept = next((folder for folder in earlier if (folder / "config.json").is_file()), None)
        return kept or self._conversions.readable(saved)

    def _load(self, folder: Path) -> tuple[Any, Any]:
        config = load_config(folder, self._settings.trust_remote_code)
        return config, self._folder.reader.tokenizer(folder)

    def _sidecar_for(self, folder: Path) -> None:
        """Replaces the one that is running if that has another tokenizer or config."""
        names = matching(list_names(folder), [*CONFIG_FILES, *TOKENIZER_FILES])
        description = {name: (folder / name).read_bytes() for name in names}
        if description == self._description:
            return
        run, (config, tokenizer) = self._run, self._load(folder)
        kept = next((e.method.window for e in reversed(run.evaluations()) if e.method), None)
        max_context = choose_context(self._settings, model_context(config), kept)
        size = count_parameters(config, self._settings.trust_remote_code)
        settings = Sizing(size, 2 * size).fill_in(self._settings)
        self._new_attempt = partial(run.begin_attempt, settings, max_context, start_step=None)
        attempt = self._stager.begin_attempt()
        save_tokenizer(tokenizer, run.model_folder(attempt))
        for name in matching(names, CONFIG_FILES):
            shutil.copy(folder / name, run.model_folder(attempt))
        if self._description:
            logger.info("The tokenizer or the config has changed, so the sidecar starts again.")
            self._supervisor.close()  # its next tick revives it, should the new one refuse
        job = Job(run.path, attempt, settings, max_context, settings.sidecar.device_names)
        self._supervisor = _start_sidecar(job, self._queue)
        self._description = description
        while not self._supervisor.ready:  # it may have been restarted
            _score_what_is_whole(self._supervisor, self._queue)
            time.sleep(_BUSY_POLL_S)
        assert self._supervisor.ready.method is not None
        self._method: Method = self._supervisor.ready.method

    def _begin_attempt(self) -> int:
        return self._new_attempt().number

    def _report(self, result: Evaluation) -> None:
        self._stager.note(result)
        self._outputs.add(result)


def _for_this_machine(settings: Settings) -> Settings:
    """Checked, and with the GPUs to use: an idle one, or those that Slurm means."""
    settings = settings.with_devices(sidecar_devices(settings.sidecar))
    devices = settings.sidecar.device_names or []
    choose_runtime(settings, len(devices), devices)
    check_settings(settings)  # downloads here, where its progress shows
    return settings


def _check_stop_rule(settings: Settings, run: RunFolder, first: SavedCheckpoint) -> None:
    has_rates = run.last_training() or first.holds(STATE)
    if (rule := settings.early_stop.rule) in ("futility", "forecast") and not has_rates:
        raise UsageError(
            f"early_stop.rule: {rule} needs the run's learning rates, which only a checkpoint with "
            f"{STATE} gives. Use plateau or target."
        )


def _asks_for_more(training: Attempt, layers: Sequence[Config]) -> bool:
    chosen = attrgetter(*in_scopes("items"))
    own, asked = load_settings(training.settings), load_settings(training.settings, *layers)
    return chosen(own) != chosen(asked)


def _take_lock(run: Path, queue: SnapshotQueue) -> None:
    if not queue.lock.acquire():
        raise UsageError(f"Another job is scoring {run}.")


def _start_sidecar(job: Job, queue: SnapshotQueue) -> Supervisor:
    _take_lock(job.run, queue)
    supervisor = Supervisor(job, queue)
    supervisor.wait_until_ready(job.settings.sidecar.timeout_s)
    return supervisor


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

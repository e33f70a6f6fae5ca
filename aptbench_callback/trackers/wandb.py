"""Weights & Biases: each result goes to a run once, without disturbing the run's own rows.

W&B drops a row that is logged with an earlier `step=`, and a row of our own moves its counter, so
that a script that passes `step=` loses its next row. So results have their own axis, and each is
attached to the script's next row. One row takes one result: a second would overwrite it.
"""

import hashlib
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from threading import Lock
from typing import Any
from urllib.parse import quote

from pydantic import Field

from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.base.files import Stored
from aptbench_callback.base.log import warn_once
from aptbench_callback.base.processes import in_background
from aptbench_callback.items.tasks import ABILITIES
from aptbench_callback.store.questions import read_questions, shortened
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.base import BPB
from aptbench_callback.trackers.base import (
    AXIS,
    TOKENS,
    NewPoints,
    Tracker,
    TrackerContext,
    deserves_a_chart,
    own_run_id,
    own_run_name,
    to_row,
)
from aptbench_callback.trackers.samples import bits_per_byte, correct, sample

_TABLE = "aptbench_samples/answers"
_ROWS, _CELL_CHARACTERS = 34, 2000
_COLUMNS = ["step", "task", "row", "question", "gold", "output", "correct", "bits_per_byte"]
_ANSWER_WITHIN_S, _ANSWER_AT_END_WITHIN_S = 0.5, 10.0
# Asking for W&B's counter is a round trip to its service, so not every fast step does.
_ASK_EVERY_S = 2.0
# A job script hands these to the trainer and to `watch` alike.
_OF_THE_TRAINER = ("RUN_ID", "NAME", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "SERVICE")
_TRAINERS_AXES = {"step": "train/global_step", "tokens": "train/num_input_tokens_seen"}
_HEALTH = ("pause_s", "lag_steps", "time_share", "unreadable")
Result = tuple[Evaluation, dict[str, float]]  # with its health


class Ledger(Stored):
    entity: str | None
    project: str | None
    run_id: str
    published: list[str] = Field(default_factory=list)


def _read_ledgers(run: RunFolder) -> dict[str, Ledger]:
    """By the W&B run's id, from the oldest."""
    paths = sorted((run.path / "published").glob("*.json"), key=lambda p: p.stat().st_mtime_ns)
    return {ledger.run_id: ledger for ledger in map(Ledger.read_unless_damaged, paths) if ledger}


class _Chore:
    """Work on files, off the training thread. Of the work that waits, only the newest is done."""

    def __init__(self) -> None:
        self._running, self._queued = Lock(), False
        self._last: list[Future[None]] = []

    def submit(self, work: Callable[[], None]) -> None:
        self._work = work
        if not self._queued:
            self._queued = True
            self._last = [in_background(self._run)]

    def wait(self) -> None:
        for future in wait(self._last, _ANSWER_AT_END_WITHIN_S).done:
            future.result()

    def _run(self) -> None:
        with self._running:
            self._queued = False
            self._work()


class WandbTracker(Tracker):
    """Follows the W&B run that the script has open, which may start late or change."""

    name = "W&B"

    def __init__(self, context: TrackerContext) -> None:
        self._context, self._ledgers = context, _read_ledgers(context.run)
        # Trainer passes no `step=`, and callbacks beside it pass Trainer's step if any.
        self._has_free_rows = "wandb" in context.reports_to
        self._results: list[Result] = []
        self._given = 0  # of those, how many the writer has
        self._alert: str | None = None
        self._writer: RunWriter | None = None

    def add(self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool) -> None:
        self._results.append((evaluation, health))

    def alert(self, reason: str) -> None:
        self._alert = reason

    def advance(self, step: int) -> None:
        if writer := self._updated_writer():
            writer.advance(step if self._has_free_rows else 0)

    def close(self) -> None:
        if writer := self._updated_writer():
            writer.flush(math.inf if self._has_free_rows else 0)

    def _updated_writer(self) -> "RunWriter | None":
        wandb_run = getattr(sys.modules.get("wandb"), "run", None)  # never imported for the user
        if wandb_run is None or wandb_run.disabled:
            return None
        if self._writer is None or self._writer.wandb_run is not wandb_run:
            run, suffix = self._context.run, self._context.suffix
            self._writer, self._given = RunWriter(wandb_run, run, self._ledgers, suffix), 0
        self._writer.add(self._results[self._given :])
        self._given = len(self._results)
        if self._alert:
            wandb_run.alert(title="APTBench's stop rule has fired", text=self._alert, level="WARN")
            self._alert = None
        return self._writer


class RunWriter:
    def __init__(
        self, wandb_run: Any, run: RunFolder, ledgers: dict[str, Ledger], suffix: str = ""
    ) -> None:
        self.wandb_run, self._run, self._suffix = wandb_run, run, suffix
        entity, project = wandb_run.entity or None, wandb_run.project or None
        fresh = Ledger(entity=entity, project=project, run_id=wandb_run.id)
        self._ledger = ledgers.setdefault(wandb_run.id, fresh)
        self._saving, self._sampling = _Chore(), _Chore()
        self._queue: deque[Result] = deque()
        self._known = set(self._ledger.published)
        self._defined: set[str] = set()
        self._attached: tuple[Evaluation, int] | None = None  # with W&B's counter at the time
        self._asked: Future[int] | None = None
        self._asked_at = 0.0
        self._saving.submit(self._save)

    def add(self, results: Iterable[Result]) -> int:
        """Returns how many of them the W&B run lacks."""
        lacking = []
        for result in results:
            if (entry := _entry(result[0])) not in self._known:
                self._known.add(entry)
                lacking.append(result)
        self._queue += lacking
        if scored := [evaluation for evaluation, _ in lacking if evaluation.status == "ok"]:
            self._sampling.submit(partial(self._send_samples, scored[-1]))
        return len(lacking)

    def advance(self, free_below: float) -> None:
        """`free_below`: while W&B's counter is under this, the script logs no `step=` that low."""
        if self._queue or time.monotonic() - self._asked_at > _ASK_EVERY_S:
            self._drain(free_below, _ANSWER_WITHIN_S, at_end=False)

    def flush(self, free_below: float) -> None:
        """Sends all that is left. Unless rows are free, W&B's `finish` commits the last."""
        self._drain(free_below, _ANSWER_AT_END_WITHIN_S, at_end=True)
        self._settle()
        self._saving.wait()
        self._sampling.wait()

    def _drain(self, free_below: float, patience_s: float, *, at_end: bool) -> None:
        while self._queue or self._attached:
            counter = self._counter(patience_s)
            if self._attached and counter == self._attached[1]:
                if counter >= free_below and not (at_end and self._queue):
                    return
                self.wandb_run.log({}, commit=True)
                self._settle()
                continue
            self._settle()
            if self._queue:
                self._send(*self._queue[0])
                self._attached = self._queue.popleft()[0], counter

    def _settle(self) -> None:
        if self._attached:
            self._ledger.published.append(_entry(self._attached[0]))
            self._attached = None
            self._saving.submit(self._save)

    def _save(self) -> None:
        name = quote(self._ledger.run_id, safe="")
        self._ledger.write(self._run.path / "published" / f"{name}.json")

    def _counter(self, patience_s: float) -> int:
        if self.wandb_run.settings.mode == "shared":
            return -1  # it has no counter and takes no `step=`, so rows of our own do no harm
        if self._asked is None or self._asked.done():
            self._asked = in_background(lambda: self.wandb_run.step)  # which can block for 30 s
            self._asked_at = time.monotonic()
            if wait([self._asked], patience_s).done:
                return self._asked.result()
        raise TimeoutError("its service does not answer")

    def _send(self, evaluation: Evaluation, health: dict[str, float]) -> None:
        row, suffix = to_row(evaluation, health), self._suffix
        # Key by key: Trainer binds `*` to its own step, and only an exact name is sure to win.
        for key in row.keys() - self._defined:
            self.wandb_run.define_metric(
                key + suffix,
                step_metric=None if key == AXIS else AXIS + suffix,
                hidden=not deserves_a_chart(key),
            )
        self._defined |= row.keys()
        if evaluation.method:
            described = {f"aptbench{evaluation.series}{suffix}": evaluation.method.model_dump()}
            self.wandb_run.config.update(described, allow_val_change=True)
        self.wandb_run.log({key + suffix: value for key, value in row.items()}, commit=False)

    def _send_samples(self, evaluation: Evaluation) -> None:
        """To the summary, where the table takes no row of the history and replaces the last one."""
        import wandb

        try:
            questions, rows = read_questions(self._run, evaluation), []
            for record in sample(self._run.items(evaluation), _ROWS):
                asked = [evaluation.step, record.task, record.row, questions.of(record)]
                texts = [shortened(t or "", _CELL_CHARACTERS) for t in (record.gold, record.output)]
                rows.append([*asked, *texts, correct(record), bits_per_byte(record)])
            self.wandb_run.summary[_TABLE + self._suffix] = wandb.Table(_COLUMNS, rows)
        except Exception as error:
            message = f"W&B did not take the table of sample items: {describe(error)}"
            warn_once(message, cause=f"{self._run.path} samples")


def _entry(evaluation: Evaluation) -> str:
    return f"{evaluation.name}.{evaluation.status}"


def sync_run(
    run: RunFolder, *, run_id: str | None, project: str | None, entity: str | None
) -> tuple[str, int]:
    """Returns the W&B run's id, and the number of results that it lacked."""
    ledgers, given = _read_ledgers(run), (run_id, project, entity)
    if last := next(reversed(ledgers.values()), None):
        known = last.run_id, last.project, last.entity
        if all(asked in (None, own) for asked, own in zip(given, known, strict=True)):
            run_id, project, entity = known
    with _open(run, id=run_id, project=project, entity=entity) as wandb_run:
        writer = RunWriter(wandb_run, run, ledgers)
        evaluations = map(NewPoints().of, run.evaluations())
        lacking = writer.add((evaluation, evaluation.health) for evaluation in evaluations)
        writer.flush(free_below=math.inf)
    return wandb_run.id, lacking


def open_own_run(run: RunFolder, project: str) -> Any:
    """One W&B run for each run folder, never the trainer's: two writers would lose rows."""
    for name in _OF_THE_TRAINER:
        os.environ.pop(f"WANDB_{name}", None)
    entity, _, project = project.rpartition("/")
    digest = hashlib.sha256(f"{own_run_id(run)} {entity}/{project}".encode()).hexdigest()
    about = {"id": digest[:12], "name": own_run_name(run), "job_type": "eval"}
    return _open(run, project=project, entity=entity or None, **about)


def _open(run: RunFolder, **options: Any) -> Any:
    try:
        import wandb
    except ImportError as error:
        raise UsageError("This needs W&B: pip install 'aptbench-callback[wandb]'.") from error
    # The run's own page describes the training job, and not this machine.
    quiet = wandb.Settings(
        x_disable_meta=True, x_disable_stats=True, console="off", save_code=False
    )
    try:
        wandb_run = wandb.init(resume="allow", dir=run.path, settings=quiet, **options)
    except wandb.Error as error:
        raise UsageError(f"Cannot open the W&B run: {error}") from error
    if wandb_run.disabled:
        wandb_run.finish()
        raise UsageError("W&B is disabled here. Unset WANDB_MODE.")
    return wandb_run


def build_workspace(entity: str, project: str, *, by: str, loss: str, loss_axis: str | None) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise UsageError("workspace needs: pip install 'aptbench-callback[wandb]'.") from error
    axis = AXIS if by == "step" else TOKENS

    def plot(title: str, *keys: str, x: str = axis) -> Any:
        return panels.LinePlot(title=title, x=x, y=list(keys))

    def section(name: str, plots: list[Any], *, is_open: bool) -> Any:
        layout = workspaces.SectionLayoutSettings(columns=4, rows=(len(plots) + 3) // 4)
        return workspaces.Section(name=name, panels=plots, is_open=is_open, layout_settings=layout)

    def abilities(suffix: str) -> list[Any]:
        return [plot(key + suffix, f"aptbench/{key}{suffix}") for key in ABILITIES]

    def gap(key: str) -> Any:
        return plot(key, *(f"aptbench_baseline/{key}{end}" for end in ("", "_low", "_high")))

    curves = [plot("loss", loss, x=loss_axis or _TRAINERS_AXES[by]), *abilities(BPB)]
    curves += [plot("overall", "aptbench/overall"), *abilities("")]
    gaps = [gap(key + BPB) for key in ("overall", *ABILITIES)]
    health = [plot(name, f"aptbench_health/{name}") for name in _HEALTH]
    sections = [
        section("Loss and abilities", curves, is_open=True),
        section("This run minus its baseline", gaps, is_open=False),
        section("Cost and health", health, is_open=False),
    ]
    return workspaces.Workspace(entity=entity, project=project, name="APTBench", sections=sections)


def save_workspace(workspace: Any) -> str:
    """Returns its address. The project's other views stay as they are."""
    import wandb

    if (mode := wandb.setup().settings.mode) in ("offline", "dryrun", "disabled"):
        raise UsageError(f"W&B is {mode} here, and a workspace lives on its server. See --dry-run.")
    try:
        return workspace.save().url
    except Exception as error:  # its client raises many kinds
        raise UsageError(f"W&B did not save the workspace: {error}") from error

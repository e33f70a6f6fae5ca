"""What rank 0 checks and works out about early stopping, before the first step."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.base.log import logger
from aptbench_callback.config.loading import load_settings
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.tasks import Task
from aptbench_callback.stats.baseline import require_same_plan
from aptbench_callback.stats.curves import Curve
from aptbench_callback.stats.stopping import baseline_for, decide, rule_of
from aptbench_callback.store.results import Attempt, Schedule, StopDecision
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.aggregates import possible_keys
from aptbench_callback.suites.keys import BPB
from aptbench_callback.suites.ladder.scores import ladder_keys


def check_key(settings: Settings, tasks: Sequence[Task]) -> None:
    key, known = settings.early_stop.key, possible_keys(tasks)
    known += ["control" + BPB] if settings.control else []
    known += ladder_keys() if settings.ladder else []
    if settings.likelihood_only:
        known = [name for name in known if name.endswith((BPB, ":gold_prob", ":rank"))]
    if settings.early_stop.rule and key not in known:
        near = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise UsageError(f"early_stop.key: this run will have no {key!r} to stop on.{hint}")


def check_baseline(
    settings: Settings, run: RunFolder, schedule: Schedule | None, *, resuming: bool
) -> None:
    if settings.baseline is None:
        return
    try:
        baseline = RunFolder.open(Path(settings.baseline))
        if baseline.path.resolve() == run.path.resolve():
            raise UsageError(f"{baseline.path} is this run's own folder.")
        if settings.early_stop.rule == "futility":
            require_same_plan(schedule, baseline)
    except UsageError as error:
        if not resuming:  # a requeued job has nobody watching, and must not die of another run
            raise UsageError(f"baseline: {error}") from error
        logger.warning(f"baseline: {error} Training goes on.")


def warn_of_new_cadence(settings: Settings, previous: Attempt | None) -> None:
    if previous and settings.early_stop.rule == "plateau":
        before = load_settings(previous.settings)
        cadences = {(one.every_steps, one.every_tokens) for one in (before, settings)}
        if len(cadences) > 1 and before.early_stop == settings.early_stop:
            logger.warning(
                "The interval between evaluations has changed, and so has the plateau rule's "
                "window. Scale early_stop.min_delta or patience with it."
            )


def standing_stop(settings: Settings, run: RunFolder) -> StopDecision | None:
    """What this very rule has decided already, or else what it makes of the newest result."""
    if not settings.early_stop.rule:
        return None
    try:
        curve = Curve.of(run)
        for evaluation in curve.evaluations:
            if evaluation.stop and evaluation.stop.settings == rule_of(settings):
                return evaluation.stop
        return decide(curve, settings, baseline_for(curve, settings)) if curve.evaluations else None
    except Exception as error:
        logger.warning(f"Early stopping is on hold. {describe(error)}")
        return None

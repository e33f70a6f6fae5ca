"""What rank 0 checks and works out about early stopping, before the first step."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.base.log import logger
from aptbench_callback.decisions.baseline import require_same_plan
from aptbench_callback.decisions.curves import Curve
from aptbench_callback.decisions.stopping import baseline_for, stop_reason
from aptbench_callback.records.results import Schedule
from aptbench_callback.records.run_folder import RunFolder
from aptbench_callback.records.settings import Settings
from aptbench_callback.records.tasks import Task
from aptbench_callback.scoring.aggregates import possible_keys
from aptbench_callback.scoring.keys import BPB, is_ladder


def check_key(settings: Settings, tasks: Sequence[Task]) -> None:
    key, known = settings.early_stop.key, possible_keys(tasks)
    known += ["control" + BPB] if settings.control else []
    if settings.early_stop.rule and key not in known and not (settings.ladder and is_ladder(key)):
        near = difflib.get_close_matches(key.lower(), known, n=1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise UsageError(f"early_stop.key: this run will have no {key!r}.{hint}")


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


def standing_stop(settings: Settings, run: RunFolder) -> str | None:
    """Worked out anew, and not read from old results, since the rule may have been changed."""
    if not settings.early_stop.rule:
        return None
    try:
        curve = Curve.of(run)
        if not curve.evaluations:
            return None
        return stop_reason(curve, settings, baseline_for(curve, settings))
    except Exception as error:
        logger.warning(f"Early stopping is on hold. {describe(error)}")
        return None

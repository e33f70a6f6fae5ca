"""A run beside its baseline."""

import math

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.stats.curves import Curve, Mix, line_up
from aptbench_callback.stats.estimates import ERROR_RATE, NOISE_SPAN
from aptbench_callback.stats.paired import KeyPanel, read_panels
from aptbench_callback.store.lineage import Schedule
from aptbench_callback.store.results import Difference, Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.training_log import read_log
from aptbench_callback.suites.registry import key_info

_SAME_RATE_WITHIN = 1e-3
_SAME_BATCH_WITHIN = 0.1  # mixes differ in their padding


def shared_points(curve: Curve, baseline: Curve, settings: Settings) -> list[list[Evaluation]]:
    curve, baseline = curve.with_items(), baseline.with_items()
    counted = all(c.evaluations and c.evaluations[-1].tokens is not None for c in (curve, baseline))
    if counted and settings.every_tokens:
        return line_up([curve, baseline], "tokens")
    lined = line_up([curve, baseline], "step")
    ours, theirs = (e.tokens for e in lined[-1]) if lined else (None, None)
    if ours and theirs and not math.isclose(ours, theirs, rel_tol=_SAME_BATCH_WITHIN):
        raise UsageError(
            f"By step {lined[-1][0].step:,}, {baseline.run.path} had seen {theirs:,} tokens, and "
            f"this run {ours:,}. Set every_tokens to line them up by tokens."
        )
    return lined


def beside(
    curve: Curve, baseline: Curve, lined: list[list[Evaluation]], key: str
) -> KeyPanel | None:
    """The run is mix 0, and the baseline mix 1."""
    return read_panels([Mix("run", [curve]), Mix("baseline", [baseline])], lined, [key]).get(key)


def latest_differences(curve: Curve, baseline: Curve, settings: Settings) -> dict[str, Difference]:
    """The run minus the baseline at the run's last evaluation, if the baseline has that point."""
    lined, latest = shared_points(curve, baseline, settings)[-NOISE_SPAN:], curve.evaluations[-1]
    if not lined or lined[-1][0] is not latest:
        return {}
    differences = {}
    for key in latest.scores:
        wanted = key_info(key, latest.method).headline or key == settings.early_stop.key
        if wanted and (panel := beside(curve, baseline, lined, key)):
            estimate = panel.difference(1, 0, [len(lined) - 1]).as_far_as_known()
            value, margin = estimate.value, estimate.margin(ERROR_RATE / 2)
            differences[key] = Difference(
                value=value, low=value - margin, high=value + margin, rows=panel.items.rows
            )
    if not differences:
        raise UsageError(f"{baseline.run.path} scored no item under the same prompt as this run.")
    return differences


def require_same_plan(schedule: Schedule | None, baseline: RunFolder) -> None:
    """What can be known before the first step."""
    theirs = _planned(baseline)
    if schedule and theirs and schedule != theirs:
        name = next(name for name in schedule | theirs if schedule.get(name) != theirs.get(name))
        raise _refusal(baseline, f"its {name} is {theirs.get(name)}, not {schedule.get(name)}")
    if not theirs and not _rates(baseline):
        raise _refusal(baseline, "it recorded none")


def require_same_schedule(run: RunFolder, baseline: RunFolder) -> None:
    """The logged rates count too: a scheduler that the user built is in no setting."""
    require_same_plan(_planned(run), baseline)
    ours, theirs = _rates(run), _rates(baseline)
    shared = sorted(ours.keys() & theirs.keys())
    for step in shared:
        if not math.isclose(ours[step], theirs[step], rel_tol=_SAME_RATE_WITHIN):
            found = f"its rate at step {step:,} was {theirs[step]:.4g}, not {ours[step]:.4g}"
            raise _refusal(baseline, found)
    if not shared and not (_planned(run) and _planned(baseline)):
        raise _refusal(baseline, "the two have logged no learning_rate at the same step")


def _planned(run: RunFolder) -> Schedule | None:
    training = run.last_training()
    return training.schedule if training else None


def _rates(run: RunFolder) -> dict[int, float]:
    return {row.step: row.learning_rate for row in read_log(run) if row.learning_rate is not None}


def _refusal(baseline: RunFolder, found: str) -> UsageError:
    return UsageError(
        f"The futility rule needs a baseline with this run's learning-rate schedule, since scores "
        f"often jump when the rate decays. That is not so of {baseline.path}: {found}."
    )

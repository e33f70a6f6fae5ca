"""An evaluation as named numbers, in the sections that dashboards show."""

from aptbench_callback.store.results import Evaluation, Score
from aptbench_callback.suites.registry import key_info

AXIS, TOKENS = "aptbench/step", "aptbench/tokens"


class NewPoints:
    """Where a task was added later, a step has two results. No curve may get its point twice."""

    def __init__(self) -> None:
        self._by_step: dict[int, list[Evaluation]] = {}

    def of(self, evaluation: Evaluation) -> Evaluation:
        earlier = self._by_step.setdefault(evaluation.step, [])
        given = {e.curve_name(key): score for e in earlier for key, score in e.scores.items()}
        earlier.append(evaluation)
        new = {k for k, s in evaluation.scores.items() if given.get(evaluation.curve_name(k)) != s}
        return evaluation.with_keys(new) if given else evaluation


def deserves_a_chart(name: str) -> bool:
    """Not an axis, nor the bounds and coverage of each single task."""
    is_detail = name.count("/") > 1 and name.startswith(
        ("aptbench_coverage/", "aptbench_intervals/")
    )
    return not is_detail and name not in (AXIS, TOKENS)


def to_row(evaluation: Evaluation, health: dict[str, float]) -> dict[str, float]:
    row: dict[str, float] = {AXIS: evaluation.step}
    if evaluation.tokens is not None:
        row[TOKENS] = evaluation.tokens
    for key, score in evaluation.scores.items():
        name, info = evaluation.curve_name(key), key_info(key, evaluation.method)
        section = "" if info.headline else "_tasks"
        if info.diagnostic and "/" not in key:  # of the whole evaluation
            section = "_health"
        row[f"aptbench{section}/{name}"] = score.value
        row |= {} if info.diagnostic else _interval_and_coverage(name, score)
    for section, found in (("baseline", evaluation.baseline), ("forecast", evaluation.forecast)):
        for key, estimate in found.items():
            name = f"aptbench_{section}/{evaluation.curve_name(key)}"
            values = {"": estimate.value, "_low": estimate.low, "_high": estimate.high}
            row |= {name + end: value for end, value in values.items() if value is not None}
    health = health | {status: evaluation.status == status for status in ("failed", "skipped")}
    return row | {f"aptbench_health/{name}": float(value) for name, value in health.items()}


def _interval_and_coverage(name: str, score: Score) -> dict[str, float]:
    scored, possible = score.task_counts
    values = {
        f"aptbench_coverage/{name}_rows": score.row_share,
        f"aptbench_coverage/{name}_tasks": scored / possible if score.parts else None,
        f"aptbench_intervals/{name}_low": score.low,
        f"aptbench_intervals/{name}_high": score.high,
        f"aptbench_intervals/{name}_chance": score.chance,
        f"aptbench_intervals/{name}_above_chance": score.above_chance,
    }
    return {key: float(value) for key, value in values.items() if value is not None}

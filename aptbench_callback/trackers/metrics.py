"""An evaluation as named numbers, in the sections that dashboards show."""

from aptbench_callback.store.results import Evaluation, Score
from aptbench_callback.suites.keys import FAILURE_PREFIX, UNREADABLE, is_headline

AXIS, TOKENS = "aptbench/step", "aptbench/tokens"


def deserves_a_chart(name: str) -> bool:
    """Not an axis, nor the bounds and coverage of each single task."""
    is_detail = name.count("/") > 1 and not name.startswith(
        ("aptbench_tasks/", "aptbench_baseline/")
    )
    return not is_detail and name not in (AXIS, TOKENS)


def to_row(evaluation: Evaluation, health: dict[str, float]) -> dict[str, float]:
    row: dict[str, float] = {AXIS: evaluation.step}
    if evaluation.tokens is not None:
        row[TOKENS] = evaluation.tokens
    for key, score in evaluation.scores.items():
        name = key + evaluation.series
        if key.endswith(UNREADABLE):
            row[f"aptbench_{'health' if key == UNREADABLE else 'tasks'}/{name}"] = score.value
        else:
            row[f"aptbench{'' if is_headline(key) else '_tasks'}/{name}"] = score.value
            row |= {} if key.startswith(FAILURE_PREFIX) else _beside(name, score)
    for key, difference in evaluation.baseline.items():
        name = f"aptbench_baseline/{key}{evaluation.series}"
        row |= {
            name: difference.value,
            f"{name}_low": difference.low,
            f"{name}_high": difference.high,
        }
    health = health | {status: evaluation.status == status for status in ("failed", "skipped")}
    return row | {f"aptbench_health/{name}": float(value) for name, value in health.items()}


def _beside(name: str, score: Score) -> dict[str, float]:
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

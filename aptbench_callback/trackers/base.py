"""What a tracker is."""

import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from aptbench_callback.base.files import write_atomically
from aptbench_callback.base.log import warn_once
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import Evaluation, Score
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.registry import key_info

AXIS, TOKENS = "aptbench/step", "aptbench/tokens"


@dataclass(frozen=True)
class TrackerContext:
    run: RunFolder
    settings: Settings | None = None  # for extensions
    suffix: str = ""  # keeps the curves of a second callback in one process apart
    reports_to: Collection[str] = ()  # the trackers that Trainer itself logs to
    tensorboard: Path | None = None
    wait_at_end_s: float | None = None  # in place of what training can spare


class Tracker:
    """It is made before training. After that, the training thread calls it, so it must not wait."""

    name: str

    def add(self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool) -> None:
        """`earlier` results are those of the launches that this one resumes."""

    def alert(self, reason: str) -> None:
        """A stop rule has fired."""

    def advance(self, step: int) -> None:
        """Called after each step. If it raises, it is called again a minute later."""

    def close(self) -> None:
        """Sends what is left, for a limited time."""


def own_run_id(run: RunFolder) -> str:
    """What lets a restarted `watch` find the tracker's run that it began."""
    kept = run.path / "published" / "watch-id"
    if kept.is_file() and not re.fullmatch(rb"[0-9a-f]{12}", kept.read_bytes()):
        warn_once(f"{kept} is damaged, so the curves go to a new run of the tracker.")
        kept.unlink()  # or all folders with an empty one would share a run
    if not kept.is_file():
        write_atomically(kept, uuid.uuid4().hex[:12])
    return kept.read_text()


def own_run_name(run: RunFolder) -> str:
    return f"{run.path.parent.name if run.path.name == 'aptbench' else run.path.name}-aptbench"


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
    is_detail = name.startswith(("aptbench_coverage/", "aptbench_intervals/"))
    return not (is_detail and name.count("/") > 1) and name not in (AXIS, TOKENS)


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
    if merged := evaluation.merged:
        health = health | {"merged_weights": len(merged.steps), "merged_gaps": merged.has_gaps}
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

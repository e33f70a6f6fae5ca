"""Results in words, for the training log and the command line."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.store.results import LEAKED, Evaluation, Merged, Score
from aptbench_callback.suites.base import BPB, UNREADABLE
from aptbench_callback.suites.registry import featured_keys, key_detail, key_info, main_key
from aptbench_callback.trackers.base import Tracker, TrackerContext

_PARTICULARS = re.compile(r"\S*[\d/]\S*")  # steps, ranks and paths vary within one cause


class ConsoleTracker(Tracker):
    """Each cause of a failure is one warning, however often it recurs."""

    name = "the log"

    def __init__(self, context: TrackerContext) -> None:
        self._run = context.run

    def add(self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool) -> None:
        if earlier:
            return
        line = log_line(evaluation, health)
        if evaluation.status == "ok" or not self._warn_once(line, evaluation.reason or ""):
            logger.info(line)
        for remark in evaluation.remarks:
            self._warn_once(remark, remark)

    def _warn_once(self, message: str, cause: str) -> bool:
        cause = f"{self._run.path} {_PARTICULARS.sub('', cause)}"
        return warn_once(f"{message} Training goes on.", cause)


class Table(NamedTuple):
    """Plain text, for the terminal and for a page alike."""

    headings: list[str]
    rows: list[list[str]]


def number(key: str, value: float) -> str:
    return key_info(key).format(value)


def span(key: str, low: float | None, high: float | None) -> str:
    """An interval, which may be open on one side."""
    if low is None:
        return "" if high is None else f"at most {number(key, high)}"
    if high is None:
        return f"at least {number(key, low)}"
    return f"{number(key, low)} to {number(key, high)}"


def coverage(score: Score) -> str:
    scored, possible = score.task_counts
    remarks = [f"{scored}/{possible} tasks"] if score.missing or score.without else []
    if score.without:
        remarks[0] += f" and {len(score.without)} with no bpb"
    remarks.append(f"{score.scored:,}/{score.total:,} rows")
    if score.row_share < score.scored / score.total - 0.05:  # its tasks weigh the same
        remarks.append(f"{score.row_share:.0%} of the average task")
    return ", ".join(remarks)


def score_details(key: str, score: Score) -> list[str]:
    """The interval, the chance level and the coverage."""
    chance = ""
    if score.chance is not None:
        chance = number(key, score.chance) + ("" if score.above_chance else " (no better)")
    return [span(key, score.low, score.high), chance, coverage(score)]


def log_line(evaluation: Evaluation, health: dict[str, float]) -> str:
    """One line for a failure, and a few aligned ones for scores."""
    if evaluation.method is None:
        return f"step {evaluation.step}: {evaluation.status}. {evaluation.reason}"
    title = f"Scores at step {evaluation.step:,}"
    if evaluation.series:
        title += f", in the series {evaluation.series}"
        title += " where a key has changed" if evaluation.suffixes else ""
    if evaluation.method.items != "official":
        title += " (not APTBench scores)"
    lines = [*_score_lines(evaluation), *_remarks(evaluation)]
    if {"pause_s", "lag_steps", "time_share"} <= health.keys():
        late = f", {health['lag_steps']:.0f} steps ago" if health["lag_steps"] else ""
        lines.append(
            f"Training paused {health['pause_s']:.2f} s for this{late}. "
            f"The callback has used {health['time_share']:.1%} of the run's time."
        )
    return "\n  ".join([f"{title}:", *lines])


def _score_lines(evaluation: Evaluation) -> Iterator[str]:
    """A row for each ability, with its accuracy and its bits per byte side by side."""
    scores, rows, seen = evaluation.scores, dict[str, list[str]](), set()
    for key in featured_keys(scores):
        score, name = scores[key], key.removesuffix(BPB)
        if (parts := tuple(score.parts) or (key,)) in seen:
            continue
        seen.add(parts)
        done, possible = score.task_counts
        counts = [f"{score.scored:,} items"] + [f"{done} of {possible} tasks"] * (done < possible)
        row = rows.setdefault(name, [name, "", "", ", ".join(counts), key_detail(key, scores)])
        if key.endswith(BPB) and row[1] and score.scored != scores[name].scored:
            row[3] += f" (bits: {score.scored:,})"
        unit = "%" if key_info(key).unit == "%" else ""
        guess = " (no better than chance)" if score.above_chance is False else ""
        row[2 if key.endswith(BPB) else 1] = f"{number(key, score.value)}{unit}{guess}"
    table = [["", "score", "bits per byte", "on", ""], *rows.values()]
    widths = [max(map(len, column)) * any(column[1:]) for column in zip(*table, strict=True)]
    for row in table:
        cells = [cell.ljust(width) for cell, width in zip(row[:4], widths, strict=False) if width]
        yield "  ".join(cells).rstrip()
    yield from (f"{row[0]}: {row[4]}" for row in table if row[4])


def merged_line(merged: Merged) -> str:
    steps = f"{len(merged.steps)} sets of weights, from step {merged.steps[0]:,}"
    line = "Nothing is merged yet."
    if merged.steps[1:]:
        line = f"The merged scores are of the mean of {steps}."
    line += f" The window is short of {merged.size}." * merged.is_short
    return line + " It has gaps." * merged.has_gaps


def _remarks(evaluation: Evaluation) -> Iterator[str]:
    if (unreadable := evaluation.scores.get(UNREADABLE)) and unreadable.value:
        yield f"{unreadable.value:.0f}% of the answers were not in the format asked for."
    if evaluation.merged:
        yield merged_line(evaluation.merged)
    if (leaked := evaluation.scores.get(LEAKED)) and leaked.value:
        yield f"{leaked.value:.3g}% of the items have leaked into the training data."
    if key := main_key(evaluation.baseline):
        gap = evaluation.baseline[key]
        value, interval = key_info(key).format(gap.value, sign="+"), span(key, gap.low, gap.high)
        yield f"{key} minus the baseline's: {value} ({interval})."
    if key := main_key(evaluation.forecast):
        end = evaluation.forecast[key]
        value, interval = number(key, end.value), span(key, end.low, end.high)
        decay = ", and the decay may add to the gain" * (None in (end.low, end.high))
        yield f"Forecast of {key} at step {end.step:,}: {value} ({interval}){decay}."

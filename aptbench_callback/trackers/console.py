"""Results in words, for the training log and the command line."""

from aptbench_callback.items.tasks import ABILITIES
from aptbench_callback.store.results import Evaluation, Score
from aptbench_callback.suites.keys import BPB, LADDER, RELIABLE_TIER, TIER_PREFIX, UNREADABLE


def number(key: str, value: float) -> str:
    if key == RELIABLE_TIER:
        return f"{value:g}"
    return f"{value:.3f}" if key.endswith(BPB) else f"{value:.1f}"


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
    interval = chance = ""
    if score.low is not None and score.high is not None:
        interval = f"{number(key, score.low)} to {number(key, score.high)}"
    if score.chance is not None:
        chance = number(key, score.chance) + ("" if score.above_chance else " (no better)")
    return [interval, chance, coverage(score)]


def log_line(evaluation: Evaluation, health: dict[str, float]) -> str:
    if evaluation.method is None:
        return f"step {evaluation.step}: {evaluation.status}. {evaluation.reason}"
    entries = []
    for key in (*ABILITIES, *(ability + BPB for ability in ABILITIES), "control" + BPB):
        if score := evaluation.scores.get(key):
            remarks = coverage(score) + (
                ", no better than chance" if score.above_chance is False else ""
            )
            entries.append(f"{key}{evaluation.series} {number(key, score.value)} ({remarks})")
    if (unreadable := evaluation.scores.get(UNREADABLE)) and unreadable.value:
        entries.append(f"{unreadable.value:.0f}% of outputs unreadable")
    entries += _ladder_entries(evaluation)
    for key in ("overall" + BPB, "overall"):
        if gap := evaluation.baseline.get(key):
            bounds = f"{number(key, gap.low)} to {number(key, gap.high)}"
            entries.append(f"{key} minus the baseline's {number(key, gap.value)} ({bounds})")
    if {"pause_s", "lag_steps", "time_share"} <= health.keys():
        entries.append(
            f"pause {health['pause_s']:.2f} s, lag {health['lag_steps']:.0f} steps, "
            f"{health['time_share']:.1%} of wall time"
        )
    label = " [not APTBench scores]" if evaluation.method.items != "official" else ""
    return f"step {evaluation.step}{label}: {'; '.join(entries)}"


def _ladder_entries(evaluation: Evaluation) -> list[str]:
    scores, entries = evaluation.scores, []
    for key in (LADDER, RELIABLE_TIER, LADDER + BPB):
        if score := scores.get(key):
            remarks = [coverage(score)] if score.missing else []
            if key == LADDER:
                tiers = (
                    f"{part.removeprefix(TIER_PREFIX)}: {scores[part].value:.0f}"
                    for part in score.parts
                )
                remarks.append(f"tier {', '.join(tiers)}")
            remark = f" ({', '.join(remarks)})" if remarks else ""
            entries.append(f"{key}{evaluation.series} {number(key, score.value)}{remark}")
    return entries

"""Results in words, for the training log and the command line."""

from aptbench_callback.records.results import Evaluation, Score
from aptbench_callback.records.tasks import ABILITIES
from aptbench_callback.scoring.keys import BPB


def number(key: str, value: float) -> str:
    return f"{value:.3f}" if key.endswith(BPB) else f"{value:.1f}"


def coverage(score: Score) -> str:
    rows = f"{score.scored:,}/{score.total:,} rows"
    if not score.missing:
        return rows
    have = {key.partition(":")[0] for key in score.parts}
    lack = {key.partition(":")[0] for key in score.missing}
    return f"{len(have)}/{len(have | lack)} tasks, {rows}"


def log_line(evaluation: Evaluation, health: dict[str, float]) -> str:
    if evaluation.method is None:
        return f"step {evaluation.step}: {evaluation.status}. {evaluation.reason}"
    entries = []
    for key in (*ABILITIES, *(ability + BPB for ability in ABILITIES), "control" + BPB):
        if score := evaluation.scores.get(key):
            remarks = coverage(score) + (", at chance" if score.at_chance else "")
            entries.append(f"{key}{evaluation.series} {number(key, score.value)} ({remarks})")
    if {"pause_s", "lag_steps", "time_share"} <= health.keys():
        entries.append(
            f"pause {health['pause_s']:.2f} s, lag {health['lag_steps']:.0f} steps, "
            f"{health['time_share']:.1%} of wall time"
        )
    label = " [not APTBench scores]" if evaluation.method.items != "official" else ""
    return f"step {evaluation.step}{label}: {'; '.join(entries)}"

"""From item records to the keys that users read."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from aptbench_callback.items.tasks import ABILITIES, Task
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.intervals import Sample, interval, mean
from aptbench_callback.suites.keys import BPB, UNREADABLE

# What follows a task's name in a key, and the item metric that the key averages.
_METRICS = {
    "": "correct",
    BPB: "gold_bits",
    ":rouge1": "rouge1",
    ":gold_prob": "gold_prob",
    ":rank": "rank_correct",
    ":unreadable": "unreadable",
}
_HAVE_A_CHANCE_LEVEL = ("correct", "gold_prob", "rank_correct")


def definitions(tasks: Sequence[Task]) -> dict[str, list[str]]:
    """Each aggregate key, and the task keys that it is the plain mean of."""
    groups = {ability: [t for t in tasks if t.ability == ability] for ability in ABILITIES}
    domains = dict.fromkeys(task.domain for task in tasks)
    for domain in domains:
        groups[domain] = [task for task in tasks if task.domain == domain]
        if any(task.long for task in groups[domain]):
            groups[f"{domain}_short"] = [task for task in groups[domain] if not task.long]
    groups["overall"] = list(tasks)
    defined = {}
    for name, members in groups.items():
        defined[name] = [task.name for task in members]
        if name.removesuffix("_short") in domains:  # the paper's averages count ROUGE too
            defined[name] += [f"{task.name}:rouge1" for task in members if task.answer == "phrase"]
        defined[name + BPB] = [task.name + BPB for task in members]
    defined[UNREADABLE] = [f"{task.name}:unreadable" for task in tasks]
    return defined


def possible_keys(tasks: Sequence[Task]) -> list[str]:
    aggregates = [key for key, parts in definitions(tasks).items() if parts]
    return aggregates + [task.name + suffix for task in tasks for suffix in _METRICS]


def score_tasks(records: Sequence[ItemRecord], totals: Mapping[str, int]) -> dict[str, Score]:
    return {key: _score([rows], totals) for key, rows in by_key(records).items()}


def score_aggregates(
    records: Sequence[ItemRecord], totals: Mapping[str, int], tasks: Sequence[Task]
) -> dict[str, Score]:
    found = by_key(records)
    undefined = {task.name + BPB for task in tasks if not task.has_bpb}
    scores = {}
    for name, keys in definitions(tasks).items():
        if parts := [key for key in keys if key in found]:
            scores[name] = score = _score([found[key] for key in parts], totals)
            score.parts, score.without = parts, [key for key in keys if key in undefined]
            score.missing = [key for key in keys if key not in found and key not in undefined]
    return scores


_Rows = tuple[str, list[ItemRecord]]  # a metric, and the rows of one task that have it


def by_key(records: Sequence[ItemRecord]) -> dict[str, _Rows]:
    found = defaultdict(list)
    for record in records:
        for suffix, metric in _METRICS.items():
            if metric in record.metrics:
                found[record.task + suffix, metric].append(record)
    return {key: (metric, rows) for (key, metric), rows in found.items()}


def row_size(record: ItemRecord, metric: str) -> float:
    """What a row adds to the denominator of its task's score."""
    return record.metrics["gold_bytes"] if metric == "gold_bits" else 1


def scale_of(metric: str) -> int:
    return 1 if metric == "gold_bits" else 100


def _score(parts: Sequence[_Rows], totals: Mapping[str, int]) -> Score:
    samples = [
        Sample(
            amounts=[row.metrics[metric] for row in rows],
            sizes=[row_size(row, metric) for row in rows],
            clusters=[row.cluster for row in rows],
        )
        for metric, rows in parts
    ]
    metric = parts[0][0]
    scale, ceiling = scale_of(metric), math.inf if metric == "gold_bits" else 1
    # A probability varies far less between rows than a right or wrong answer does.
    bounds = interval(samples, proportion=metric not in ("gold_bits", "gold_prob"))
    # A guess gets no command or phrase right.
    chances = [
        fmean(row.metrics.get("chance", 0) for row in rows) if name in _HAVE_A_CHANCE_LEVEL else 0
        for name, rows in parts
    ]
    scored = {rows[0].task: len(rows) for _, rows in parts}
    return Score(
        value=scale * mean(samples),
        low=scale * bounds[0] if bounds else None,
        high=scale * min(bounds[1], ceiling) if bounds else None,
        scored=sum(scored.values()),
        total=sum(totals[task] for task in scored),
        row_share=fmean(len(rows) / totals[rows[0].task] for _, rows in parts),
        chance=scale * fmean(chances) if any(chances) else None,
    )

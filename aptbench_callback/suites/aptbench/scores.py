"""APTBench's keys: several for each task, and plain means over abilities and domains."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from aptbench_callback.items.tasks import ABILITIES, Task
from aptbench_callback.store.results import LEAKED, ItemRecord, Score
from aptbench_callback.suites.base import BPB, UNREADABLE
from aptbench_callback.suites.scoring import Key, score_keys, score_means

# What follows a task's name in a key, and the item metric that the key averages.
_METRICS = {
    "": "correct",
    BPB: "gold_bits",
    ":rouge1": "rouge1",
    ":gold_prob": "gold_prob",
    ":rank": "rank_correct",
    ":unreadable": UNREADABLE,
}
_SUBJECTS = {
    "swe": "software",
    "dr": "research",
    "tool": "tool use",
    "action": "actions",
    "atomic": "single skills",
}


@cache
def describe_key(name: str) -> Key:
    """A task's name holds a slash, and an aggregate's does not."""
    suffix = max((end for end in _METRICS if name.endswith(end)), key=len)
    stem = name.removesuffix(suffix)
    task = stem if "/" in name else ""
    if name == LEAKED:
        return Key.accuracy(name, lower_is_better=True, diagnostic=True, stoppable=False)
    if UNREADABLE in (name, _METRICS[suffix]):
        return Key.accuracy(name, task, UNREADABLE, lower_is_better=True, diagnostic=True)
    shown: dict[str, Any] = {
        "headline": not task,
        "featured": stem in (*ABILITIES, "overall", "tool", "math"),
    }
    subject = _SUBJECTS.get(stem, stem)
    if suffix in ("", BPB):
        shown["meaning"] = f"{'predicting' if suffix else 'giving'} the right answers"
        shown["meaning"] += f" on {subject}" * (stem != "overall")
    if suffix == BPB:
        return Key.bits_per_byte(name, task, "gold_bits", "gold_bytes", **shown)
    # A probability varies far less between rows than a right or wrong answer does.
    return Key.accuracy(name, task, _METRICS[suffix], binary=suffix != ":gold_prob", **shown)


def definitions(tasks: Sequence[Task]) -> dict[str, list[str]]:
    """Each aggregate key, and the task keys that it is the plain mean of."""
    groups = {ability: [t for t in tasks if t.ability == ability] for ability in ABILITIES}
    domains = dict.fromkeys(task.domain for task in tasks)
    for domain in domains:
        groups[domain] = [task for task in tasks if task.domain == domain]
        if any(task.long for task in groups[domain]):
            groups[f"{domain}_short"] = [task for task in groups[domain] if not task.long]
    groups["overall"] = [task for task in tasks if task.ability]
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
    keys = (describe_key(task + suffix) for task in totals for suffix in _METRICS)
    return score_keys(keys, records, totals)


def score_aggregates(
    records: Sequence[ItemRecord], totals: Mapping[str, int], tasks: Sequence[Task]
) -> dict[str, Score]:
    means = {name: [*map(describe_key, keys)] for name, keys in definitions(tasks).items()}
    scores = score_means(means, records, totals)
    undefined = {task.name + BPB for task in tasks if not task.has_bpb}
    for score in scores.values():
        score.without = tuple(key for key in score.missing if key in undefined)
        score.missing = tuple(key for key in score.missing if key not in undefined)
    return scores

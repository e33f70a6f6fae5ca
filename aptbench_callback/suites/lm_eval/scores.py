"""From the harness's metrics to item records, and to scores that equal its own."""

import inspect
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.lm_eval.keys import ACCURACIES
from aptbench_callback.suites.lm_eval.prompts import Row
from aptbench_callback.suites.lm_eval.tasks import Group, Metric, Task, isolated
from aptbench_callback.suites.scoring import Key, score_means

Records = dict[Task, list[ItemRecord]]


def asked_records(rows: Mapping[Task, Sequence[Row]], max_context: int) -> Records:
    with isolated():
        return {task: [*_asked(task, own, max_context)] for task, own in rows.items()}


def score(
    asked: Records, groups: Sequence[Group], answers: Sequence[Any]
) -> tuple[list[ItemRecord], dict[str, Score]]:
    records: dict[str, list[ItemRecord]] = {}
    scores: dict[str, Score] = {}
    values: dict[str, dict[str, float]] = {}  # as the harness's groups take them
    remaining = iter(answers)
    with isolated():
        for task, unanswered in asked.items():
            task.compute([*islice(remaining, sum(map(len, task)))])
            records[task.name] = own = list(map(partial(_answered, task), unanswered, task))
            figures = values.setdefault(task.task.task_name, {"sample_len": task.size})
            for label, metric in task.metrics.items():
                figures[label] = value = _value(metric)
                if math.isfinite(value):
                    scores[task.key(label).name] = _task_score(task, label, value, own)
    averages: dict[str, Score] = {}
    for group in groups:
        averages |= _group_scores(group, group.group.aggregate(values), records)
    return [record for own in records.values() for record in own], averages | scores


def _asked(task: Task, rows: Sequence[Row], max_context: int) -> Iterator[ItemRecord]:
    scoring = _as_json([type(task.task).__name__, *task.scoring])
    for (number, instances), row in zip(task.rows.items(), rows, strict=True):
        doc, gold, metrics = _as_json(instances[0].doc), None, {}
        if instances[0].request_type != "loglikelihood_rolling":  # whose target is its prompt
            gold = task.task.doc_to_target(instances[0].doc)
        if task.is_plain_choice and not task.task.multiple_target:
            choices = task.task.doc_to_choice(instances[0].doc)
            gold = choices[gold] if isinstance(gold, int) and 0 <= gold < len(choices) else gold
            metrics["chance"] = 1 / len(choices)
        asked = [scoring, doc, [i.args for i in instances], max_context * row.depends_on_window]
        yield ItemRecord(
            suite="lm_eval",
            task=task.name,
            row=number,
            cluster=short_hash(doc),
            prompt_hash=short_hash(_as_json(asked)),
            prompt_tokens=row.tokens,
            shots=task.task.get_config("num_fewshot"),
            gold=None if gold is None else str(gold),
            metrics=metrics,
        )


def _answered(task: Task, asked: ItemRecord, instances: Sequence[Any]) -> ItemRecord:
    record, first = asked.model_copy(update={"metrics": dict(asked.metrics)}), instances[0]
    if first.request_type == "generate_until":
        record.output = first.resps[0]
        record.prediction = str(next(iter(first.filtered_resps.values())))
    elif task.is_plain_choice and not task.task.multiple_input:
        choices = [i for i in instances if i.args[0] == first.args[0]]
        best = max(choices, key=lambda instance: instance.resps[0][0])
        record.prediction = best.args[1].removeprefix(task.task.config.target_delimiter)
    return record


def _value(metric: Metric) -> float:
    try:
        value = metric.aggregation(list(metric.values.values()))
    except OverflowError:  # the word perplexity of a text without spaces
        return math.inf
    return float(value) if isinstance(value, Real) else math.nan


def _task_score(task: Task, label: str, value: float, records: list[ItemRecord]) -> Score:
    """Adds the items' values to the records."""
    key, by_item, count = task.key(label), task.by_item(label), len(task.metrics[label].values)
    for record in records:
        record.metrics |= by_item.get(record.row, {})
    plain = Score(value, None, None, count, task.total, count / task.total)
    return _with_interval(plain, key.name, [key], records, {task.name: task.total})


def _group_scores(
    group: Group, figures: Mapping[str, float], records: dict[str, list[ItemRecord]]
) -> dict[str, Score]:
    """The harness's figures, with an interval only where the items have the same weights.

    A mean by size is a mean over all items, so those are stored again under the group's name.
    """
    members = [record for task in group.tasks for record in records[task.name]]
    totals = {task.name: task.total for task in group.tasks}
    pooled = [
        record.model_copy(update={"task": group.name, "row": row, "metrics": {}})
        for row, record in enumerate(members)
    ]
    found = {}
    for average in group.averages():
        if not math.isfinite(value := figures.get(average.label, math.nan)):
            continue
        name, label = (key := average.key(group.name)).name, average.label
        counts = {task: len(task.metrics[label].values) for task in average.tasks}
        scored, total = sum(counts.values()), sum(task.total for task in counts)
        found[name] = plain = Score(value, None, None, scored, total, scored / total)
        if not average.is_mean_of_items(key):
            continue
        if not average.by_size:
            parts = [task.key(label) for task in average.tasks]
            found[name] = _with_interval(plain, name, parts, members, totals)
        elif all(count == task.size for task, count in counts.items()):
            for twin, record in zip(pooled, members, strict=True):
                if key.metric in record.metrics:
                    kept = (key.metric, "chance")
                    twin.metrics |= {n: v for n, v in record.metrics.items() if n in kept}
            records[group.name] = pooled
            found[name] = _with_interval(plain, name, [key], pooled, {group.name: total})
    return found


def _with_interval(
    plain: Score,
    name: str,
    keys: Sequence[Key],
    records: Sequence[ItemRecord],
    totals: Mapping[str, int],
) -> Score:
    """The harness's value, with what the records of these keys show about it, if they do."""
    own = [[r.metrics for r in records if r.task == k.task and k.metric in r.metrics] for k in keys]
    metric = keys[0].metric or ""
    if not all(own):
        return plain
    score = replace(score_means({name: keys}, records, totals)[name], value=plain.value)
    if metric in ACCURACIES and all("chance" in row for rows in own for row in rows):
        score.chance = fmean(fmean(row["chance"] for row in rows) for rows in own)
    return score


def _as_json(value: Any) -> str:
    """The same in every process: a function stands for its source, and not for its address."""

    def plain(other: Any) -> Any:
        if isinstance(other, np.ndarray | np.generic):
            return other.tolist()
        try:
            return inspect.getsource(other)
        except (OSError, TypeError):
            return type(other).__name__ if " at 0x" in repr(other) else repr(other)

    return json.dumps(value, default=plain)

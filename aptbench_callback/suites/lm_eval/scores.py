"""From the harness's metrics to item records, and to scores that equal its own."""

import inspect
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import islice
from numbers import Real
from statistics import fmean
from typing import Any, Self

import numpy as np

from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.lm_eval.keys import ACCURACIES, is_mean_of_items, known_key
from aptbench_callback.suites.lm_eval.prompts import Row
from aptbench_callback.suites.lm_eval.tasks import Group, Metric, Task, isolated
from aptbench_callback.suites.scoring import Key, score_means


class Scorer:
    def __init__(
        self,
        tasks: Sequence[Task],
        groups: Sequence[Group],
        rows: Mapping[str, Sequence[Row]],
        max_context: int,
    ) -> None:
        self._tasks, self._groups = tasks, groups
        with isolated():
            self._asked = {
                task.name: [*_asked(task, rows[task.name], max_context)] for task in tasks
            }

    def only(self, tasks: Sequence[Task]) -> Self:
        part = copy(self)
        part._tasks, part._asked = tasks, {task.name: self._asked[task.name] for task in tasks}
        part._groups = [group for group in self._groups if set(group.tasks) <= set(tasks)]
        return part

    def identity(self) -> Iterator[bytes]:
        for name, records in self._asked.items():
            yield _as_json([name, [(r.prompt_hash, r.gold) for r in records]]).encode()
        for group in self._groups:
            members = [task.name for task in group.tasks]
            yield ascii((group.name, members, group.group.aggregate_metric_list)).encode()

    def questions(self) -> dict[str, dict[int, str]]:
        asked = {task.name: [row[0].args[0] for row in task] for task in self._tasks}
        for group in self._groups:
            asked[group.name] = [text for task in group.tasks for text in asked[task.name]]
        return {name: dict(enumerate(texts)) for name, texts in asked.items()}

    def score(self, answers: Sequence[Any]) -> tuple[list[ItemRecord], dict[str, Score]]:
        records: dict[str, list[ItemRecord]] = {}
        scores: dict[str, Score] = {}
        keys: dict[Task, dict[str, str]] = {}  # by the harness's labels
        values: dict[str, dict[str, float]] = {}  # as its groups take them
        remaining = iter(answers)
        with isolated():
            for task in self._tasks:
                metrics = task.metrics([*islice(remaining, sum(map(len, task)))])
                asked = zip(self._asked[task.name], task, strict=True)
                records[task.name] = own = [_answered(task, record, row) for record, row in asked]
                keys[task] = {metric.label: name for name, metric in metrics.items()}
                figures = values.setdefault(task.task.task_name, {"sample_len": task.size})
                for name, metric in metrics.items():
                    figures[metric.label] = value = _value(metric)
                    if math.isfinite(value):
                        scores[name] = _task_score(known_key(name), value, metric, own, task.total)
        averages: dict[str, Score] = {}
        for group in self._groups:
            averages |= _group_scores(group, group.group.aggregate(values), keys, scores, records)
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


def _task_score(
    key: Key, value: float, metric: Metric, records: list[ItemRecord], total: int
) -> Score:
    """Adds the items' values to the records."""
    for record in (record for record in records if record.row in metric.values):
        record.metrics |= metric.by_item(key, record.row)
    count = len(metric.values)
    plain = Score(value, None, None, count, total, count / total)
    return _with_interval(plain, key.name, [key], records, {key.task: total})


def _group_scores(
    group: Group,
    figures: Mapping[str, float],
    keys: Mapping[Task, Mapping[str, str]],
    scores: Mapping[str, Score],
    records: dict[str, list[ItemRecord]],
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
    for average in group.averages(keys):
        if not math.isfinite(value := figures.get(average.label, math.nan)):
            continue
        key = known_key(name := group.key(average, keys))
        parts = {task: known_key(keys[task][average.label]) for task in average.tasks}
        counts = {task: scores[part.name].scored for task, part in parts.items()}
        scored, total = sum(counts.values()), sum(task.total for task in parts)
        found[name] = plain = Score(value, None, None, scored, total, scored / total)
        with_items = {record.task for record in members if key.metric in record.metrics}
        lacks_items = any(task.name not in with_items for task in parts)
        if lacks_items or not is_mean_of_items(name, average.by_size):
            continue
        if not average.by_size:
            found[name] = _with_interval(plain, name, [*parts.values()], members, totals)
        elif all(count == task.size for task, count in counts.items()):
            for twin, record in zip(pooled, members, strict=True):
                if key.metric in record.metrics:
                    twin.metrics |= {
                        n: v for n, v in record.metrics.items() if n in (key.metric, "chance")
                    }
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

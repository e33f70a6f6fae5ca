"""Loads the harness's tasks, refuses those that we must not run, and has it compute their metrics.

As a script, it checks the settings on its standard input, so that training never imports this.
"""

import ast
import inspect
import io
import json
import os
import random
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from aptbench_callback.base.errors import UsageError, describe, did_you_mean
from aptbench_callback.base.files import read_text
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.download import UnreachableError
from aptbench_callback.suites.base import Key
from aptbench_callback.suites.lm_eval.keys import PREFIX, item_metrics, metric_name, parse_key

# The last three mean nothing without sampling.
_GREEDY_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k", "min_p"}
_SCORING_OPTIONS = ("metric_list", "filter_list", "process_results")
# SymPy's two call `eval`.
_RUNS_TEXT = re.compile(
    r"eval|exec|os\.(system|popen)|(subprocess|runpy)\..*|.*(parse_expr|sympify)"
)
_TRIAL_ANSWERS = {"loglikelihood": (-1.0, False), "loglikelihood_rolling": -1.0}


class Metric(NamedTuple):
    name: str  # in our keys
    aggregation: Any  # the harness's function
    has_direction: bool
    values: dict[int, Any]  # by row


class Task:
    """One task, with the harness's requests for each of its rows."""

    def __init__(self, task: Any, settings: Settings) -> None:
        self.name, self.task = _key_prefix(task.task_name), task
        if getattr(task, "UNSAFE_CODE", False):
            raise _unsafe(task.task_name)
        self.scoring = [*map(task.get_config, _SCORING_OPTIONS)]
        if call := running_call(type(task), self.scoring, task.aggregation()):
            raise _refusal(f"{task.task_name} could run code that the model wrote: {call}.")
        if getattr(task, "MULTIMODAL", False):
            raise _refusal(f"{task.task_name} has images or audio, and only text is scored.")
        task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
        with redirect_stderr(io.StringIO()):  # a progress bar for each task
            task.build_all_requests(limit=settings.limit)
        self.total = len(task.eval_docs)
        self.rows: defaultdict[int, list[Any]] = defaultdict(list)
        for instance in sorted(task.instances, key=lambda i: (i.doc_id, i.idx)):
            self.rows[instance.doc_id].append(instance)
            if instance.request_type == "generate_until":
                _require_greedy(task.task_name, instance.args[1], settings)
        config = task.config
        has_own_code = type(task) is not ConfigurableTask or config.process_results is not None
        self.is_plain_choice = not has_own_code and task.OUTPUT_TYPE == "multiple_choice"
        # Whether its metrics may ask if the model would itself have written a continuation.
        self.reads_greedy = (
            not self.is_plain_choice
            or bool(config.filter_list)
            or "exact_match" in task.aggregation()
        )
        # A trial on the first row. A metric that lacks a package or its data fails here.
        self.compute([_TRIAL_ANSWERS.get(i.request_type, "a") for row in self for i in row], rows=1)
        filters = next(iter(self))[0].filtered_resps  # that row may lack a declared metric
        self.declared = {*self.metrics, *(f"{m},{f}" for m in task.aggregation() for f in filters)}

    def compute(self, answers: Sequence[Any], rows: int | None = None) -> None:
        """Sets `metrics`, by the harness's labels. `answers` has one for each request, in order."""
        for instance, answer in zip((i for row in self for i in row), answers, strict=True):
            instance.resps, instance.filtered_resps = [answer] * instance.repeats, {}
        self.task.apply_filters()
        values: defaultdict[tuple[str, str], dict[int, Any]] = defaultdict(dict)
        for row, instances in list(self.rows.items())[:rows]:
            for name in instances[0].filtered_resps:
                filtered = [instance.filtered_resps[name] for instance in instances]
                doc = deepcopy(instances[0].doc)  # a task may change it, and it is used again
                for metric, value in self.task.process_results(doc, filtered).items():
                    values[metric, name][row] = value
        self.size = max(map(len, values.values()), default=0)  # its weight in a group
        aggregations, directions = self.task.aggregation(), self.task.higher_is_better()
        self.metrics = {
            f"{metric},{name}": Metric(
                metric_name(metric, name, directions.get(metric), own.values()),
                aggregations.get(metric, mean),
                directions.get(metric) is not None,
                own,
            )
            for (metric, name), own in values.items()
            if metric != "bypass"  # a placeholder, always 999
        }

    def key(self, label: str) -> Key:
        return parse_key(f"{self.name}:{self.metrics[label].name}")

    def by_item(self, label: str) -> dict[int, dict[str, float]]:
        """By row. Empty without a direction, or a verdict could name the worse run."""
        key, (_, aggregation, has_direction, values) = self.key(label), self.metrics[label]
        return {n: item_metrics(key, aggregation, v) for n, v in values.items() if has_direction}

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self.rows.values())


class Average(NamedTuple):
    label: str  # the harness's: METRIC,FILTER
    tasks: list[Task]  # those that give it
    by_size: bool

    def key(self, group: str) -> Key:
        """With the ending, such as `.higher`, that any of its tasks' keys has."""
        names = (task.metrics[self.label].name for task in self.tasks)
        return parse_key(f"{group}:{max(names, key=len)}")

    def is_mean_of_items(self, key: Key) -> bool:
        """Not a mean of perplexities, nor one of ratios that is weighted by rows."""
        items = (task.by_item(self.label).values() for task in self.tasks)
        has_items = all(any(key.metric in item for item in own) for own in items)
        return has_items and not (key.exponential or (self.by_size and key.per))


class Group(NamedTuple):
    name: str
    group: Any
    tasks: list[Task]

    def averages(self, *, declared: bool = False) -> list[Average]:
        """Of the metrics that its tasks gave last, or else of all that they declare."""
        labels = {task: task.declared if declared else task.metrics for task in self.tasks}
        found = {}
        for entry in self.group.aggregate_metric_list or []:
            for label in dict.fromkeys(chain(*labels.values())):
                metric, _, name = label.partition(",")
                in_filters = entry.filter_list is None or name in entry.filter_list
                if metric == entry.metric and in_filters:
                    tasks = [task for task in self.tasks if label in labels[task]]
                    found[label] = Average(label, tasks, entry.weight_by_size)
        return list(found.values())

    def warnings(self) -> Iterator[str]:
        name, averages = self.group.name, self.averages(declared=True)
        for metric in dict.fromkeys(entry.metric for entry in self.group.aggregate_metric_list):
            used = {t for own in averages if own.label.startswith(f"{metric},") for t in own.tasks}
            if others := [task.task.task_name for task in self.tasks if task not in used]:
                yield (
                    f"The lm_eval group {name} averages {metric}, which {len(others)} of its "
                    f"{len(self.tasks)} tasks lack under its filters, such as {others[0]}. "
                    + ("The average leaves them out." if used else "So there is no such average.")
                )


@contextmanager
def isolated() -> Iterator[None]:
    """Seeds as the `lm_eval` command does, and leaves the caller's random state as it was."""
    states = random.getstate(), np.random.get_state()
    runs_code = os.environ.get("HF_ALLOW_CODE_EVAL", "0")
    counts_downloads = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    os.environ["HF_ALLOW_CODE_EVAL"], datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = "0", False
    try:
        with redirect_stdout(sys.stderr):  # tasks print, and our output may be JSON
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts_downloads
        os.environ["HF_ALLOW_CODE_EVAL"] = runs_code  # a task may have set it


def load_tasks(settings: Settings) -> tuple[list[Task], list[Group]]:
    with isolated():
        manager, specs = _find(list(dict.fromkeys(settings.lm_eval_tasks or [])))
        loaded: dict[str, Any] = {}
        groups: dict[str, Any] = {}
        for spec in specs:
            with _refusing(f"cannot load {spec} or its data", UnreachableError):
                found = manager.load([spec])
            if twice := sorted(loaded.keys() & found["tasks"].keys()):
                raise _refusal(f"two entries hold a task named {twice[0]}. Leave one out.")
            loaded, groups = loaded | found["tasks"], groups | found["groups"]
        tasks = {}
        for name, task in loaded.items():
            with _refusing(f"{name} cannot be scored"):
                tasks[name] = Task(task, settings)
        averaged = _name_under_groups(tasks, groups)
        if settings.early_stop.rule and settings.early_stop.plain_key.startswith(PREFIX):
            _require_stop_key(settings.early_stop.plain_key, tasks.values(), averaged)
    return list(tasks.values()), averaged


def _find(entries: Sequence[str]) -> tuple[Any, list[str]]:
    """What to load for these names, patterns and files. Runs none of a task's code."""
    files = {}
    for entry in (entry for entry in entries if entry.endswith((".yaml", ".yml"))):
        with _refusing(f"cannot read {entry}"):
            read_text(Path(entry), limit_mib=1)
            files[entry] = config = load_yaml(entry, resolve_func=False)
        if not isinstance(config.get("group", config.get("task")), str):
            raise _refusal(f"{entry} needs a name, in a line `task: NAME` or `group: NAME`.")
    folders = sorted({Path(file).parent for file, config in files.items() if "group" in config})
    # Indexing the harness's own 14,000 files takes seconds.
    manager = TaskManager(
        include_path=folders, include_defaults=bool(folders) or len(files) < len(entries)
    )
    specs: list[str] = []
    for entry in entries:
        config = files.get(entry)
        if config and "group" not in config:
            matches = [entry]
        elif not (matches := manager.match_tasks([config["group"] if config else entry])):
            if config:
                raise _refusal(f"{entry} is a group, so its name must end in .yaml.")
            hint = did_you_mean(entry, manager.all_tasks) or " `lm_eval ls tasks` lists them."
            raise _refusal(
                f"the harness has no task {entry!r}.{hint} Give a task of your own as the path "
                "of its YAML file."
            )
        for match in matches:
            for own in _configs(files.get(match, match), manager.task_index, set()):
                # Before loading, since some run a program as they are imported.
                if own.get("unsafe_code") or "'code_eval'" in str(own.get("metric_list")):
                    raise _unsafe(str(own.get("group", own.get("task"))))
                _require_distinct_members(own, manager)
        specs += matches
    return manager, list(dict.fromkeys(specs))


def _configs(config: Any, index: dict[str, Any], seen: set[str]) -> Iterator[dict[str, Any]]:
    """That of a task, tag or group, and those of all that it holds."""
    if isinstance(config, str):
        if config not in seen and (entry := index.get(config)):
            seen.add(config)
            yield from _configs(entry.cfg or {"task": sorted(entry.tags)}, index, seen)
    elif isinstance(config, dict):
        yield config
        task = config.get("task")
        for member in task if isinstance(task, list) else [task, config.get("group")]:
            yield from _configs(member, index, seen)


def _require_distinct_members(config: dict[str, Any], manager: Any) -> None:
    """The harness would give all their tasks one name, and silently score only the last."""
    members = config.get("task")
    for member in members if isinstance(members, list) else []:
        name = member.get("task") if isinstance(member, dict) and "group" not in member else None
        if name in manager.all_groups or name in manager.all_tags:
            raise _refusal(
                f"{config.get('group')} lists `task: {name}`, of which the harness would score "
                f"only one task. List it as `- {name}`, with its options at the top of the group."
            )


def running_call(*parts: Any) -> str | None:
    """A call in the source of a task's own modules that runs text, since not all are marked.

    This catches accidents, and is no sandbox.
    """
    waiting, seen = list(parts), set()
    while waiting:
        if isinstance(part := waiting.pop(), dict | list):
            waiting += part.values() if isinstance(part, dict) else part
        elif (file := _own_file(module := inspect.getmodule(part))) and file not in seen:
            seen.add(file)
            waiting += [value for name, value in vars(module).items() if not name.startswith("__")]
            for node in ast.walk(ast.parse(Path(file).read_bytes())):
                name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                name = f"{node.module}.*" if isinstance(node, ast.ImportFrom) else name
                if _RUNS_TEXT.fullmatch(name):
                    return f"{Path(file).name} uses {name}"
    return None


def _own_file(module: Any) -> str | None:
    file = getattr(module, "__file__", None) or ""
    libraries = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),)
    is_own = "/lm_eval/tasks/" in file or not file.startswith(libraries)
    return file if is_own and file.endswith(".py") else None


def _key_prefix(name: str) -> str:
    return PREFIX + name.replace("::", ".").replace(":", ".")


def _name_under_groups(tasks: dict[str, Task], groups: dict[str, Any]) -> list[Group]:
    """Tasks are named under a group that has an average, so that MMLU's 57 subjects fill no log."""
    names = {name: _key_prefix(name) for name in tasks | groups}
    found, inner = [], set[str]()
    for name, harness_group in groups.items():  # outer groups come first
        members = [task.task_name for task in harness_group.get_all_tasks()]
        group = Group(names[name], harness_group, [tasks[member] for member in members])
        if harness_group.has_aggregation:
            found.append(group)
        if name not in inner and group.averages(declared=True):
            for member in (*members, *(own.name for own in harness_group.get_all_groups())):
                short = names[member].removeprefix(PREFIX).removeprefix(f"{name}.")
                names[member] = f"{group.name}/{short}"
                inner.add(member)
    for name, task in tasks.items():
        task.name = names[name]
    return found


def _require_greedy(task: str, given: dict[str, Any], settings: Settings) -> None:
    options = normalize_gen_kwargs(given, DEFAULT_MAX_GEN_TOKS)
    if settings.likelihood_only:
        raise _refusal(f"{task} generates text. Leave it out, or set likelihood_only=false.")
    if other := ["do_sample"] * bool(options["do_sample"]) + sorted({*options} - _GREEDY_OPTIONS):
        raise _refusal(
            f"{task} sets {', '.join(other)} in generation_kwargs, but decoding is always plain "
            "and greedy. Name it in a group of your own, with other generation_kwargs."
        )


def _require_stop_key(wanted: str, tasks: Iterable[Task], groups: Sequence[Group]) -> None:
    has_items = {t.key(m).name: any(t.by_item(m).values()) for t in tasks for m in t.metrics}
    for group in groups:
        for average in group.averages():
            key = average.key(group.name)
            has_items[key.name] = average.is_mean_of_items(key)
    if has_items.get(wanted):
        return
    if wanted in has_items:
        raise UsageError(
            f"early_stop.key: {wanted} has no interval, so no rule can be sure of it. That takes "
            "a metric that is a mean over items, and sets higher_is_better."
        )
    hint = did_you_mean(wanted, has_items, cutoff=0)
    raise UsageError(f"early_stop.key: this run will have no {wanted!r} to stop on.{hint}")


def _refusal(reason: str) -> UsageError:
    return UsageError(f"lm_eval_tasks: {reason}")


def _unsafe(task: str) -> UsageError:
    return _refusal(f"{task} would run code that the model wrote, which is never done.")


@contextmanager
def _refusing(problem: str, kind: type[UsageError] = UsageError) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # a task's own code can raise anything
        detail = " ".join(str(error).split())[:400]
        raise kind(f"lm_eval_tasks: {problem}. {type(error).__name__}: {detail}") from error


if __name__ == "__main__":
    try:
        load_tasks(Settings.model_validate_json(sys.stdin.read()))
    except UsageError as refusal:
        print(json.dumps([isinstance(refusal, UnreachableError), describe(refusal)]))
        sys.exit(2)

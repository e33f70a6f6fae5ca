"""Finds the suites: our own, each in NAME.py or NAME/suite.py, and those of other packages."""

import pkgutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from aptbench_callback import suites
from aptbench_callback.base.entry_points import KINDS, guarded, installed
from aptbench_callback.base.errors import UsageError, did_you_mean
from aptbench_callback.base.log import warn_once
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import MERGED, Evaluation, Method, Score
from aptbench_callback.suites.aptbench.suite import APTBenchSuite
from aptbench_callback.suites.base import Key, Suite


@cache
def all_suites() -> list[type[Suite]]:
    for own in pkgutil.iter_modules(suites.__path__, f"{suites.__name__}."):
        import_module(f"{own.name}.suite" if own.ispkg else own.name)
    found: dict[str, Any] = {s.name: s for s in Suite.__subclasses__() if not s.extension()}
    for name, entry in installed("suites").items():
        with guarded(name):
            if not issubclass(suite := entry.load(), Suite) or suite.name != name:
                raise UsageError(f"it must be a subclass of Suite whose name is {name!r}.")
            if name in (*found, *Method.model_fields, *Evaluation.model_fields):
                raise UsageError("its name is taken.")
            found[name] = suite
    return sorted(found.values(), key=lambda suite: (suite.order, suite.name))


def enabled_suites(settings: Settings) -> list[type[Suite]]:
    if enabled := [suite for suite in all_suites() if suite.enabled(settings)]:
        return enabled
    others = ", ".join(suite.name for suite in all_suites() if suite is not APTBenchSuite)
    raise UsageError(f"items=none leaves nothing to score. Use it with one of: {others}.")


def suites_of(method: Method | None) -> list[type[Suite]]:
    """The suites that an evaluation ran. Without a method, all of them."""
    return [suite for suite in all_suites() if method is None or suite.name in method.suites]


def suite_of(name: str, method: Method | None = None) -> type[Suite]:
    """Users name their own tasks, so a key that no other suite has is APTBench's."""
    others = (suite for suite in suites_of(method) if suite is not APTBenchSuite)
    return next((suite for suite in others if suite.key(name.removeprefix(MERGED))), APTBenchSuite)


def key_info(name: str, method: Method | None = None) -> Key:
    key = suite_of(name, method).key(name.removeprefix(MERGED))
    assert key is not None
    if not name.startswith(MERGED):
        return key
    metric, control = (own and MERGED + own for own in (key.metric, key.control))
    meaning = key.meaning and f"{key.meaning} with merged weights"
    return replace(key, name=name, metric=metric, control=control, meaning=meaning)


def tasks_behind(name: str, evaluation: Evaluation) -> set[str]:
    """The tasks, as `Suite.tasks` names them, that this score was made from."""
    suite, parts = suite_of(name, evaluation.method), evaluation.scores[name].parts or [name]
    return {suite.task_of(key_info(part, evaluation.method).task) for part in parts}


def means_the_same(name: str, one: Evaluation, other: Evaluation) -> bool:
    """Whether both have this key, on the same items and prompts."""
    if not (one.method and other.method and name in one.scores and name in other.scores):
        return False
    if one.merge_size(name) != other.merge_size(name):
        return False
    if one.method.is_like(other.method):
        return True
    same_tasks = (one.tasks.get(t, "") == other.tasks.get(t) for t in tasks_behind(name, one))
    return one.scores[name].parts == other.scores[name].parts and all(same_tasks)


def key_detail(name: str, scores: Mapping[str, Score]) -> str:
    return "" if name.startswith(MERGED) else suite_of(name).detail(name, scores)


def featured_keys(names: Iterable[str]) -> list[str]:
    """Suite by suite, and within one, accuracies before bits per byte."""
    featured = [name for name in dict.fromkeys(names) if key_info(name).featured]
    return sorted(
        featured,
        key=lambda n: (n.startswith(MERGED), suite_of(n).order, key_info(n).lower_is_better),
    )


def main_key(names: Collection[str]) -> str | None:
    """What to show where there is room for one key."""
    preferred = [key for suite in all_suites() for key in suite.primary_keys]
    return next((key for key in (*preferred, *names) if key in names), None)


def expected_keys(settings: Settings) -> dict[str, Key]:
    """The keys that a run with these settings may have."""
    found: dict[str, Key] = {}
    for suite in enabled_suites(settings):
        for name in suite.expected_keys(settings):
            if name in found:
                raise UsageError(f"{suite.name}: these items use the name {name} too. Rename them.")
            if key := suite.key(name):
                found[name] = key
    return found


def check_settings(settings: Settings) -> None:
    """All that can be refused before training. APTBench's download comes last."""
    names = [name for name, key in expected_keys(settings).items() if key.stoppable]
    names += [MERGED + name for name in names if settings.merge]
    wanted = settings.early_stop.key
    if settings.early_stop.rule and wanted not in names:
        hint = did_you_mean(wanted, names, cutoff=0)
        raise UsageError(f"early_stop.key: this run will have no {wanted!r} to stop on.{hint}")
    known = [name for kind in KINDS for name in installed(kind)] if settings.extensions else []
    for name in {*(settings.extensions or {})} - {*known}:
        warn_once(f"extensions: {name} is not installed here.{did_you_mean(name, known)}")
    for suite in reversed(enabled_suites(settings)):
        with guarded(suite.extension()):
            suite.check(settings)


def listed_keys(names: Iterable[str]) -> list[str]:
    """For a message: without the secondary metrics of single tasks."""
    return [name for name in names if ":" not in name or key_info(name).headline]

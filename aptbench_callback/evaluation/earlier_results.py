"""What a new result takes over from stored ones: the tasks already scored, and curves' names."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aptbench_callback.evaluation.plan import EvalPlan, fingerprint
from aptbench_callback.store.results import (
    MERGED,
    Checkpoint,
    Evaluation,
    ItemRecord,
    Method,
    Score,
)
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.registry import means_the_same, suites_of, tasks_behind

_UNKNOWN = "unknown"  # equal to no fingerprint


class ScoredTask(NamedTuple):
    records: list[ItemRecord]
    scores: dict[str, Score]


class EarlierResults:
    def __init__(self, run: RunFolder, plan: EvalPlan, method: Method) -> None:
        self._run, self._plan, self._method = run, plan, method
        self._derived: dict[tuple[tuple[str, str], ...], dict[str, str]] = {}

    def scored_tasks(self, checkpoint: Checkpoint) -> dict[str, ScoredTask]:
        """Those of the plan that this backend has scored, in this precision, on these weights."""
        ours = self._method
        same = [
            (e, e.method.suites)
            for e in (self._run.evaluations() if checkpoint.weights_id else [])
            if (e.step, e.weights_id) == (checkpoint.step, checkpoint.weights_id)
            and e.method
            and (e.method.backend, e.method.dtype) == (ours.backend, ours.dtype)
        ]
        if any(suites == ours.suites for _, suites in same):  # asked for again, with nothing new
            return {}
        return dict(task for e, _ in same for task in self._shared(e))

    def suffixes(self, evaluation: Evaluation) -> dict[str, str]:
        """Where tasks were only added or taken away, each key that is unchanged keeps its name."""
        named = sorted(self._run.named(), key=lambda e: e.attempt)
        series = evaluation.series
        unlike = {e.series for e in named if e.series != series and not self._agrees(e)}
        first = next((e.series for e in named if e.series not in unlike), series)
        # The last result on each curve. Those of this very series come last, and so win.
        named.sort(key=lambda e: e.series == series)
        holders = {(key, e.curve_name(key)): e for e in named for key in e.scores}
        found = {}
        for (key, name), e in sorted(holders.items(), key=lambda h: h[1].series == series):
            if e.series not in unlike and means_the_same(key, evaluation, self._with_tasks(e)):
                found[key] = name.removeprefix(key)
        for key in evaluation.scores.keys() - found.keys():
            found[key] = series if (key, key + first) in holders else first
            while (key, key + found[key]) in holders:
                found[key] += f"@{evaluation.attempt}"
        return {key: found[key] for key in evaluation.scores if found[key] != series}

    def _agrees(self, earlier: Evaluation) -> bool:
        """Whether it differs from the plan only in which tasks it has."""
        ours, theirs, planned = self._method, earlier.method, self._plan.task_fingerprints
        assert theirs is not None
        return (
            all(getattr(ours, n) == getattr(theirs, n) for n in ("dtype", "window", "protocol"))
            and len({ours.items, theirs.items} - {"none"}) < 2
            and all(planned.get(task, own) == own for task, own in self._tasks(earlier).items())
        )

    def _shared(self, earlier: Evaluation) -> Iterator[tuple[str, ScoredTask]]:
        theirs, records = self._tasks(earlier), self._run.items_unless_damaged(earlier)
        behind = {key: tasks_behind(key, earlier) for key in earlier.scores if MERGED not in key}
        for record in records:  # a mean is scored anew
            record.metrics = {n: v for n, v in record.metrics.items() if not n.startswith(MERGED)}
        for suite in self._plan.suites:
            for task in suite.tasks():
                if theirs.get(task) != self._plan.task_fingerprints[task]:
                    continue
                own = [r for r in records if (r.suite, suite.task_of(r.task)) == (suite.name, task)]
                if own and not suite.lacks(task, own):
                    scores = {k: s for k, s in earlier.scores.items() if behind.get(k) == {task}}
                    yield task, ScoredTask(own, scores)

    def _with_tasks(self, earlier: Evaluation) -> Evaluation:
        return earlier.model_copy(update={"tasks": self._tasks(earlier)})

    def _tasks(self, earlier: Evaluation) -> dict[str, str]:
        """Each task's fingerprint. Formats 1 and 2 hold only those of whole suites."""
        assert earlier.method is not None
        if earlier.tasks:
            return earlier.tasks
        suites = tuple(earlier.method.suites.items())
        if suites not in self._derived and (records := self._run.items_unless_damaged(earlier)):
            self._derived[suites] = self._derive(earlier.method, records)
        return self._derived.get(suites, {})

    def _derive(self, method: Method, records: Sequence[ItemRecord]) -> dict[str, str]:
        """Its tasks are the plan's if the plan, cut down to them, has the same fingerprint."""
        planned, found = {suite.name: suite for suite in self._plan.suites}, dict[str, str]()
        for kind in suites_of(method):
            tasks = {kind.task_of(record.task) for record in records if record.suite == kind.name}
            suite = planned.get(kind.name)
            same = (
                suite is not None
                and bool(tasks)
                and tasks <= set(suite.tasks())
                and fingerprint(suite.only(tasks)) == method.suites[kind.name]
            )
            found |= {t: self._plan.task_fingerprints[t] if same else _UNKNOWN for t in tasks}
        return found

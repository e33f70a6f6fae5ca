"""A run's like evaluations in step order, runs grouped into mixes, and how they line up."""

import glob
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from aptbench_callback.base.errors import UsageError
from aptbench_callback.store.results import Evaluation, ItemColumns, ItemRecord
from aptbench_callback.store.run_folder import RunFolder

Axis = str  # "step", "tokens", or "final" for each run's last evaluation wherever that is
_SAME_TOKENS_WITHIN = 0.01
_MOST_JUMPS = 6


@dataclass(eq=False)
class ItemScores:
    """An evaluation's item metrics, which are read when they are first needed."""

    run: RunFolder
    evaluation: Evaluation
    loaded: ItemColumns | None = None

    @property
    def columns(self) -> ItemColumns:
        if self.loaded is None:
            self.loaded = self.run.item_columns(self.evaluation)
        return self.loaded

    @cached_property
    def is_readable(self) -> bool:
        return self.loaded is not None or self.run.has_items(self.evaluation)

    @cached_property
    def layout(self) -> int:
        """Equal where one run scored the same items, so that one evaluation can stand for all."""
        method, scores = self.evaluation.method, self.evaluation.scores
        counts = ((key, score.scored) for key, score in scores.items())
        return hash((self.run.path, *(method.suites.values() if method else ()), *counts))


@dataclass
class Curve:
    run: RunFolder
    evaluations: list[Evaluation]
    _item_scores: dict[str, ItemScores] = field(default_factory=dict)
    is_one_step: bool = False  # that the user named

    @classmethod
    def of(cls, run: RunFolder, like: Evaluation | None = None) -> "Curve":
        curve = cls(run, [])
        curve.refresh(like)
        return curve

    def refresh(self, like: Evaluation | None = None) -> None:
        """Takes the run's newest series, or one that was scored as `like` was, if there is one."""
        scored = [evaluation for evaluation in self.run.evaluations() if evaluation.method]
        wanted = like.method if like else None
        alike = [e for e in scored if wanted and e.method and e.method.is_like(wanted)]
        precise = [e for e in alike if wanted and e.method and e.method.dtype == wanted.dtype]
        newest = max(precise or alike or scored, key=lambda e: (e.step, e.attempt), default=None)
        self.evaluations = _on_curves_of(newest, scored) if newest else []

    def end_with(self, evaluation: Evaluation, records: Sequence[ItemRecord]) -> None:
        """The curve as it stands once this evaluation, which is not stored yet, is added."""
        self.item_scores(evaluation).loaded = ItemColumns.of(records)
        earlier = [e for e in self.run.evaluations() if e.method and e.step < evaluation.step]
        self.evaluations = [*_on_curves_of(evaluation, earlier), evaluation]

    def at(self, step: int) -> "Curve":
        scored = [e for e in self.run.evaluations() if e.method]
        if not (found := [e for e in (*scored, *self.evaluations) if e.step == step]):
            near = sorted(sorted({e.step for e in scored}, key=lambda s: abs(s - step))[:4])
            raise UsageError(f"{self.run.path} has no scores at step {step}. Try one of {near}.")
        return replace(self, evaluations=found[-1:], is_one_step=True)

    def where(self, wanted: Callable[[Evaluation], bool]) -> "Curve":
        return replace(self, evaluations=[*filter(wanted, self.evaluations)])

    def with_items(self) -> "Curve":
        """For statistics on items: without the steps whose items are lost."""
        return self.where(lambda evaluation: self.item_scores(evaluation).is_readable)

    def item_scores(self, evaluation: Evaluation) -> ItemScores:
        known = self._item_scores.get(evaluation.name)
        if known is None or known.evaluation != evaluation:  # it may have been scored again
            known = self._item_scores[evaluation.name] = ItemScores(self.run, evaluation)
        return known


def _on_curves_of(head: Evaluation, scored: Sequence[Evaluation]) -> list[Evaluation]:
    """One for each step. One of another series counts with the keys that have the same names."""
    names = {key: head.curve_name(key) for key in head.scores}

    def shared(evaluation: Evaluation) -> set[str]:
        return {key for key in evaluation.scores if evaluation.curve_name(key) == names.get(key)}

    def standing(evaluation: Evaluation) -> tuple[bool, int]:
        return evaluation.series == head.series, len(shared(evaluation))

    best = {e.step: e for e in sorted(scored, key=standing) if any(standing(e))}
    kept = [
        (e, shared(e) | {k for k in e.scores if k not in names and e.series == head.series})
        for _, e in sorted(best.items())
    ]
    return [e if keys == e.scores.keys() else e.with_keys(keys) for e, keys in kept]


@dataclass(frozen=True)
class Mix:
    name: str
    seeds: list[Curve]


def find_runs(argument: str) -> tuple[str | None, list[RunFolder]]:
    """A run folder, or NAME=GLOB for the seeds of one mix."""
    name, equals, pattern = argument.partition("=")
    if not (name and equals) or "/" in name or Path(argument).exists():
        return None, [RunFolder.open(Path(argument).expanduser())]
    return name, _matching(pattern)


def open_mixes(arguments: Sequence[str], *, seeds_apart: bool = False) -> list[Mix]:
    """Each argument is one for `find_runs`, and may end in @STEP."""
    groups: list[tuple[str | None, int | None, list[RunFolder]]] = []
    for argument in arguments:
        found = None if Path(argument).exists() else re.fullmatch(r"(.+)@(\d[\d,_]*)", argument)
        name, runs = find_runs(found[1] if found else argument)
        step = int(re.sub(r"\D", "", found[2])) if found else None
        if seeds_apart:
            groups += [(None, step, [run]) for run in runs]
        elif same := [own for *called, own in groups if name and called == [name, step]]:
            same[0] += runs
        else:
            groups.append((name, step, runs))
    everyone = [(run.path.resolve(), step) for _, step, runs in groups for run in runs]
    names = iter(run_names([runs[0] for name, _, runs in groups if name is None]))
    curves, mixes = iter(like_curves([run for *_, runs in groups for run in runs])), []
    for name, step, runs in groups:
        for run in runs if name or seeds_apart else []:
            if everyone.count((run.path.resolve(), step)) > 1:
                raise UsageError(f"{run.path} is named twice. Each seed must be a run of its own.")
        seeds = [next(curves) if step is None else next(curves).at(step) for _ in runs]
        mixes.append(Mix((name or next(names)) + ("" if step is None else f"@{step}"), seeds))
    return mixes


def like_curves(runs: Sequence[RunFolder]) -> list[Curve]:
    """Where runs hold several series: the newest that all have, or else each one's newest."""
    scored = [[e for e in run.evaluations() if e.method] for run in runs]
    for run, evaluations in zip(runs, scored, strict=True):
        if not evaluations:
            raise UsageError(f"{run.path} holds no evaluation that was scored.")
    methods = [{repr(e.method): e.method for e in own if e.method}.values() for own in scored]
    shared = [m for m in methods[0] if all(any(map(m.is_like, own)) for own in methods)]
    fingerprints = set.intersection(*({m.fingerprint for m in own} for own in methods))
    precise = [m for m in shared if all(any(map(m.shares_series, own)) for own in methods)]
    shared = precise or shared or [m for m in methods[0] if m.fingerprint in fingerprints]
    like = next((e for e in reversed(scored[0]) if e.method in shared), None)
    return [Curve.of(run, like) for run in runs]


def run_names(runs: Sequence[RunFolder]) -> list[str]:
    """Each folder's name, with as much of its path as tells it from the others."""
    paths = [Path(os.path.normpath(run.path)) for run in runs]
    paths = [path.parent if path.name == "aptbench" else path for path in paths]
    for depth in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            return names
    return []


def parts_of(key: str, evaluations: Sequence[Evaluation]) -> list[str]:
    """The task keys that a key is the mean of, in any of these evaluations."""
    scores = [e.scores[key] for e in evaluations if key in e.scores]
    return list(dict.fromkeys(part for score in scores for part in score.parts or [key]))


def jumps(curve: Curve, key: str) -> list[tuple[int, int]]:
    """The steps between which a score moves four times as far as nearly all its neighbours do."""
    scored = [e for e in curve.evaluations if e.step and key in e.scores]
    moves = [abs(b.scores[key].value - a.scores[key].value) for a, b in pairwise(scored)]
    found = []
    for at, move in list(enumerate(moves))[1:]:  # a curve starts steeply
        near = sorted(moves[max(0, at - 4) : at] + moves[at + 1 : at + 5])
        # The largest is passed over, as it may be the way back from a spike.
        if len(near) >= 4 and move > 4 * near[-2] and move > 0.01 * scored[at].scores[key].value:
            found.append((move, scored[at].step, scored[at + 1].step))
    return sorted((before, after) for _, before, after in sorted(found)[-_MOST_JUMPS:])


def require_tokens(curves: Sequence[Curve], by: Axis) -> None:
    for curve in curves:
        if by == "tokens" and curve.evaluations[-1].tokens is None:
            raise UsageError(
                f"{curve.run.path} counted no tokens (tokens_per_step). Use --by step."
            )


def line_up(curves: Sequence[Curve], by: Axis) -> list[list[Evaluation]]:
    """For each point that all the curves have, their evaluations there."""
    if not all(curve.evaluations for curve in curves):
        return []
    if by == "final":
        return [[curve.evaluations[-1] for curve in curves]]
    first, *others = curves
    matches = [_matches(first, other, by) for other in others]
    points = zip(first.evaluations, *matches, strict=True)
    return [list(point) for point in points if all(point)]


def saw_as_many_tokens(one: Evaluation, other: Evaluation) -> bool:
    """Runs that evaluate every so many tokens overshoot the mark by up to a step each."""
    if not one.tokens or not other.tokens:
        return one.tokens == other.tokens
    a_step = max(e.tokens / e.step if e.tokens and e.step else 0 for e in (one, other))
    return abs(one.tokens - other.tokens) < max(a_step, _SAME_TOKENS_WITHIN * one.tokens)


def _matches(first: Curve, other: Curve, by: Axis) -> list[Evaluation | None]:
    """For each evaluation of the first, the other's at that point."""
    if by == "step":
        steps = {evaluation.step: evaluation for evaluation in other.evaluations}
        return [steps.get(evaluation.step) for evaluation in first.evaluations]
    ours, theirs = _nearest_in(first), _nearest_in(other)
    matches = []
    for own in first.evaluations:
        is_mutual = ours(found := theirs(own)) is own and own.tokens is not None
        matches.append(found if is_mutual and saw_as_many_tokens(own, found) else None)
    return matches


def _nearest_in(curve: Curve) -> Callable[[Evaluation], Evaluation]:
    by_tokens = {e.tokens or 0: e for e in reversed(curve.evaluations)}
    counts = sorted(by_tokens)

    def nearest(to: Evaluation) -> Evaluation:
        place = bisect_left(counts, tokens := to.tokens or 0)
        return by_tokens[min(counts[max(0, place - 1) : place + 1], key=lambda n: abs(n - tokens))]

    return nearest


def _matching(pattern: str) -> list[RunFolder]:
    path = Path(pattern).expanduser()
    if not pattern or path.exists():
        return [RunFolder.open(path)]
    folders = sorted(filter(Path.is_dir, map(Path, glob.glob(str(path)))))  # noqa: PTH207
    if not folders:
        raise UsageError(f"No folder matches {pattern}.")
    return [RunFolder.open(folder) for folder in folders]

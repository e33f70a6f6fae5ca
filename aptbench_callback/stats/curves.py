"""A run's like evaluations in step order, and how those of several runs line up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from aptbench_callback.base.errors import UsageError
from aptbench_callback.stats.readings import ItemScores, to_sheet
from aptbench_callback.store.results import Evaluation, ItemRecord
from aptbench_callback.store.run_folder import RunFolder

Axis = str  # "step", "tokens", or "final" for each run's last evaluation wherever that is
_SAME_TOKENS_WITHIN = 0.01


@dataclass
class Curve:
    run: RunFolder
    evaluations: list[Evaluation]
    _sheets: dict[str, ItemScores] = field(default_factory=dict)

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
        newest = max(alike or scored, key=lambda e: (e.step, e.attempt), default=None)
        self.evaluations = [e for e in scored if newest and e.series == newest.series]

    def end_with(self, evaluation: Evaluation, records: Sequence[ItemRecord]) -> None:
        """The curve as it stands once this evaluation, which is not stored yet, is added."""
        self._sheets[evaluation.name] = to_sheet(records)
        earlier = [e for e in self.run.evaluations() if e.method and e.step < evaluation.step]
        self.evaluations = [*(e for e in earlier if e.series == evaluation.series), evaluation]

    def sheet(self, evaluation: Evaluation) -> ItemScores:
        if evaluation.name not in self._sheets:
            self._sheets[evaluation.name] = to_sheet(self.run.items(evaluation))
        return self._sheets[evaluation.name]


def parts_of(key: str, evaluations: Sequence[Evaluation]) -> list[str]:
    """The task keys that a key is the mean of, in any of these evaluations."""
    scores = [e.scores[key] for e in evaluations if key in e.scores]
    return list(dict.fromkeys(part for score in scores for part in score.parts or [key]))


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
    matchers = [(_by_step if by == "step" else _by_tokens)(first, other) for other in others]
    lined = []
    for evaluation in first.evaluations:
        matches = [match for matcher in matchers if (match := matcher(evaluation))]
        if len(matches) == len(others):
            lined.append([evaluation, *matches])
    return lined


def saw_as_many_tokens(one: Evaluation, other: Evaluation) -> bool:
    """Runs that evaluate every so many tokens overshoot the mark by up to a step each."""
    if not one.tokens or not other.tokens:
        return one.tokens == other.tokens
    a_step = max(e.tokens / e.step if e.tokens and e.step else 0 for e in (one, other))
    return abs(one.tokens - other.tokens) < max(a_step, _SAME_TOKENS_WITHIN * one.tokens)


_Matcher = Callable[[Evaluation], Evaluation | None]


def _by_step(first: Curve, other: Curve) -> _Matcher:
    steps = {evaluation.step: evaluation for evaluation in other.evaluations}
    return lambda evaluation: steps.get(evaluation.step)


def _by_tokens(first: Curve, other: Curve) -> _Matcher:
    def nearest(curve: Curve, to: Evaluation) -> Evaluation:
        return min(curve.evaluations, key=lambda e: abs((e.tokens or 0) - (to.tokens or 0)))

    def match(evaluation: Evaluation) -> Evaluation | None:
        found = nearest(other, evaluation)
        mutual = nearest(first, found) is evaluation
        known = evaluation.tokens is not None
        return found if known and mutual and saw_as_many_tokens(evaluation, found) else None

    return match

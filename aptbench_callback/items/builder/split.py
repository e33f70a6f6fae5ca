"""Which decisions are asked first, and which runs are kept for the shots."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from aptbench_callback.items.audit.leaks import repeats, squash
from aptbench_callback.items.builder.decisions import Decision
from aptbench_callback.items.builder.forms import Form
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.items.trajectories.trajectory import Trajectory

# The share of all decisions that may be given up: for a task's first shot, and for its others.
_FOR_FIRST_SHOT, _FOR_MORE_SHOTS = 1 / 3, 1 / 10


def spread(decisions: Iterable[Decision], seed: int) -> list[Decision]:
    """A seeded shuffle that takes one from each cluster before a second from any."""
    taken: Counter[str] = Counter()
    turns = []
    for decision in sorted(decisions, key=lambda d: short_hash(f"{seed}:{d.key}")):
        turns.append((taken[decision.run.cluster], decision))
        taken[decision.run.cluster] += 1
    return [decision for _, decision in sorted(turns, key=lambda turn: turn[0])]


class ShotClusters:
    """A cluster that gives any task a shot gives no task an item."""

    def __init__(self, decisions: Sequence[Decision]) -> None:
        self.held: set[str] = set()
        self._sizes = Counter(decision.run.cluster for decision in decisions)
        self._total = len(decisions)
        self._sources: dict[Form, set[str]] = defaultdict(set)
        for decision in decisions:
            self._sources[decision.form].add(decision.run.cluster)

    def cost(self, cluster: str) -> float:
        """For choosing among clusters. Where there are many, small ones are not preferred."""
        if cluster in self.held:
            return 0
        return max(self._sizes[cluster] / self._total, _FOR_MORE_SHOTS)

    def others(self, runs: Sequence[Trajectory]) -> list[Trajectory]:
        """The runs to score. Two agents may have been given one task within different words."""
        shown = {squash(run.task) for run in runs if run.cluster in self.held}
        return [
            run
            for run in runs
            for task in [squash(run.task)]
            if not any(task == own or repeats(own, task) or repeats(task, own) for own in shown)
        ]

    def can_spare(self, cluster: str, *, first_shot: bool) -> bool:
        if cluster in self.held:
            return True
        held = self.held | {cluster}
        share = sum(self._sizes[own] for own in held) / self._total
        # A rare task is worth more without shots than without items.
        starves = any(
            cluster in own and len(own) - len(own & held) < 2 for own in self._sources.values()
        )
        return share <= (_FOR_FIRST_SHOT if first_shot else _FOR_MORE_SHOTS) and not starves

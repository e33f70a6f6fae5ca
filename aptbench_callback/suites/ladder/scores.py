"""From episodes' records to the ladder's keys."""

from collections import Counter
from collections.abc import Mapping, Sequence

from aptbench_callback.items.tasks import Task
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.aggregates import score_aggregates, score_tasks
from aptbench_callback.suites.keys import BPB, FAILURE_PREFIX, LADDER, RELIABLE_TIER, tier_key
from aptbench_callback.suites.ladder.episode import Failure
from aptbench_callback.suites.ladder.tiers import TIERS

# Failing one family of five gets 80, and never taking one side of one family's branch gets 90.
_RELIABLE_ABOVE = 90
# With fewer, one slip would fail a tier.
FEWEST_EPISODES = 20

# The tiers as one domain, whose mean is the only aggregate that is kept.
_AS_TASKS = [
    Task(
        name=tier_key(tier),
        ability="action",
        domain=LADDER,
        answer="command",
        template="",
        rows="",
        fields={},
    )
    for tier in TIERS
]


def ladder_keys() -> list[str]:
    """Those that are means over episodes, and so have intervals."""
    return [key + metric for key in (LADDER, *map(tier_key, TIERS)) for metric in ("", BPB)]


def score_ladder(records: Sequence[ItemRecord]) -> dict[str, Score]:
    totals = Counter(record.task for record in records)
    means, tiers = score_aggregates(records, totals, _AS_TASKS), score_tasks(records, totals)
    scores = {key: means[key] for key in (LADDER, LADDER + BPB) if key in means}
    played = [record for record in records if "correct" in record.metrics]

    def tally(value: float) -> Score:
        scored, total = len(played), len(records)
        return Score(
            value=value, low=None, high=None, scored=scored, total=total, row_share=scored / total
        )

    if (tier := reliable_tier(tiers)) is not None:
        scores[RELIABLE_TIER] = tally(tier)
    failures = Counter(record.failure for record in played)
    scores |= tiers
    if played:
        scores |= {
            FAILURE_PREFIX + why: tally(100 * failures[why] / len(played)) for why in Failure
        }
    return scores


def reliable_tier(scores: Mapping[str, Score]) -> int | None:
    """The last of an unbroken run of passed tiers. None if it ends for want of episodes."""
    for tier in TIERS:
        score = scores.get(tier_key(tier))
        if score is None or score.scored < FEWEST_EPISODES:
            return None
        if round(score.value, 6) <= _RELIABLE_ABOVE:
            return tier - 1
    return len(TIERS)

"""The ladder's keys, their scores, and the table that shows them."""

from collections import Counter
from collections.abc import Mapping, Sequence

from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.base import BPB, SuiteTable
from aptbench_callback.suites.ladder.episode import Failure
from aptbench_callback.suites.ladder.tiers import TIERS
from aptbench_callback.suites.scoring import Key, score_keys, score_means

LADDER = "ladder"
RELIABLE_TIER = "ladder_tier"
NOTE = "The ladder's tasks and scores are neither APTBench's nor AgentFloor's."
_FAILED = "ladder/failed:"  # and the reason

# Failing one family of five gets 80, and never taking one side of one family's branch gets 90.
_RELIABLE_ABOVE = 90
# With fewer, one slip would fail a tier.
FEWEST_EPISODES = 20


def tier_key(tier: int) -> str:
    return f"{LADDER}/tier{tier}"


_SUCCESS = [Key.accuracy(tier_key(tier), tier_key(tier)) for tier in TIERS]
_BITS = [Key.bits_per_byte(tier_key(tier) + BPB, tier_key(tier)) for tier in TIERS]
KEYS = [
    Key.accuracy(LADDER, headline=True, featured=True),
    Key.bits_per_byte(LADDER + BPB, headline=True, featured=True),
    Key(
        RELIABLE_TIER,
        bounds=(0, len(TIERS)),
        digits=0,
        headline=True,
        featured=True,
        stoppable=False,
    ),
    *_SUCCESS,
    *_BITS,
    *(
        Key.accuracy(_FAILED + why, lower_is_better=True, diagnostic=True, stoppable=False)
        for why in Failure
    ),
]


def score_ladder(records: Sequence[ItemRecord]) -> dict[str, Score]:
    scores = score_means({LADDER: _SUCCESS, LADDER + BPB: _BITS}, records)
    tiers = score_keys((key for pair in zip(_SUCCESS, _BITS, strict=True) for key in pair), records)
    played = [record for record in records if "correct" in record.metrics]

    def tally(value: float) -> Score:
        scored, total = len(played), len(records)
        return Score(value, None, None, scored, total, row_share=scored / total)

    if (tier := _reliable_tier(tiers)) is not None:
        scores[RELIABLE_TIER] = tally(float(tier))
    failures = Counter(record.failure for record in played)
    scores |= tiers
    if played:
        scores |= {_FAILED + why: tally(100 * failures[why] / len(played)) for why in Failure}
    return scores


def tier_table(scores: Mapping[str, Score]) -> SuiteTable:
    def cells(name: str, like: Key) -> list[str]:
        if (score := scores.get(name)) is None:
            return ["", ""]
        bounds = [like.format(end) for end in (score.low, score.high) if end is not None]
        return [like.format(score.value), " to ".join(bounds)]

    names = {tier_key(tier): f"{tier}: {TIERS[tier].asks}" for tier in TIERS}
    fitting = sum(key + BPB in scores for key in names)
    rows = []
    for key, name in (names | {LADDER: f"mean of {fitting} tiers"}).items():
        episodes = f"{scores[key + BPB].scored:,}" if key + BPB in scores else "none fit"
        rows.append([name, *cells(key, _SUCCESS[0]), *cells(key + BPB, _BITS[0]), episodes])
    remarks = []
    if LADDER in scores:
        reliable = scores.get(RELIABLE_TIER)
        highest = (int(reliable.value) or "none") if reliable else "too few were played to tell"
        remarks.append(f"Highest tier reliably passed: {highest}.")
    failures = [
        f"{score.value:.1f}% {key.removeprefix(_FAILED).replace('_', ' ')}"
        for key, score in sorted(scores.items(), key=lambda entry: -entry[1].value)
        if key.startswith(_FAILED) and score.value
    ]
    if failures:
        remarks.append(f"Failures, as shares of all episodes: {', '.join(failures)}.")
    headings = [LADDER, "success", "95% interval", "bpb", "95% interval", "episodes"]
    return SuiteTable(headings, rows, remarks)


def _reliable_tier(scores: Mapping[str, Score]) -> int | None:
    """The last of an unbroken run of passed tiers. None if it ends for want of episodes."""
    for tier in TIERS:
        score = scores.get(tier_key(tier))
        if score is None or score.scored < FEWEST_EPISODES:
            return None
        if round(score.value, 6) <= _RELIABLE_ABOVE:
            return tier - 1
    return len(TIERS)

"""An evaluation's ladder scores, as a table with a row for each tier."""

from collections.abc import Iterator, Mapping

from aptbench_callback.store.results import Score
from aptbench_callback.suites.keys import BPB, FAILURE_PREFIX, LADDER, RELIABLE_TIER, tier_key
from aptbench_callback.suites.ladder.tiers import TIERS
from aptbench_callback.trackers.console import number, score_details

DISCLAIMER = "The ladder's tasks and scores are neither APTBench's nor AgentFloor's."
COLUMNS = ("success", "95% interval", "bpb", "95% interval", "episodes")


def rows(scores: Mapping[str, Score]) -> Iterator[list[str]]:
    """Each begins with its name."""

    def cells(key: str) -> list[str]:
        score = scores.get(key)
        return [number(key, score.value), score_details(key, score)[0]] if score else ["", ""]

    names = {tier_key(tier): f"{tier}: {TIERS[tier].asks}" for tier in TIERS}
    fitting = sum(key + BPB in scores for key in names)
    for key, name in (names | {LADDER: f"mean of {fitting} tiers"}).items():
        bpb = scores.get(key + BPB)
        yield [name, *cells(key), *cells(key + BPB), f"{bpb.scored:,}" if bpb else "none fit"]


def remarks(scores: Mapping[str, Score]) -> Iterator[str]:
    if LADDER in scores:
        reliable = scores.get(RELIABLE_TIER)
        highest = (int(reliable.value) or "none") if reliable else "too few were played to tell"
        yield f"Highest tier reliably passed: {highest}."
    failures = [
        f"{score.value:.1f}% {key.removeprefix(FAILURE_PREFIX).replace('_', ' ')}"
        for key, score in sorted(scores.items(), key=lambda entry: -entry[1].value)
        if key.startswith(FAILURE_PREFIX) and score.value
    ]
    if failures:
        yield f"Failures, as shares of all episodes: {', '.join(failures)}."
    yield DISCLAIMER

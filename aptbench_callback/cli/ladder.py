"""What `aptbench ladder` prints."""

from collections.abc import Iterator, Sequence
from typing import Any

from aptbench_callback.cli.evaluations import print_scores
from aptbench_callback.cli.output import print_json, print_table
from aptbench_callback.store.results import Evaluation, ItemRecord
from aptbench_callback.suites.keys import BPB, RELIABLE_TIER, tier_key
from aptbench_callback.suites.ladder.episode import Failure
from aptbench_callback.suites.ladder.tiers import TIERS


def print_tiers(evaluation: Evaluation, items: Sequence[ItemRecord], as_json: bool) -> None:
    lines = list(_tier_lines(evaluation, items))
    if as_json:
        for line in lines:
            print_json(line)
        return
    print_scores(evaluation)
    if played := [line for line in lines if line["episodes"]]:
        print()
        print_table(
            ["episodes that failed", *(f"tier {line['tier']}" for line in played)],
            [
                [why.replace("_", " "), *(str(line["failures"][why]) for line in played)]
                for why in played[0]["failures"]
            ],
        )


def _tier_lines(evaluation: Evaluation, items: Sequence[ItemRecord]) -> Iterator[dict[str, Any]]:
    reliable = evaluation.scores.get(RELIABLE_TIER)
    for tier in TIERS:
        key = tier_key(tier)
        success, bpb = evaluation.scores.get(key), evaluation.scores.get(key + BPB)
        own = [item for item in items if item.task == key]
        yield {
            "tier": tier,
            "episodes": success.scored if success else 0,
            "success": success and success.value,
            "low": success and success.low,
            "high": success and success.high,
            "bpb": bpb and bpb.value,
            "failures": {why.value: sum(item.failure == why for item in own) for why in Failure},
            "skipped": own[0].skips.get("accuracy"),
            "reliable_tier": reliable and int(reliable.value),
        }

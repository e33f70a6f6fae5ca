"""A few items to read, the same ones in every run and at every step."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import ItemRecord


def sample(records: Sequence[ItemRecord], count: int) -> list[ItemRecord]:
    """From each task in turn, and never by how the model did."""
    by_task = defaultdict(list)
    for record in sorted(records, key=lambda record: short_hash(f"{record.task}:{record.row}")):
        if record.metrics and (record.gold is not None or record.output is not None):
            by_task[record.task].append(record)
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_task.values())))
    return sorted(list(in_turn)[:count], key=lambda record: (record.task, record.row))


def bits_per_byte(record: ItemRecord) -> float | None:
    metrics = record.metrics
    return metrics["gold_bits"] / metrics["gold_bytes"] if "gold_bits" in metrics else None


def correct(record: ItemRecord) -> bool | None:
    return bool(record.metrics["correct"]) if "correct" in record.metrics else None

"""Gives training the probes of a plan's items, and marks those that its ranks have seen."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from aptbench_callback.base.errors import UsageError
from aptbench_callback.evaluation.plan import EvalPlan
from aptbench_callback.items.probes import NEVER, Probes, TokenGrams
from aptbench_callback.store.leak_findings import (
    findings_file,
    probes_file,
    read_arrays,
    write_arrays,
)
from aptbench_callback.store.lineage import ancestry
from aptbench_callback.store.results import LEAKED, Evaluation, ItemRecord, Score
from aptbench_callback.store.run_folder import RunFolder


class LeakMarker:
    def __init__(self, run: RunFolder, plan: EvalPlan) -> None:
        self._run, self._grams = run, TokenGrams(plan.tokenizer)
        texts = [text for suite in plan.suites for text in suite.texts()]
        self._probes, self._items = Probes(texts, self._grams), [text[:2] for text in texts]

    def write_probes(self, attempt: int) -> str:
        """Returns a line for the log."""
        grams, probes = self._grams, self._probes
        if not (path := probes_file(self._run, attempt)).exists():  # a restart changes nothing
            write_arrays(path, table=grams.table, weights=grams.weights, hashes=probes.hashes)
        return (
            f"Training batches are checked for {len(dict(probes.parts)):,} items. "
            f"{probes.too_short:,} more have too little text of their own to look for."
        )

    def mark(self, evaluation: Evaluation, records: Sequence[ItemRecord]) -> None:
        """By the launches that led to these weights, each up to its last step that did."""
        steps, checked = np.full(len(self._probes.hashes), NEVER), 0
        history = ancestry(self._run.attempts(), evaluation.attempt, evaluation.step)
        for attempt, last in history.items():
            with suppress(UsageError):  # its steps then count as unchecked
                checked += self._add_findings(attempt, last, steps)
        first = {
            self._items[index]: step for index, step in self._probes.first_steps(steps).items()
        }
        if unchecked := evaluation.step - checked:
            evaluation.remarks.append(
                f"{unchecked:,} of {evaluation.step:,} steps were not checked for leaks."
            )
            evaluation.health["unchecked_steps"] = unchecked
        if unchecked and not (checked or first):
            return
        scored = [record for record in records if record.metrics]
        for record in scored:
            step = first.get((record.task, record.row))
            record.metrics |= {LEAKED: 1, "leaked_at": step} if step else {LEAKED: 0}
        count, total = sum(record.metrics[LEAKED] for record in scored), len(scored)
        evaluation.scores[LEAKED] = Score(100 * count / total, None, None, total, total, 1)
        if count:
            evaluation.remarks.append(
                f"Scored items have leaked into training, from step {min(first.values()):,}. "
                "The logged scores still hold them. Verdicts and stop rules leave them out."
            )

    def _add_findings(self, attempt: int, last: int, steps: np.ndarray) -> int:
        """Returns the number of its steps that every rank checked for all of our probes."""
        theirs = read_arrays(probes_file(self._run, attempt))["hashes"]
        ours, counts, world = self._probes.hashes, list[int](), 1
        while len(counts) < world:
            counts.append(0)
            with suppress(UsageError):
                found = read_arrays(findings_file(self._run, attempt, len(counts) - 1))
                kept, world = found["steps"] <= last, found["world"]
                _, slots, own = np.intersect1d(ours, theirs[found["slots"][kept]], True, True)
                steps[slots] = np.minimum(steps[slots], found["steps"][kept][own])
                counts[-1] = int(np.diff(found["checked"].reshape(-1, 2).clip(max=last)).sum())
        return min(counts) if np.isin(ours, theirs).all() else 0

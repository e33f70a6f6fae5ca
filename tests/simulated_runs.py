"""Runs whose truth is known: fixed items, noise between checkpoints, and variance between seeds."""

from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from aptbench_callback.config.settings import Settings
from aptbench_callback.items.tasks import ABILITIES, Task
from aptbench_callback.stats.curves import Curve, Mix
from aptbench_callback.store.results import Evaluation, ItemColumns, ItemRecord, Method, Score
from aptbench_callback.store.run_folder import LogRow, RunFolder, append_log
from aptbench_callback.suites.aptbench.scores import score_aggregates, score_tasks

LOOKS, EVERY = 20, 100
STEPS = [EVERY * look for look in range(1, LOOKS + 1)]
TASKS = [f"group/{ability}" for ability in ABILITIES]
CLUSTERS = np.repeat(np.arange(24), [1, 2, 3, 4] * 6)
SIZES = np.random.default_rng(0).integers(15, 60, len(CLUSTERS)).astype(float)
SCHEDULE = {"lr_scheduler_type": "cosine"}
METHOD = Method(
    fingerprint="f" * 16,
    items="official",
    note=None,
    ladder=None,
    protocol="fit",
    window=512,
    backend="transformers",
    dtype="float32",
    comparable_with_paper=False,
)


@dataclass
class World:
    """Standard deviations, in bits per byte. A shift moves every task, and a cluster's its rows."""

    draw: np.random.Generator
    seed_shift: float = 0.01
    step_shift: float = 0.01
    mix_by_cluster: float = 0.02
    seed_by_cluster: float = 0.03
    step_by_row: float = 0.03
    memory: float = 0.0  # the correlation of one checkpoint's shift with the next

    def __post_init__(self):
        self.difficulty = 1.2 + self.by_cluster(0.2)

    def by_cluster(self, spread):
        return self.draw.normal(0, spread, (len(TASKS), CLUSTERS[-1] + 1))[:, CLUSTERS]

    def mix(self, seeds, trend=None):
        """For each seed, the bits per byte by look, task and row."""
        trend = 0.5 / np.sqrt(np.arange(1, LOOKS + 1)) if trend is None else trend
        own = self.difficulty + self.by_cluster(self.mix_by_cluster)
        return [self._run(own, trend) for _ in range(seeds)]

    def _run(self, own, trend):
        shifts = self.draw.normal(0, self.step_shift, len(trend))
        for look in range(1, len(shifts)):
            shifts[look] = (
                self.memory * shifts[look - 1] + np.sqrt(1 - self.memory**2) * shifts[look]
            )
        level = own + self.draw.normal(0, self.seed_shift) + self.by_cluster(self.seed_by_cluster)
        noise = self.draw.normal(0, self.step_by_row, (len(trend), *own.shape))
        return level + (trend + shifts)[:, None, None] + noise


def overall(run):
    return (run @ SIZES / SIZES.sum()).mean(axis=-1)


_RIGHT_BELOW = 1.2
_UNSCORED = {"low": None, "high": None, "scored": 0, "total": 0}
_SCORES = {
    key + end: Score(value=0, parts=tuple(part + end for part in parts), **_UNSCORED)
    for key, parts in {"overall": TASKS, **{task: [] for task in TASKS}}.items()
    for end in ("", "_bpb")
}
_EVALUATIONS = [Evaluation(step=step, attempt=1, status="ok", scores=_SCORES) for step in STEPS]
_FOLDER = mock.Mock(path=Path("nowhere"), attempts=list)
_FOLDER.last_training().schedule = SCHEDULE


def in_memory(run, with_values=False):
    """The product's view of a run, without the files that would make simulations slow."""
    evaluations = _EVALUATIONS
    if with_values:
        evaluations = [
            e.model_copy(update={"scores": {"overall_bpb": Score(value=value, **_UNSCORED)}})
            for e, value in zip(evaluations, overall(run), strict=True)
        ]
    curve, sizes = Curve(_FOLDER, evaluations), np.tile(SIZES, len(TASKS))
    for evaluation, rates in zip(evaluations, run.reshape(len(run), -1), strict=True):
        metrics = {"gold_bits": rates * sizes, "gold_bytes": sizes}
        metrics["correct"] = (rates < _RIGHT_BELOW).astype(float)
        curve.item_scores(evaluation).loaded = ItemColumns(_INDEX, metrics)
    return curve


def mixes_in_memory(mixes):
    return [Mix(str(name), [*map(in_memory, seeds)]) for name, seeds in enumerate(mixes)]


def on_disk(
    folder,
    run,
    *,
    steps=STEPS,
    tokens_per_step=10,
    edit=None,
    schedule=SCHEDULE,
    mix=None,
    **method,
):
    """A real run folder. `edit` may change each record, or return False to leave it out."""
    folder = RunFolder(folder)
    attempt = folder.begin_attempt(Settings(mix=mix), 512, start_step=0, schedule=schedule).number
    about = {"domain": "swe", "answer": "command", "template": "", "rows": "", "fields": {}}
    tasks = [Task(name=t, ability=a, **about) for t, a in zip(TASKS, ABILITIES, strict=True)]
    totals = dict.fromkeys(TASKS, len(SIZES))
    for step, look in zip(steps, run, strict=False):
        records = [r for r in _records(look) if edit is None or edit(r) is not False]
        evaluation = Evaluation(
            step=step,
            attempt=attempt,
            tokens=tokens_per_step and step * tokens_per_step,
            status="ok",
            method=METHOD.model_copy(update=method),
            scores=score_aggregates(records, totals, tasks) | score_tasks(records, totals),
        )
        folder.write(evaluation, records)
        row = LogRow(step=step, tokens=evaluation.tokens, loss=2 * overall(look))
        append_log(folder, attempt, [row])
    return folder.path


def _records(look):
    for task, rates in zip(TASKS, look, strict=True):
        for row, (cluster, rate, size) in enumerate(zip(CLUSTERS, rates, SIZES, strict=True)):
            yield ItemRecord(
                suite="aptbench",
                task=task,
                row=row,
                cluster=f"{task}{cluster}",
                prompt_hash=f"{task}{row}",
                prompt_tokens=100 * row,
                gold="make",
                output="make\n",
                prediction="make",
                metrics={
                    "gold_bits": rate * size,
                    "gold_bytes": size,
                    "correct": rate < _RIGHT_BELOW,
                },
            )


_INDEX = ItemColumns.of(list(_records(np.ones((len(TASKS), len(SIZES)))))).index

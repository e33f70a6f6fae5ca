"""The stored outcome of a launch, of an evaluation, and of each item."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from aptbench_callback.records.stored import Stored


class Attempt(Stored):
    """One launch of the job, or of a command that adds results."""

    number: int
    # The step that training started from. It rolls back what earlier attempts did after it.
    start_step: int | None
    window: int
    settings: dict[str, Any]
    versions: dict[str, str]
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))

    def rolls_back(self, attempt: int, step: int) -> bool:
        if self.start_step is None or attempt >= self.number:
            return False
        return self.start_step == 0 or step > self.start_step  # a new start has new weights


class ItemRecord(BaseModel):
    suite: str
    task: str
    row: int
    cluster: str
    prompt_hash: str | None = None
    shots: int | None = None
    gold: str | None = None
    output: str | None = None
    prediction: str | None = None
    metrics: dict[str, float] = {}
    skips: dict[str, str] = {}  # why a metric is absent


class Score(BaseModel):
    value: float
    low: float | None  # the 95% interval; none with a single cluster
    high: float | None
    scored: int  # rows
    total: int  # rows in the tasks that were scored
    chance: float | None = None
    parts: list[str] = []  # for an aggregate: the keys that it is the mean of
    missing: list[str] = []  # and those that it lacks

    @property
    def at_chance(self) -> bool:
        return self.chance is not None and (self.low is None or self.low <= self.chance)


class Method(BaseModel):
    """How the scores of an evaluation were made."""

    fingerprint: str
    items: str
    note: str | None
    protocol: str
    window: int
    backend: str
    dtype: str
    comparable_with_paper: bool

    def describe(self) -> str:
        return (
            f"{self.items} items, {self.protocol} protocol, {self.window:,}-token window, "
            f"{self.backend} in {self.dtype}"
        )


class Checkpoint(BaseModel):
    """Which weights an evaluation is about."""

    step: int
    attempt: int
    tokens: int | None = None
    source: str | None = None  # a saved model's path or name; none for a training snapshot

    @property
    def name(self) -> str:
        return f"step-{self.step:09d}.attempt-{self.attempt}"


class Evaluation(Stored, Checkpoint):
    status: Literal["ok", "failed", "skipped"]
    reason: str | None = None
    method: Method | None = None
    # Added to each key where the fingerprint is not the run's first, so unlike curves stay apart.
    series: str = ""
    scores: dict[str, Score] = {}
    health: dict[str, float] = {}

    @classmethod
    def of(cls, checkpoint: Checkpoint, **outcome: Any) -> "Evaluation":
        return cls(**checkpoint.model_dump(), **outcome)

"""What a supervisor and its worker say to each other, as lines of JSON."""

from typing import Any, Literal

from pydantic import BaseModel


class Job(BaseModel):
    """The worker's first line of input. Each later line is the name of a snapshot to score."""

    run: str
    attempt: int  # whose tokenizer and config to use
    settings: dict[str, Any]
    window: int
    devices: list[str] | None  # None: the first visible GPU, if there is one
    only_check: bool = False  # whether to end once the live model has been checked


class Event(BaseModel):
    kind: Literal["ready", "refused", "progress", "scored", "failed", "broken"]
    message: str = ""
    warnings: list[str] = []

"""What a suite is. A suite declares its keys, and everything else reads that declaration."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.probes import Part, Text
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.scoring import Key, score_keys

__all__ = ["BPB", "UNREADABLE", "Ask", "Key", "Suite", "SuiteTable", "bits"]

BPB = "_bpb"
UNREADABLE = "unreadable"

Ask = Callable[[Sequence[Request]], list[Response]]


class SuiteTable(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    remarks: list[str]


class Suite(ABC):
    """A set of questions. The class describes it, and an instance is prepared once a run."""

    name: ClassVar[str]  # also the JSON field that holds its fingerprint
    order: ClassVar[int] = 50  # suites run, and are shown, from the lowest
    keys: ClassVar[Sequence[Key]] = ()
    primary_keys: ClassVar[Sequence[str]] = ()  # what `compare` decides on by default
    note: ClassVar[str | None] = None  # said wherever its scores are shown

    warnings: Sequence[str] = ()

    @classmethod
    def enabled(cls, settings: Settings) -> bool:
        return cls.name in (settings.extensions or {})

    @classmethod
    def extension(cls) -> str | None:
        """Its name, if it comes from another package."""
        return None if cls.__module__.startswith(f"{__package__}.") else cls.name

    @classmethod  # noqa: B027
    def check(cls, settings: Settings) -> None:
        """Runs before training, without a tokenizer. Raises UsageError."""

    @classmethod
    def key(cls, name: str) -> Key | None:
        """Override this and `expected_keys` where the names depend on the settings."""
        return next((key for key in cls.keys if key.name == name), None)

    @classmethod
    def expected_keys(cls, settings: Settings) -> list[str]:
        return [key.name for key in cls.keys]

    @classmethod
    def table(cls, scores: Mapping[str, Score]) -> SuiteTable | None:
        """A table of its own, in place of a row for each of its keys."""
        return None

    @classmethod
    def detail(cls, name: str, scores: Mapping[str, Score]) -> str:
        """A few words beside this key in the training log."""
        return ""

    @abstractmethod
    def __init__(self, tokenizer: Any, settings: Settings, max_context: int): ...

    @abstractmethod
    def identity(self) -> Iterator[bytes]:
        """All that its scores depend on, apart from the weights. Its fingerprint hashes this."""

    @abstractmethod
    def requests(self) -> list[Request]:
        """Those that are known before any response."""

    @abstractmethod
    def run(self, ask: Ask) -> list[ItemRecord]: ...

    def scores(self, records: Sequence[ItemRecord]) -> dict[str, Score]:
        return score_keys(self.keys, records)

    @classmethod
    def task_of(cls, name: str) -> str:
        """Which of its `tasks` holds the records and keys whose `task` is this name."""
        return cls.name

    def tasks(self) -> list[str]:
        """The parts that can be scored apart, and so be added to a run later."""
        return [self.name]

    def only(self, tasks: Collection[str]) -> Self:
        """The suite as it would be with just these of its tasks, of which there is at least one."""
        return self

    def rescore(self, records: Sequence[ItemRecord], scores: dict[str, Score]) -> dict[str, Score]:
        """All its scores, where tasks were scored apart and gave these records and scores."""
        return self.scores(records)

    def lacks(self, task: str, records: Sequence[ItemRecord]) -> bool:
        """Whether these records, though of the task's fingerprint, lack something that it asks."""
        return False

    def summary(self) -> str:
        """What it scores, as a clause for the log."""
        return f"{self.name} has {len(self.requests()):,} prompts"

    def questions(self) -> dict[str, dict[int, str]]:
        """What reports show beside each answer, by task and row."""
        return {}

    def texts(self) -> Iterator[Text]:
        """What the leak check looks for."""
        for task, questions in self.questions().items():
            yield from (Text(task, row, text, [Part([text])]) for row, text in questions.items())

    def method_fields(self) -> dict[str, Any]:
        """The fields of `Method` that this suite decides."""
        return {}


def bits(logprobs: Sequence[float]) -> float:
    return -math.fsum(logprobs) / math.log(2)

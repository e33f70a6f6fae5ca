import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.store.results import ItemRecord, Score

Ask = Callable[[Sequence[Request]], list[Response]]


class Suite(Protocol):
    """A set of questions, prepared once a run."""

    def identity(self) -> Iterator[bytes]:
        """All that its scores depend on, apart from the weights."""

    def requests(self) -> list[Request]:
        """Those that are known before any response."""

    def run(self, ask: Ask) -> list[ItemRecord]: ...

    def scores(self, records: Sequence[ItemRecord]) -> dict[str, Score]: ...


def bits(logprobs: Sequence[float]) -> float:
    return -math.fsum(logprobs) / math.log(2)

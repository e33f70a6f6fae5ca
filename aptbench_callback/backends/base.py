"""What suites ask of a backend."""

import random
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# An array, because whole-benchmark prompts would take gigabytes as lists.
if TYPE_CHECKING:
    from aptbench_callback.weights.model_weights import Weights

    Tokens = array[int]
else:
    Tokens = array


def as_tokens(ids: Iterable[int]) -> Tokens:
    return array("i", ids)


@dataclass(frozen=True)
class Stop:
    """Generation ends after one of `tokens`, if `settled` holds for all that was generated."""

    tokens: frozenset[int]
    settled: Callable[[Sequence[int]], bool]

    def reached(self, generated: Sequence[int]) -> bool:
        return generated[-1] in self.tokens and self.settled(generated)


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    continuations: tuple[tuple[int, ...], ...] = ()
    max_new_tokens: int = 0
    stop: Stop | None = None

    @property
    def size(self) -> int:
        """The most tokens that answering it holds at once."""
        return len(self.prompt) + sum(map(len, self.continuations)) + self.max_new_tokens

    def wants_more(self, generated: Sequence[int]) -> bool:
        if len(generated) >= self.max_new_tokens:
            return False
        return not (generated and self.stop and self.stop.reached(generated))


@dataclass(frozen=True)
class Response:
    generated: list[int]  # greedy
    logprobs: list[list[float]]  # in nats, for each token of each continuation


class Backend(Protocol):
    name: str
    dtype: str

    def load(self, weights: "Weights", progress: Callable[[], None]) -> None:
        """Returns once these weights are shown to be live, and older caches are gone."""

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        """Yields each request's index and response, in any order, as they are finished."""

    def sleep(self) -> bool:
        """Frees the GPUs until the next `load`. False if it takes this process's exit to do so."""

    def close(self) -> None:
        """Frees the model. Safe to repeat."""


def shared_prefix(first: Tokens | NDArray[Any], second: Tokens | NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differences = (np.asarray(first)[:length] != np.asarray(second)[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def prefix_order(requests: Sequence[Request]) -> list[int]:
    """Indexes, in the order in which each prompt shares the most with the one before it."""
    return sorted(range(len(requests)), key=lambda index: requests[index].prompt.tobytes())


def added_tokens(requests: Sequence[Request]) -> dict[int, int]:
    """By index, in prefix order: each request's size, less what it shares with the one before."""
    added, previous = {}, as_tokens([])
    for index in prefix_order(requests):
        request = requests[index]
        added[index] = request.size - shared_prefix(previous, request.prompt)
        previous = request.prompt
    return added


def split_by_prefix(added: dict[int, int], replicas: int) -> list[deque[int]]:
    """Cuts the prefix order into runs of equal cost, so only a cut recomputes a shared prefix."""
    queues: list[deque[int]] = [deque() for _ in range(replicas)]
    total, before = sum(added.values()) + 1, 0
    for index, tokens in added.items():
        queues[(before + tokens // 2) * replicas // total].append(index)
        before += tokens
    return queues


class Tolerance(NamedTuple):
    """Mean differences, in nats a token, that rounding alone can make."""

    same_engine: float
    other_engine: float


TOLERANCE = {"float32": Tolerance(1e-4, 1e-2), "bfloat16": Tolerance(0.1, 0.5)}


def probe_requests(vocabulary: int, max_context: int) -> list[Request]:
    """The prompts share a prefix of more than a cache block, so that a stale cache shows too."""
    draw = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(
            draw.randrange(vocabulary) for _ in range(max(1, min(count, max_context // 3)))
        )

    shared = tokens(40)
    return [Request(as_tokens(shared + tokens(4)), (tokens(16),)) for _ in range(2)]


def distance(first: Sequence[Response], second: Sequence[Response]) -> float:
    return fmean(
        abs(a - b)
        for one, other in zip(first, second, strict=True)
        for a, b in zip(one.logprobs[0], other.logprobs[0], strict=True)
    )

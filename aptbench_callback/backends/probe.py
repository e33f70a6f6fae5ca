"""Fixed requests whose log-probabilities tell one set of weights, or one engine, from another."""

import random
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from aptbench_callback.backends.base import Request, Response, as_tokens


class Tolerance(NamedTuple):
    """Mean differences, in nats a token, that rounding alone can make."""

    same_engine: float
    other_engine: float


TOLERANCE = {"float32": Tolerance(1e-4, 1e-2), "bfloat16": Tolerance(0.1, 0.5)}


def probe_requests(vocabulary: int, window: int) -> list[Request]:
    """The prompts share a prefix of more than a cache block, so that a stale cache shows too."""
    draw = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(draw.randrange(vocabulary) for _ in range(max(1, min(count, window // 3))))

    shared = tokens(40)
    return [Request(as_tokens(shared + tokens(4)), (tokens(16),)) for _ in range(2)]


def next_token_request(vocabulary: int) -> Request:
    """A sample of the vocabulary after two tokens, which is one very short forward pass."""
    tokens = random.Random(0).choices(range(vocabulary), k=66)
    return Request(as_tokens(tokens[:2]), tuple((token,) for token in tokens[2:]))


def distance(first: Sequence[Response], second: Sequence[Response]) -> float:
    return fmean(
        abs(a - b)
        for one, other in zip(first, second, strict=True)
        for a, b in zip(one.logprobs[0], other.logprobs[0], strict=True)
    )

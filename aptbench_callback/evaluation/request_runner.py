"""Puts the suites' requests to the backend, and counts how far one evaluation has come."""

import math
from collections.abc import Sequence

from aptbench_callback.backends.base import Backend, Request, Response, added_tokens
from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.base.log import OnProgress
from aptbench_callback.evaluation.response_cache import ResponseCache
from aptbench_callback.store.results import ItemRecord
from aptbench_callback.suites.base import Suite

# Tokens done, and known so far. The second grows where a suite's requests follow from responses.


class RequestRunner:
    def __init__(self, backend: Backend, progress: OnProgress, cache: ResponseCache | None) -> None:
        self._backend, self._progress, self._cache = backend, progress, cache
        self._done = self._in_later_suites = 0
        self._last_asked: list[Request] = []

    def run(self, suites: Sequence[Suite]) -> list[list[ItemRecord]]:
        known = [
            sum(added_tokens([r for r in suite.requests() if not self._cached(r)]).values())
            for suite in suites[1:]
        ]
        records = []
        for number, suite in enumerate(suites):
            self._in_later_suites, self._last_asked = sum(known[number:]), []
            records.append(suite.run(self._ask))
        return records

    def _ask(self, requests: Sequence[Request]) -> list[Response]:
        responses = {i: found for i, r in enumerate(requests) if (found := self._cached(r))}
        indexes = [index for index in range(len(requests)) if index not in responses]
        asked = [requests[index] for index in indexes]
        # Backends still hold the last call's prompts, which these may continue.
        weights = added_tokens([*self._last_asked, *asked])
        tokens = [weights[len(self._last_asked) + place] for place in range(len(asked))]
        total = self._done + sum(tokens) + self._in_later_suites
        self._last_asked = asked
        if asked:
            self._progress(self._done, total)
        for place, response in self._backend.run(asked):
            if not all(math.isfinite(value) for row in response.logprobs for value in row):
                raise EvaluationError("The model's output holds NaN or infinity.")
            responses[indexes[place]] = response
            if self._cache is not None:
                self._cache.add(asked[place], response)
            self._done += tokens[place]
            self._progress(self._done, total)
        return [responses[index] for index in range(len(requests))]

    def _cached(self, request: Request) -> Response | None:
        return None if self._cache is None else self._cache.find(request)

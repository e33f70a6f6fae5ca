"""Puts the suites' requests to the backend, and counts how far one evaluation has come."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from aptbench_callback.backends.base import Backend, Request, Response, added_tokens
from aptbench_callback.base.entry_points import guarded
from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.base.files import Stored
from aptbench_callback.base.log import OnProgress
from aptbench_callback.evaluation.earlier_results import ScoredTask
from aptbench_callback.suites.base import Suite

_MODEL_FILES = ("config.json", "*.safetensors", "*.safetensors.index.json", "*.py")


class _Line(Stored):
    request: str
    generated: list[int]
    logprobs: list[list[float]]


class ResponseCache:
    """One file for each checkpoint and way of scoring, so that no others' answers are read."""

    def __init__(self, folder: Path, checkpoint: Path, method: Iterable[object]) -> None:
        about = ascii([_Line.model_fields["format"].default, _stamps(checkpoint), *method])
        self._path = folder / f"{hashlib.sha256(about.encode()).hexdigest()[:32]}.jsonl"
        self._earlier: dict[str, Response] = {}
        folder.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b")
        self._file.seek(0)
        for text in self._file:
            with suppress(ValidationError):  # cut short by a kill, and so asked again
                line = _Line.model_validate_json(text)
                self._earlier[line.request] = Response(line.generated, line.logprobs)
            if not text.endswith(b"\n"):
                self._file.write(b"\n")

    def __len__(self) -> int:
        return len(self._earlier)

    def find(self, request: Request) -> Response | None:
        return self._earlier.get(_digest(request)) if self._earlier else None

    def add(self, request: Request, response: Response) -> None:
        line = _Line(request=_digest(request), **vars(response))
        self._file.write(line.model_dump_json().encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


def _stamps(checkpoint: Path) -> list[tuple[str, int, int, int]]:
    """Hashing large weights takes minutes. Any write moves ctime, which cannot be set back."""
    files = sorted(file for pattern in _MODEL_FILES for file in checkpoint.glob(pattern))
    return [
        (str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for file, stat in zip(files, map(Path.stat, files), strict=True)
    ]


def _digest(request: Request) -> str:
    stop = request.stop and hash(request.stop.tokens)  # of integers, so equal in every process
    asked = ascii((request.continuations, request.max_new_tokens, stop)).encode()
    return hashlib.sha256(asked + request.prompt.tobytes()).hexdigest()[:32]


class RequestRunner:
    def __init__(self, backend: Backend, progress: OnProgress, cache: ResponseCache | None) -> None:
        self._backend, self._progress, self._cache = backend, progress, cache
        self._done = self._in_later_suites = 0
        self._last_asked: list[Request] = []

    def run(self, suites: Sequence[Suite]) -> dict[str, ScoredTask]:
        known = [
            sum(added_tokens([r for r in suite.requests() if not self._cached(r)]).values())
            for suite in suites[1:]
        ]
        scored = {}
        for number, suite in enumerate(suites):
            self._in_later_suites, self._last_asked = sum(known[number:]), []
            with guarded(suite.extension()):
                records = suite.run(self._ask)
                scored[suite.name] = ScoredTask(records, suite.scores(records))
        return scored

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

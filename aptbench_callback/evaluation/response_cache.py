"""The answers of an evaluation so far, from which an interrupted `eval` continues."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.store.versioned import Stored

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

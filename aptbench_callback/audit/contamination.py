"""Finds items and agent runs in training text, with memory that does not grow with the text."""

import bz2
import gzip
import json
import lzma
import re
import string
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aptbench_callback.audit.checks import question_fields
from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import MIB, files_under
from aptbench_callback.items.tasks import Item
from aptbench_callback.trajectories.trajectory import Transcript

STANDARD_INPUT = Path("-")
_PROBE = 24  # bytes of letters and digits: about five words, or eight Chinese characters
_PROBES_A_FIELD = 32
_FOUND_SHARE = 0.7
_PASSAGE = 4000  # bytes of an agent's text that are looked for together
_LONG_TASK = 8  # probes. A shorter task may be a greeting that many conversations open with
# An item's probes must lie in one stretch, as a large corpus holds most short phrases somewhere.
_STRETCH, _OVERLAP = 2 * MIB, MIB // 2
_BLOCK = 1 << 16  # hashed at once, to stay in the processor's cache
_SIEVE_BITS = 24
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], dtype=np.uint64)

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNICODE_ESCAPES = re.compile(rb"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*")
_SPACE_ESCAPE = re.compile(rb"\\[nrt]")
_BACKSLASHES = re.compile(rb"\\\\+")
_PUNCTUATION = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())

Hashes = NDArray[np.uint64]
# The parts of an item or a run, each with what to call it. To find one is to find the whole.
Probes = list[tuple[str, Hashes]]


class CorpusSearch:
    def __init__(self, targets: Sequence[Probes]) -> None:
        parts = [(index, *part) for index, target in enumerate(targets) for part in target]
        self._parts = [(index, name) for index, name, _ in parts]
        probes = [hashes for _, _, hashes in parts]
        self._sizes = np.array([len(own) for own in probes])
        self._owners = np.repeat(np.arange(len(probes)), self._sizes)
        self._hashes, self._slots = np.unique(np.concatenate(probes), return_inverse=True)
        self._sieve = np.zeros(1 << _SIEVE_BITS, dtype=bool)
        self._sieve[_sieve_index(self._hashes)] = True
        self.too_short = sum(not any(len(hashes) for _, hashes in own) for own in targets)
        self.found: dict[int, str] = {}  # by index among the targets: where
        self.bytes_read = 0

    def read(self, path: Path) -> None:
        tail, offset = b"", 0
        for chunk in _chunks(path):
            for index in self._parts_in(_letters(tail + chunk)):
                target, name = self._parts[index]
                self.found.setdefault(target, f"{name}{path}, after byte {offset - len(tail):,}")
            tail, offset = chunk[-_OVERLAP:], offset + len(chunk)
        self.bytes_read += offset

    def _parts_in(self, text: bytes) -> list[int]:
        seen = np.zeros(len(self._hashes), dtype=bool)
        for start in range(0, len(text), _BLOCK):
            hashes = _hash_windows(text[start : start + _BLOCK + _PROBE - 1])
            hashes = hashes[self._sieve[_sieve_index(hashes)]]
            slots = np.searchsorted(self._hashes, hashes).clip(max=len(seen) - 1)
            seen[slots[self._hashes[slots] == hashes]] = True
        hits = np.bincount(self._owners[seen[self._slots]], minlength=len(self._sizes))
        return np.flatnonzero((hits > 0) & (hits >= _FOUND_SHARE * self._sizes)).tolist()


def corpus_files(paths: Sequence[Path]) -> list[Path]:
    files = [f for path in paths for f in ([path] if path == STANDARD_INPUT else files_under(path))]
    for file in set(files) - {STANDARD_INPUT}:
        next(_chunks(file), None)  # refuses a stray binary now, and not hours into the search
    return files


def _chunks(path: Path) -> Iterator[bytes]:
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with (
            nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else opener(path, "rb") as file
        ):
            chunk = file.read(_STRETCH)
            # Finding nothing in a file that cannot be read would pass for a clean corpus.
            if not _is_text(chunk[:_BLOCK]):
                raise UsageError(
                    f"corpus: {path} is not UTF-8 text. Plain, .gz, .bz2 and .xz files are read; "
                    "pipe any other into `--corpus -`."
                )
            while chunk:
                yield chunk
                chunk = file.read(_STRETCH)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"corpus: cannot read {path}: {error}.") from error


def _is_text(sample: bytes) -> bool:
    text = sample.decode(errors="replace")
    return text.count("\0") + text.count("\ufffd") <= len(text) / 50


def _letters(text: bytes) -> bytes:
    """The same for a text however it is wrapped, punctuated, capitalised or escaped as JSON."""
    text = _SPACE_ESCAPE.sub(b"", _BACKSLASHES.sub(rb"\\", text))
    text = _UNICODE_ESCAPES.sub(lambda f: json.loads(b'"%s"' % f[0]).encode(errors="ignore"), text)
    return text.translate(_LOWER_CASE, _PUNCTUATION)


def item_probes(item: Item) -> Probes:
    """The item whole, with its answers where it is short; and its question, as a source has it."""
    whole, question = _spread_windows(question_fields(item)), _spread_windows([item.question or ""])
    if len(whole) < 3:
        whole = _spread_windows([*item.values.values(), item.gold])
    return [("", whole), ("its question, in ", question if len(question) >= 3 else question[:0])]


def run_probes(run: Transcript) -> Probes:
    """Passages of the agent's text, since a corpus may hold only part of a run; and the task."""
    texts = (_letters(text.encode(errors="ignore")) for text in run.agent_texts())
    written, task = np.concatenate(list(map(_hash_windows, texts))), _spread_windows([run.task])
    passages = np.array_split(written, len(written) // _PASSAGE or 1)
    return [
        *(("the agent's text, in ", np.unique(_spread(passage))) for passage in passages),
        ("its task, in ", task if len(task) >= _LONG_TASK else task[:0]),
    ]


def _spread_windows(texts: Sequence[str]) -> Hashes:
    windows = [_hash_windows(_letters(text.encode(errors="ignore"))) for text in ("", *texts)]
    return np.unique(np.concatenate(list(map(_spread, windows))))


def _spread(hashes: Hashes) -> Hashes:
    count = min(_PROBES_A_FIELD, len(hashes) // _PROBE + 2) if len(hashes) else 0
    return hashes[np.linspace(0, len(hashes) - 1, count).astype(int)]


def _hash_windows(text: bytes) -> Hashes:
    """A hash of the probe-sized window at each position."""
    count = max(0, len(text) - _PROBE + 1)
    hashes = np.zeros(count, dtype=np.uint64)
    for word, mixer in enumerate(_MIXERS if count else ()):
        hashes ^= np.ndarray(count, "<u8", text, offset=8 * word, strides=(1,))
        hashes *= mixer
        hashes ^= hashes >> np.uint64(32)
    return hashes


def _sieve_index(hashes: Hashes) -> NDArray[np.int64]:
    return (hashes >> np.uint64(64 - _SIEVE_BITS)).view(np.int64)

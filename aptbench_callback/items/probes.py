"""Hashed n-grams of scored text, by which an item is recognised in training data.

Only letters and digits count, in lower case, so a text is found however it is wrapped or
punctuated. An n-gram that two clusters share, or that a shot holds, is never a probe.
"""

import json
import re
import string
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from aptbench_callback.items.tasks import short_hash

BREAK = "\0"  # between pieces of a field, which need not lie side by side in a corpus
NEVER = np.iinfo(np.int32).max  # the step of a probe that was not seen
_PROBES_A_FIELD, _FOUND_SHARE = 32, 0.6
_LONGEST_FIELD = 4000  # characters: of a longer one, both ends are looked for
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], dtype=np.uint64)
_UNICODE_ESCAPES = re.compile(rb"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*")
_SPACE_ESCAPE, _BACKSLASHES = re.compile(rb"\\[nrt]"), re.compile(rb"\\\\+")
_PUNCTUATION = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_LICENCE = re.compile(r"(?i)\blicen[cs]e|copyright|warrant(y|ies)\b|hereby granted|redistribution")
_SAMPLE = "Read the failing test, then fix parse_config in src/loader.py and run pytest again."

Hashes = NDArray[np.int64]


class Part(NamedTuple):
    """Found once most of its probes are seen. Each field weighs the same, however long."""

    fields: Sequence[str]
    least: float = 1  # n-gram lengths of text, without which a match could be chance
    label: str = ""
    needs_all: bool = False  # or else a field with no text of its own is passed over


class Text(NamedTuple):
    """To find any of its parts is to find the item. With no task, it is text that marks nothing."""

    task: str
    row: int
    cluster: str
    parts: Sequence[Part]


class Grams(Protocol):
    n: int

    def spellings(self, text: str) -> list[str]: ...

    def of_texts(self, texts: list[str]) -> list[Hashes]: ...


class LetterGrams:
    n = 24  # bytes: about five words, or eight Chinese characters

    def spellings(self, text: str) -> list[str]:
        return [text]

    def of_texts(self, texts: list[str]) -> list[Hashes]:
        return [self.hashes(self.symbols(text.encode(errors="ignore"))) for text in texts]

    def symbols(self, text: bytes) -> bytes:
        """Also the same where the text is escaped as JSON."""
        text = _SPACE_ESCAPE.sub(b"", _BACKSLASHES.sub(rb"\\", text))
        text = _UNICODE_ESCAPES.sub(
            lambda found: json.loads(b'"%s"' % found[0]).encode(errors="ignore"), text
        )
        return text.translate(_LOWER_CASE, _PUNCTUATION)

    def hashes(self, letters: bytes) -> Hashes:
        hashes = np.zeros(count := max(0, len(letters) - self.n + 1), dtype=np.uint64)
        for word, mixer in enumerate(_MIXERS if count else ()):
            hashes ^= np.ndarray(count, "<u8", letters, offset=8 * word, strides=(1,))
            hashes *= mixer
            hashes ^= hashes >> np.uint64(32)
        return hashes.view(np.int64)


class TokenGrams:
    """Each token stands for a hash of its letters, and one with none is passed over."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        spelled = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        letters = [text.encode().translate(_LOWER_CASE, _PUNCTUATION).decode() for text in spelled]
        for token in tokenizer.all_special_ids:
            letters[token] = ""
        # A part of a character decodes as any other does, so its id tells it apart.
        names = (f"{token}!" if "\ufffd" in own else own for token, own in enumerate(letters))
        codes = [int(short_hash(name), 16) if name else 0 for name in names]
        self.table = np.array([*codes, 0], np.uint64).view(np.int64)  # the last for any other id
        self._sizes = np.array([len(own.replace("\ufffd", "?").encode()) for own in letters])
        sample = self._sizes[self._encode([_SAMPLE])[0]]
        self.n = max(2, round(32 / sample[sample > 0].mean()))
        self.weights = _MIXERS[:1].repeat(self.n).cumprod().view(np.int64)

    def spellings(self, text: str) -> list[str]:
        """Escapes change the tokens around them."""
        escaped = BREAK.join(json.dumps(piece)[1:-1] for piece in text.split(BREAK))
        return [text, escaped, re.sub(r"\\[nt]", "\n", text)]

    def of_texts(self, texts: list[str]) -> list[Hashes]:
        found = []
        for tokens in self._encode(texts):
            sizes = self._sizes[tokens]
            ends = np.concatenate([[0], sizes[sizes > 0].cumsum()])
            is_telling = ends[self.n :] - ends[: -self.n] >= 20  # bytes, unlike a row of digits
            found.append(self.hashes(self.symbols(tokens))[is_telling])
        return found

    def symbols(self, tokens: Any) -> Hashes:
        symbols = self.table.take(tokens, mode="clip")
        return symbols.compress(symbols != 0)

    def hashes(self, symbols: Hashes) -> Hashes:
        if len(symbols) < self.n:
            return symbols[:0]
        return sliding_window_view(symbols, self.n) @ self.weights

    def _encode(self, texts: list[str]) -> list[NDArray[np.int64]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [np.array(tokens, np.int64) for tokens in encoded]


class Probes:
    def __init__(self, texts: Sequence[Text], grams: Grams) -> None:
        by_cluster = defaultdict(list)
        for index, text in enumerate(texts):
            by_cluster[text.cluster].append(index)
        hashed = {c: _hash_fields([texts[i] for i in own], grams) for c, own in by_cluster.items()}
        common = _in_several([np.concatenate([*own.values()]) for own in hashed.values()])
        self.parts: list[tuple[int, str]] = []  # the index of each one's text, and its label
        probes, weights = [np.empty(0, np.int64)], [np.empty(0)]
        for cluster, indexes in by_cluster.items():
            own = {field: h[~_is_in(common, h)] for field, h in hashed.pop(cluster).items()}
            for index in (index for index in indexes if texts[index].task):
                for part in texts[index].parts:
                    for spelling in dict.fromkeys(
                        zip(*map(grams.spellings, part.fields), strict=True)
                    ):
                        fields = [own[field] for field in spelling if len(own[field])]
                        lacks_one = part.needs_all and len(fields) < len(spelling)
                        if sum(map(len, fields)) >= part.least * grams.n and not lacks_one:
                            fields = [_spread(field, grams.n) for field in fields]
                            shares = [np.full(len(f), 1 / len(f) / len(fields)) for f in fields]
                            self.parts.append((index, part.label))
                            probes.append(np.concatenate(fields))
                            weights.append(np.concatenate(shares))
        self.hashes, self._slots = np.unique(np.concatenate(probes), return_inverse=True)
        self._weights, self._ends = np.concatenate(weights), np.cumsum([*map(len, probes)])
        self._owners = np.repeat(np.arange(len(self.parts)), np.diff(self._ends))
        self.too_short = sum(bool(text.task) for text in texts) - len(dict(self.parts))

    def found(self, seen: NDArray[np.bool_]) -> list[int]:
        """Indexes of parts. `seen` has an entry for each of `hashes`."""
        hits = seen[self._slots]
        shares = np.bincount(self._owners[hits], self._weights[hits])
        return np.flatnonzero(shares >= _FOUND_SHARE).tolist()

    def first_steps(self, steps: NDArray[Any]) -> dict[int, int]:
        """By the index of each text that was found, the step by which it was."""
        first: dict[int, int] = {}
        for part in self.found(steps < NEVER):
            span = slice(*self._ends[part : part + 2])
            order = (own := steps[self._slots[span]]).argsort()
            step = int(
                own[order[self._weights[span][order].cumsum().searchsorted(_FOUND_SHARE - 1e-9)]]
            )
            first[self.parts[part][0]] = min(step, first.get(self.parts[part][0], NEVER))
        return first


def _hash_fields(texts: Sequence[Text], grams: Grams) -> dict[str, Hashes]:
    given = (field for text in texts for part in text.parts for field in part.fields)
    pieces = {own: _pieces(own) for field in ("", *given) for own in grams.spellings(field)}
    hashes = iter(grams.of_texts([piece for own in pieces.values() for piece in own]))
    return {field: np.concatenate([next(hashes) for _ in own]) for field, own in pieces.items()}


def _pieces(field: str) -> list[str]:
    """Without the paragraphs of a licence, which any corpus holds."""
    if len(field) > _LONGEST_FIELD:
        field = field[: _LONGEST_FIELD // 2] + BREAK + field[-_LONGEST_FIELD // 2 :]
    if _LICENCE.search(field):
        paragraphs = re.split(r"(\n\W*\n|\\n\\n|\0)", field)
        field = "".join(BREAK if _LICENCE.search(own) else own for own in paragraphs)
    return field.encode(errors="ignore").decode().split(BREAK)


def _in_several(clusters: Sequence[Hashes]) -> Hashes:
    hashes = np.concatenate([np.empty(0, np.int64), *map(np.unique, clusters)])
    hashes.sort()
    return np.append(hashes[1:][hashes[1:] == hashes[:-1]], np.iinfo(np.int64).max)


def _is_in(ordered: Hashes, hashes: Hashes) -> NDArray[np.bool_]:
    return ordered[ordered.searchsorted(hashes)] == hashes


def _spread(hashes: Hashes, n: int) -> Hashes:
    """Few overlap, so a cut between two training sequences costs about one."""
    count = min(_PROBES_A_FIELD, len(hashes) // n + 2)
    return hashes[np.linspace(0, len(hashes) - 1, count).astype(int)]

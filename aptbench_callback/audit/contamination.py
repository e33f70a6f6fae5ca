"""Finds items and agent runs in training data: on every core, in memory that does not grow."""

import bz2
import gzip
import hashlib
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import MIB, files_under
from aptbench_callback.base.log import OnProgress, logger, warn_once
from aptbench_callback.base.processes import usable_cores
from aptbench_callback.items.download import cache_folder
from aptbench_callback.items.probes import BREAK, LetterGrams, Part, Probes, Text, TokenGrams
from aptbench_callback.items.tasks import Item
from aptbench_callback.suites.aptbench.answers import row_text
from aptbench_callback.trajectories.successful_runs import Run

STANDARD_INPUT = Path("-")
# An item's probes must lie in one stretch, as a large corpus holds most short phrases somewhere.
_STRETCH, _OVERLAP = 2 * MIB, MIB // 2
_PIECE = 32 * MIB  # of a file that can be entered anywhere
_BLOCK = 1 << 16  # hashed at once, to stay in the processor's cache
_SIEVE_BITS = 24
_PASSAGE = 1000  # characters of an agent's text that are looked for together
_GREETING = 150  # characters: a shorter task may start as any other does
_FIRST_WORDS = (42, 56)  # characters: the shorter may be a common error, which marks nothing
_OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_OPENERS |= dict.fromkeys((".zst", ".zstd"), partial(pa.input_stream, compression="zstd"))
_SHARDS, _BESIDE_SHARDS = (".bin", ".npy", ".ds"), (".idx", ".index", ".metadata", ".loss")
_TOKEN_COLUMNS = ("input_ids", "token_ids", "tokens")
_NUMBERS = re.compile(rb"\[(\d+, ?){100}")


class Piece(NamedTuple):
    """What one process searches at a time."""

    path: Path
    start: int  # a byte, or a Parquet row group
    size: int  # bytes on disk
    tokens: str | None = None  # their type in a shard, or their column in a table


def item_text(item: Item) -> Text:
    """Also its question alone, as the source that it was made from has it."""
    text, fields = row_text(item), [v for name, v in item.values.items() if name != "CHOICES"]
    more = [Part(fields), Part([item.question or ""], label="its question, in ")]
    return text._replace(parts=[*text.parts, *more])


def run_text(row: int, run: Run) -> Text:
    """A corpus may hold any part of a run, down to one turn beside the start of its task."""
    task, written = run.transcript.task, BREAK.join(run.transcript.agent_texts())
    passages = [written[at : at + _PASSAGE] for at in range(0, len(written), _PASSAGE)]
    parts = [Part([passage], 8, "the agent's text, in ") for passage in passages]
    parts.append(Part([task], 6, "its task, in "))  # a shorter one may be a common greeting
    if len(task) > _GREETING:  # every window starts so, however short the context
        parts += [Part([task[:end]], 0.25, "its task's first words, in ") for end in _FIRST_WORDS]
    else:
        starts = (text[:60] for text in run.transcript.agent_texts())
        parts += [Part([task, start], 1, "a turn, in ", needs_all=True) for start in starts]
        parts += [Part([task + BREAK + written])] * (len(passages) == 1)  # a short run, whole
    return Text("trajectories", row, run.cluster, parts)


def corpus_pieces(paths: Sequence[Path], tokenizer: Any) -> list[Piece]:
    """Refuses a stray binary now, and not hours into the search."""
    files = [f for path in paths for f in ([path] if path == STANDARD_INPUT else files_under(path))]
    pieces = []
    for file in (file for file in files if file.suffix.lower() not in _BESIDE_SHARDS):
        own = [Piece(file, 0, 0)] if file == STANDARD_INPUT else _pieces_of(file, tokenizer)
        if own and file != STANDARD_INPUT:
            _, start = next(_stretches(own[0]), ("", b""))
            if not own[0].tokens and _NUMBERS.search(start[:_BLOCK]):
                warn_once(
                    "corpus: some text files hold lists of numbers. If those are tokens, they are "
                    "not searched: store them as Parquet, in a column input_ids."
                )
        pieces += own
    if not pieces:
        raise UsageError("corpus: it holds no text and no tokens.")
    return pieces


def _pieces_of(file: Path, tokenizer: Any) -> list[Piece]:
    suffix, size = file.suffix.lower(), file.stat().st_size
    if suffix in _OPENERS or not file.is_file():  # a pipe has no size
        return [Piece(file, 0, size)]
    tokens = None
    if suffix == ".parquet":
        try:
            table = parquet.ParquetFile(file)
        except (OSError, pa.ArrowException) as error:
            raise UsageError(f"corpus: cannot read {file}: {error}.") from error
        lists = [
            f.name for f in table.schema_arrow if "list<" in str(f.type) and "int" in str(f.type)
        ]
        tokens = next((name for name in _TOKEN_COLUMNS if name in lists), None)
    if (tokens or suffix in _SHARDS) and tokenizer is None:
        raise UsageError(f"corpus: {file} holds tokens. Name their tokenizer with --tokenizer.")
    if suffix == ".parquet":
        groups = table.num_row_groups
        return [Piece(file, group, size // groups, tokens) for group in range(groups)]
    first = 0
    if suffix in _SHARDS and size:
        first, tokens = _token_layout(file, tokenizer)
    return [Piece(file, at, min(_PIECE, size - at), tokens) for at in range(first, size, _PIECE)]


def _token_layout(file: Path, tokenizer: Any) -> tuple[int, str]:
    """Where its tokens start, and their type: read as any wider one, they pass the vocabulary."""
    with file.open("rb") as stream:
        has_header = stream.read(6) == np.lib.format.MAGIC_PREFIX  # unlike OLMo's
        stream.seek(first := np.load(file, mmap_mode="r").offset if has_header else 0)
        sample = stream.read(MIB)
    for dtype in map(np.dtype, ("<u8", "<u4", "<u2")):
        tokens = np.frombuffer(sample, dtype, len(sample) // dtype.itemsize)
        if len(tokens) and tokens.max() < len(tokenizer) <= 256**dtype.itemsize:
            return first, dtype.str
    raise UsageError(f"corpus: {file} does not hold tokens of this tokenizer.")


def _stretches(piece: Piece) -> Iterator[tuple[str, Any]]:
    """Where each is, and its bytes or tokens. They overlap, so that no item is cut."""
    path, suffix = piece.path, piece.path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _table_stretches(piece)
            return
        whole = path == STANDARD_INPUT or suffix in _OPENERS or not path.is_file()
        opener = _OPENERS.get(suffix, partial(open, mode="rb"))
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else opener(path) as file:
            if piece.start:
                file.seek(piece.start)
            tail = b""
            for at in count(piece.start, _STRETCH):
                left = _STRETCH if whole else piece.start + piece.size + _OVERLAP - at
                if not (chunk := file.read(min(max(left, 0), _STRETCH))):
                    return
                # Finding nothing in a file that cannot be read would pass for a clean corpus.
                if not (at or piece.tokens or _is_text(chunk[:_BLOCK])):
                    raise UsageError(f"corpus: {path} is not UTF-8 text, Parquet or a token shard.")
                data: Any = tail + chunk
                if dtype := piece.tokens and np.dtype(piece.tokens):
                    data = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
                yield f"after byte {at - len(tail):,}", data
                tail = chunk[-_OVERLAP:]
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise UsageError(f"corpus: cannot read {path}: {error}.") from error


def _table_stretches(piece: Piece) -> Iterator[tuple[str, Any]]:
    table = parquet.ParquetFile(piece.path, buffer_size=MIB, pre_buffer=False)
    group = table.metadata.row_group(piece.start)
    rows = 1 + min(4096, group.num_rows * _STRETCH // (group.total_byte_size + 1))
    for number, batch in enumerate(table.iter_batches(rows, [piece.start], use_threads=False)):
        where = f"row group {piece.start}, after row {number * rows:,}"
        if piece.tokens:
            yield where, batch[piece.tokens].flatten().fill_null(0).to_numpy()
        else:
            yield where, json.dumps(batch.to_pylist(), default=str, ensure_ascii=False).encode()


def _is_text(sample: bytes) -> bool:
    text = sample.decode(errors="replace")
    return text.count("\0") + text.count("\ufffd") <= len(text) / 50


class _Index:
    def __init__(self, texts: Sequence[Text], grams: LetterGrams | TokenGrams) -> None:
        self.grams, self.probes = grams, Probes(texts, grams)
        self._sieve = np.zeros(1 << _SIEVE_BITS, dtype=bool)
        self._sieve[self.probes.hashes >> (64 - _SIEVE_BITS)] = True

    def parts_in(self, data: Any) -> list[tuple[int, str]]:
        known, symbols = self.probes.hashes, self.grams.symbols(data)
        seen = np.zeros(len(known), dtype=bool)
        for start in range(0, len(symbols), _BLOCK):
            hashes = self.grams.hashes(symbols[start : start + _BLOCK + self.grams.n - 1])  # type: ignore[arg-type]
            hashes = hashes[self._sieve[hashes >> (64 - _SIEVE_BITS)]]
            slots = np.searchsorted(known, hashes).clip(max=len(known) - 1)
            seen[slots[known[slots] == hashes]] = True
        return [self.probes.parts[part] for part in self.probes.found(seen)]


_indexes: dict[bool, _Index] = {}  # of this process, by whether they are for tokens


def _use(indexes: dict[bool, _Index]) -> None:
    _indexes.update(indexes)


def _search(piece: Piece) -> list[tuple[int, str]]:
    found: dict[int, str] = {}
    for where, data in _stretches(piece):
        for text, label in _indexes[bool(piece.tokens)].parts_in(data):
            found.setdefault(text, f"{label}{piece.path}, {where}")
    return list(found.items())


def search_corpus(
    texts: Sequence[Text], pieces: Sequence[Piece], tokenizer: Any, progress: OnProgress
) -> dict[int, str]:
    """By index among the texts: where it was first found. A search that was cut off goes on."""
    kinds = {bool(piece.tokens) for piece in pieces}
    _use({k: _Index(texts, TokenGrams(tokenizer) if k else LetterGrams()) for k in kinds})
    if too_short := max(_indexes[kind].probes.too_short for kind in kinds):
        logger.warning(f"Rows with too little text of their own to look for: {too_short:,}.")
    digest = hashlib.sha256(ascii([texts, tokenizer and len(tokenizer)]).encode()).hexdigest()
    record = cache_folder("audits") / f"{digest[:32]}.jsonl"
    record.parent.mkdir(parents=True, exist_ok=True)
    names = {
        p: ascii((p, p.path.resolve(), p.path.stat().st_mtime_ns))
        for p in pieces
        if p.path.is_file()
    }
    earlier = {}
    for line in record.read_bytes().splitlines() if record.is_file() else []:
        with suppress(ValueError):  # a kill leaves half a line
            earlier.update(json.loads(line))
    done = {piece: earlier[name] for piece, name in names.items() if name in earlier}
    if done:
        logger.info(
            f"Continuing an interrupted search, from {len(done):,} of {len(pieces):,} pieces."
        )
    done |= {piece: _search(piece) for piece in pieces if piece not in names}  # pipes
    total, searched = sum(piece.size for piece in pieces), sum(piece.size for piece in done)
    pool = ProcessPoolExecutor(
        min(usable_cores(), len(pieces)), initializer=_use, initargs=(_indexes,)
    )
    try:
        with record.open("a", encoding="utf-8") as log:
            jobs = {pool.submit(_search, piece): piece for piece in names if piece not in done}
            for job in as_completed(jobs):
                done[piece := jobs[job]] = job.result()
                print(f"\n{json.dumps({names[piece]: done[piece]})}", end="", file=log, flush=True)
                progress((searched := searched + piece.size) // MIB, total // MIB)
    finally:
        pool.shutdown(cancel_futures=True)
        _indexes.clear()
    record.unlink(missing_ok=True)
    found = {text: where for piece in reversed(pieces) for text, where in done[piece]}
    logger.info(f"Searched {len({p.path for p in pieces}):,} files. Rows found: {len(found):,}.")
    return found

"""Bits per byte of fixed texts, which tell an agentic gain from a general one."""

import re
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

from aptbench_callback.backends.base import Request
from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import read_text
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.probes import Part, Text
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.base import BPB, Ask, Key, Suite, bits
from aptbench_callback.suites.codec import ByteCounter, Codec
from aptbench_callback.suites.scoring import score_keys

_PASSAGE_CHARACTERS = 2000


class ControlSuite(Suite):
    """Scores each whole text in passages, each after a newline and nothing else."""

    name = "control"
    order = 90

    @classmethod
    def enabled(cls, settings: Settings) -> bool:
        return bool(settings.controls)

    @classmethod
    def check(cls, settings: Settings) -> None:
        for path in _files(settings).values():
            _read(path)

    @classmethod
    def key(cls, name: str) -> Key | None:
        if not re.fullmatch(rf"control(/.+)?{BPB}", name):
            return None
        task = name.removesuffix(BPB)
        key = Key.bits_per_byte(name, task, headline=True, featured=True, is_control=True)
        return replace(key, meaning="predicting the control text")

    @classmethod
    def expected_keys(cls, settings: Settings) -> list[str]:
        return [task + BPB for task in _files(settings)]

    def __init__(self, tokenizer: Any, settings: Settings, max_context: int):
        self._codec = Codec(tokenizer)
        [self._prompt] = self._codec.prompts(["\n"])
        self._room = max_context - len(self._prompt)
        self._passages = {
            task: list(self._split(_read(path))) for task, path in _files(settings).items()
        }
        counter = ByteCounter(self._codec)
        self._lost = {
            task: [counter.lost(*passage) for passage in passages]
            for task, passages in self._passages.items()
        }
        self.warnings = counter.warnings(self.name)

    @classmethod
    def task_of(cls, name: str) -> str:
        return name

    def tasks(self) -> list[str]:
        return list(self._passages)

    def only(self, tasks: Collection[str]) -> Self:
        part = copy(self)
        part._passages = {task: own for task, own in self._passages.items() if task in tasks}
        return part

    def summary(self) -> str:
        return f"the control has {len(self.requests()):,} passages"

    def texts(self) -> Iterator[Text]:
        for task, passages in self._passages.items():
            yield from (Text(task, n, own, [Part([own])]) for n, (own, _) in enumerate(passages))

    def identity(self) -> Iterator[bytes]:
        for task, passages in sorted(self._passages.items()):
            yield ascii((task, self._prompt, passages)).encode()
            if any(self._lost[task]):
                yield ascii(self._lost[task]).encode()

    def requests(self) -> list[Request]:
        passages = chain.from_iterable(self._passages.values())
        return [Request(self._prompt, (tokens,)) for _, tokens in passages]

    def run(self, ask: Ask) -> list[ItemRecord]:
        costs = (bits(response.logprobs[0]) for response in ask(self.requests()))
        return [
            ItemRecord(
                suite=self.name,
                task=task,
                row=row,
                cluster=short_hash(text),
                prompt_hash=short_hash(text),
                metrics={
                    "gold_bits": next(costs),
                    "gold_bytes": len(text.encode()) - self._lost[task][row],
                },
            )
            for task, passages in self._passages.items()
            for row, (text, _) in enumerate(passages)
        ]

    def scores(self, records: Sequence[ItemRecord]) -> dict[str, Score]:
        return score_keys((Key.bits_per_byte(task + BPB, task) for task in self._passages), records)

    def _split(self, text: str) -> Iterator[tuple[str, tuple[int, ...]]]:
        if len(text) <= _PASSAGE_CHARACTERS:
            tokens = self._codec.continuation(text)
            if tokens and len(tokens) <= self._room:
                yield text, tokens
                return
            if not tokens or len(text) == 1:
                raise UsageError(f"control: the tokenizer cannot spell {text[:40]!r}.")
        middle = len(text) // 2
        cut = max(text.rfind(gap, middle // 2, middle) for gap in " \n")
        cut = cut if cut > 0 else middle
        yield from self._split(text[:cut])
        yield from self._split(text[cut:])


def _files(settings: Settings) -> dict[str, str]:
    """Each text's path, by the name of its task."""
    return {f"control/{name}".rstrip("/"): path for name, path in settings.controls.items()}


def _read(path: str) -> str:
    try:
        text = read_text(Path(path), limit_mib=1).strip()
    except UsageError as error:
        raise UsageError(f"control: {error}") from error
    if not text:
        raise UsageError(f"control: {path} holds no text.")
    return text

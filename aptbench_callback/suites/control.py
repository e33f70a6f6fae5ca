"""Bits per byte of a fixed text, which tells an agentic gain from a general one."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from aptbench_callback.backends.base import Request
from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import read_text
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.aggregates import score_tasks
from aptbench_callback.suites.base import Ask, bits
from aptbench_callback.suites.codec import Codec

_NAME = "control"
_PASSAGE_CHARACTERS = 2000


def read_control(path: str) -> str:
    try:
        text = read_text(Path(path), limit_mib=1).strip()
    except UsageError as error:
        raise UsageError(f"control: {error}") from error
    if not text:
        raise UsageError(f"control: {path} holds no text.")
    return text


class ControlSuite:
    """Scores the whole text in passages, each after a newline and nothing else."""

    def __init__(self, text: str, codec: Codec, window: int) -> None:
        self._codec = codec
        [self._prompt] = codec.prompts(["\n"])
        self._room = window - len(self._prompt)
        self._passages = list(self._split(text))

    def identity(self) -> Iterator[bytes]:
        yield ascii((_NAME, self._prompt, self._passages)).encode()

    def requests(self) -> list[Request]:
        return [Request(self._prompt, (tokens,)) for _, tokens in self._passages]

    def run(self, ask: Ask) -> list[ItemRecord]:
        responses = ask(self.requests())
        return [
            ItemRecord(
                suite=_NAME,
                task=_NAME,
                row=row,
                cluster=short_hash(text),
                prompt_hash=short_hash(text),
                metrics={"gold_bits": bits(response.logprobs[0]), "gold_bytes": len(text.encode())},
            )
            for row, ((text, _), response) in enumerate(zip(self._passages, responses, strict=True))
        ]

    def scores(self, records: Sequence[ItemRecord]) -> dict[str, Score]:
        return score_tasks(records, {_NAME: len(self._passages)})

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

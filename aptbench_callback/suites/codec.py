"""The few things that scoring needs of a tokenizer."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING

from aptbench_callback.backends.base import Stop, Tokens, as_tokens
from aptbench_callback.base.errors import UsageError
from aptbench_callback.items.answers import TERMINATORS, is_settled
from aptbench_callback.items.tasks import AnswerKind

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH = 64
# Text to tokenise ahead of a continuation, to take the dummy prefix in its place.
_ANCHORS = ("\n", "☃", "\x01")


class Codec:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._stops: dict[AnswerKind, Stop] = {}
        if not self._plain("a"):
            raise UsageError("The tokenizer turns text into no tokens. Are its files missing?")
        self._adds_dummy_prefix = self.decode(self._plain("a") * 2) != "aa"
        self._appended = self._appended_tokens()

    def prompts(self, texts: Sequence[str]) -> list[Tokens]:
        """With a BOS if the tokenizer adds one. An EOS would come between prompt and answer."""
        encoded: list[Tokens] = []
        remaining = iter(texts)
        while batch := list(islice(remaining, _BATCH)):
            ids = self._tokenizer(batch, return_attention_mask=False, verbose=False)["input_ids"]
            encoded.extend(as_tokens(own[: len(own) - self._appended]) for own in ids)
        return encoded

    def continuation(self, text: str) -> tuple[int, ...] | None:
        """Tokens to append to others. None if the tokenizer cannot spell the text."""
        for anchor in _ANCHORS if self._adds_dummy_prefix else ("",):
            lead, whole = self._plain(anchor), self._plain(anchor + text)
            if whole[: len(lead)] == lead:
                tokens = tuple(whole[len(lead) :])
                # An unknown token would stand for any amount of text at one token's cost.
                unknown = self._tokenizer.unk_token
                lossy = unknown and self._tokenizer.unk_token_id in tokens and unknown not in text
                return tokens if tokens and not lossy else None
        return None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    def stop(self, kind: AnswerKind) -> Stop:
        if kind not in self._stops:
            marks = {TERMINATORS[kind], *(["\n"] if kind == "letter" else [])}
            tokens = {i for i, text in enumerate(self.vocabulary) if not marks.isdisjoint(text)}
            tokens |= {self._tokenizer.eos_token_id} - {None}
            self._stops[kind] = Stop(frozenset(tokens), partial(self._settled, kind))
        return self._stops[kind]

    def _settled(self, kind: AnswerKind, generated: Sequence[int]) -> bool:
        ended = generated[-1] == self._tokenizer.eos_token_id
        return ended or is_settled(kind, self.decode(generated))

    @cached_property
    def vocabulary(self) -> list[str]:
        return self._tokenizer.batch_decode([[token] for token in range(len(self._tokenizer))])

    def _appended_tokens(self) -> int:
        """How many special tokens the tokenizer puts after a text."""
        whole = self._tokenizer.encode("a", verbose=False)
        last = self._plain("a")[-1]
        return whole[::-1].index(last) if last in whole else 0

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

"""The few things that scoring needs of a tokenizer."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from aptbench_callback.backends.base import Stop, Tokens, as_tokens
from aptbench_callback.base.errors import UsageError
from aptbench_callback.items.tasks import AnswerKind
from aptbench_callback.suites.aptbench.answers import TERMINATORS, is_settled

_BATCH = 64
# Text to tokenise ahead of a continuation, to take the dummy prefix in its place.
_ANCHORS = ("\n", "☃", "\x01")
_IN_NO_VOCABULARY = "\U00010900\U00010901"  # two Phoenician letters


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._stops: dict[tuple[AnswerKind, str], Stop] = {}
        if not self._plain("a"):
            raise UsageError("The tokenizer turns text into no tokens. Are its files missing?")
        self._adds_dummy_prefix = self.decode(self._plain("a") * 2) != "aa"
        self._appended = self._appended_tokens()
        self._unknown = self._unknown_token()

    def prompts(self, texts: Sequence[str]) -> list[Tokens]:
        """With a BOS if the tokenizer adds one. An EOS would come between prompt and answer."""
        encoded: list[Tokens] = []
        for start in range(0, len(texts), _BATCH):
            batch = list(texts[start : start + _BATCH])
            ids = self._tokenizer(batch, return_attention_mask=False, verbose=False)["input_ids"]
            encoded.extend(as_tokens(own[: len(own) - self._appended]) for own in ids)
        return encoded

    def continuation(self, text: str) -> tuple[int, ...] | None:
        """Tokens to append to others. None if the tokenizer cannot spell the text."""
        for anchor in _ANCHORS if self._adds_dummy_prefix else ("",):
            lead, whole = self._plain(anchor), self._plain(anchor + text)
            if whole[: len(lead)] == lead:
                tokens = tuple(whole[len(lead) :])
                return tokens if tokens and not self.has_unknown(text, tokens) else None
        return None

    def has_unknown(self, text: str, tokens: Sequence[int]) -> bool:
        """An unknown token would stand for any amount of text at one token's cost."""
        if self._unknown is None or self._unknown not in tokens:
            return False
        return tokens.count(self._unknown) > text.count(self._verbatim([self._unknown]))

    def spelled(self, tokens: Sequence[int]) -> str:
        """What the tokens say amid other text. At the ends of a text, decoders strip spaces."""
        anchor, before, after = self._surroundings
        return self._verbatim([*anchor, *tokens, *anchor]).removeprefix(before).removesuffix(after)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(self._known(tokens), skip_special_tokens=True)

    def stop(self, kind: AnswerKind, letters: str = "") -> Stop:
        if (kind, letters) not in self._stops:
            marks = {*TERMINATORS[kind], *(["\n"] if kind in ("letter", "verdict") else [])}
            tokens = {i for i, text in enumerate(self.vocabulary) if not marks.isdisjoint(text)}
            tokens |= {self._tokenizer.eos_token_id} - {None}
            settled = partial(self._settled, kind, letters)
            self._stops[kind, letters] = Stop(frozenset(tokens), settled)
        return self._stops[kind, letters]

    def _settled(self, kind: AnswerKind, letters: str, generated: Sequence[int]) -> bool:
        ended = generated[-1] == self._tokenizer.eos_token_id
        return ended or is_settled(kind, self.decode(generated), letters)

    @cached_property
    def vocabulary(self) -> list[str]:
        return self._tokenizer.batch_decode([[token] for token in range(len(self._tokenizer))])

    @cached_property
    def _last_token(self) -> int:
        return max(len(self._tokenizer) - 1, *self._tokenizer.get_vocab().values())

    @cached_property
    def _surroundings(self) -> tuple[list[int], str, str]:
        """The tokens of a letter, and their text at the start and after other tokens."""
        anchor = self._plain("a")
        before = self._verbatim(anchor)
        return anchor, before, self._verbatim(anchor * 2).removeprefix(before)

    def _unknown_token(self) -> int | None:
        if self._tokenizer.unk_token is not None:
            return self._tokenizer.unk_token_id
        # A bare tokenizer.json does not declare it, but gives it for any rare letter.
        usual, one, other = (self._plain(f"a{end}")[-1] for end in ("", *_IN_NO_VOCABULARY))
        return one if one == other != usual else None

    def _appended_tokens(self) -> int:
        """How many special tokens the tokenizer puts after a text."""
        whole = self._tokenizer.encode("a", verbose=False)
        last = self._plain("a")[-1]
        return whole[::-1].index(last) if last in whole else 0

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _verbatim(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(self._known(tokens), clean_up_tokenization_spaces=False)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """A model with padded embeddings can write ids past the vocabulary, which say nothing."""
        return [token for token in tokens if token <= self._last_token]


class ByteCounter:
    """Counts the bytes that bits are divided by, and notes where tokens do not spell their text."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._texts = self._changed = self._bytes = self._lost = 0

    def lost(self, text: str, tokens: Sequence[int]) -> int:
        """The text's bytes that its tokens lack. Never negative, though decoders may add spaces."""
        spelled, size = self._codec.spelled(tokens), len(text.encode())
        lost = max(0, size - max(1, len(spelled.encode())))
        self._texts += 1
        self._changed += spelled != text
        self._bytes += size
        self._lost += lost
        return lost

    def warnings(self, suite: str) -> list[str]:
        if not self._changed:
            return []
        return [
            f"{suite}: the tokenizer changes {self._changed:,} of {self._texts:,} scored texts, "
            f"and drops {self._lost:,} of {self._bytes:,} bytes. Bits are divided by the bytes "
            "that its tokens spell, so they do not compare exactly with another tokenizer's."
        ]

import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from rouge_score.rouge_scorer import RougeScorer
from tokenizers import Tokenizer

from aptbench_callback.base.errors import UsageError

_CJK = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[{_CJK}]|[^\W{_CJK}]+")


class Rouge:
    """ROUGE-1 F: the reference's, given its tokenizer; else over words and Chinese characters."""

    def __init__(self, reference_tokenizer: Path | None) -> None:
        self.name = "reference" if reference_tokenizer else "words"
        tokenize = _as_the_reference(reference_tokenizer) if reference_tokenizer else _words
        self._scorer = RougeScorer(["rouge1"], tokenizer=SimpleNamespace(tokenize=tokenize))

    def score(self, prediction: str | None, gold: str) -> float:
        return self._scorer.score(gold, prediction)["rouge1"].fmeasure if prediction else 0.0


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _as_the_reference(path: Path) -> Callable[[str], list[str]]:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"{path} is not a tokenizer: {error}") from error

    def tokenize(text: str) -> list[str]:
        joined = " ".join(tokenizer.encode(text, add_special_tokens=False).tokens)
        # The `rouge` package splits at ".", counts a token once, and counts a blank piece as one.
        pieces = [piece.split() or [""] for piece in joined.split(".") if piece]
        return sorted({token for piece in pieces for token in piece})

    return tokenize

"""APTBench's rules for reading a prediction out of a model's output."""

import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.items.probes import Part, Text
from aptbench_callback.items.tasks import AnswerKind, Item, Template

# What follows the gold answer in a shot.
TERMINATORS = {"command": "\n", "phrase": "]", "letter": ")", "letter set": ")", "verdict": "##"}

_LONE_LETTER = re.compile(r"\b([A-Za-z])[)\n]")
_CJK = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[{_CJK}]|[^\W{_CJK}]+")


def extract(kind: AnswerKind, output: str, letters: str = "") -> str | None:
    output = output.strip()
    if letters or kind == "verdict":
        return _later_rule(output + " ", letters)
    if kind == "letter":
        found = _LONE_LETTER.search(output.replace("*", ""))
        return found[1] if found else None
    before, terminator, _ = output.partition(TERMINATORS[kind])
    if kind == "command":
        return (before.partition(";")[0] if terminator else before).strip()
    return before.strip() if terminator else None


def _later_rule(output: str, letters: str) -> str | None:
    """Finds only what another character follows."""
    rule = rf"\b[{letters}](?=[):\s])" if letters else r"\b(?:correct|wrong)(?=\W)"
    found = re.search(rule, output.replace("*", ""), re.IGNORECASE)
    return (found[0].upper() if letters else found[0].lower()) if found else None


def is_correct(kind: AnswerKind, prediction: str | None, gold: str) -> bool:
    if not prediction:
        return False
    if kind == "letter set":
        return set(prediction.split(",")) == set(gold.split(","))
    return prediction == gold


def is_settled(kind: AnswerKind, output: str, letters: str = "") -> bool:
    """Whether the prediction is the same whatever is generated after this output."""
    output = output.rstrip("\ufffd")  # half a character may yet turn out to be white space
    if letters or kind == "verdict":
        return _later_rule(output, letters) is not None
    if kind != "command":
        return extract(kind, output) is not None
    line, newline, rest = output.lstrip().partition("\n")
    # A `;` cuts the line only if text follows the newline, since the output is stripped first.
    return bool(newline) and (";" not in line or bool(rest.strip()))


def options_of(item: Item) -> dict[str, str]:
    """Tasks that name their letters put a semicolon between options."""
    options = split_options(item.values.get("CHOICES", ""))
    end = ";" if item.task.letters else ""
    return {letter: text.removesuffix(end) for letter, text in options.items()}


def split_options(choices: str) -> dict[str, str]:
    """Options begin at `(A) `, `(B) `… in order, each at the start or after white space."""
    labels: dict[str, re.Match[str]] = {}
    position = 0
    for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ":
        if not (label := re.compile(rf"(?<!\S)\({letter}\) ").search(choices, position)):
            break
        labels[letter], position = label, label.end()
    ends = [*(label.start() for label in labels.values()), len(choices)][1:]
    return {
        letter: choices[label.end() : end].strip()
        for (letter, label), end in zip(labels.items(), ends, strict=True)
    }


class Rouge:
    """ROUGE-1 F: the reference's, given its tokenizer; else over words and Chinese characters."""

    def __init__(self, reference_tokenizer: Path | None) -> None:
        from rouge_score.rouge_scorer import RougeScorer  # imports nltk, which is slow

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


def row_text(item: Item) -> Text:
    """A row leaks with its options or with its right answer. A long answer leaks alone too."""
    answer = options_of(item).get(item.gold, item.gold)
    question = [value for name, value in item.values.items() if name != "CHOICES"]
    whole = [*item.values.values(), *([] if "CHOICES" in item.values else [answer])]
    parts = [Part(whole), Part([*question, answer]), Part([answer], least=4)]
    return Text(item.task.name, item.row, item.cluster, parts)


def shots_text(template: Template) -> Text:
    return Text("", 0, "shots", [Part([template.preamble, *template.shots])])

"""What makes a question unfair. The audit reports it, and the builder avoids it."""

import re
from collections.abc import Iterable, Sequence

from aptbench_callback.audit.arguments import values

# Shorter answers, such as `ls` or `yes`, turn up in any text.
_SHORTEST = 6
_SHORTEST_QUESTION = 16  # bytes, as above
_FREE_TEXT_WORDS = 5
_CREATES = re.compile(r"^create\b|command=.create\b|^str_replace_editor create|(?<![\d>])> ?[\w./]")


def squash(text: str) -> str:
    return " ".join(text.split()).casefold()


def shows(text: str, value: str) -> bool:
    """Whether the value stands in the text, and not as a part of a longer word."""
    value = value.removeprefix("./").rstrip("/") or value
    whole = rf"(?<![A-Za-z0-9_]){re.escape(value)}(?![A-Za-z0-9_])"
    return value in text and bool(re.search(whole, text))


def mentions(question: str, answer: str) -> bool:
    """As `shows`, whatever the letter case and white space."""
    answer = squash(answer)
    return len(answer.encode(errors="replace")) >= _SHORTEST and shows(squash(question), answer)


def repeats(squashed_text: str, squashed_question: str) -> bool:
    long_enough = len(squashed_question.encode(errors="replace")) >= _SHORTEST_QUESTION
    return long_enough and squashed_question in squashed_text


def gives_away(question: str, gold: str, wrong: Iterable[str] = ()) -> bool:
    """A question that also names a wrong option still leaves a choice."""
    return mentions(question, gold) and not any(mentions(question, option) for option in wrong)


def creates_file(action: str) -> bool:
    return bool(_CREATES.search(action[:300]))


def free_text(step: str) -> str | None:
    """A message, a summary or code, which nobody else would word in the same way."""
    return next((a.value for a in values(step) if len(a.value.split()) >= _FREE_TEXT_WORDS), None)


def unseen_value(question: str, steps: Sequence[str]) -> str | None:
    """A path, name or string that is not in the question. A plan may use a file that it makes."""
    for step in steps:
        if len(steps) > 1 and creates_file(step):
            question += "".join(f"\n{a.value}" for a in values(step) if a.kind == "path")
        if unseen := [a.value for a in values(step) if not shows(question, a.value)]:
            return unseen[0]
    return None


def only_with_directory(gold: str, wrong: Iterable[str]) -> bool:
    return "/" in gold and not any("/" in option for option in wrong)

"""Whether a question holds its own answer."""

import re
from collections.abc import Iterable

# Shorter answers, such as `ls` or `yes`, turn up in any text.
_SHORTEST = 6
_SHORTEST_QUESTION = 16  # bytes, as above


def squash(text: str) -> str:
    return " ".join(text.split()).casefold()


def mentions(question: str, answer: str) -> bool:
    """Whether the answer stands in the question, and not as a part of a longer word."""
    answer = squash(answer)
    if len(answer.encode(errors="replace")) < _SHORTEST or answer not in (text := squash(question)):
        return False
    return bool(re.search(rf"(?<![a-z0-9_]){re.escape(answer)}(?![a-z0-9_])", text))


def repeats(squashed_text: str, squashed_question: str) -> bool:
    long_enough = len(squashed_question.encode(errors="replace")) >= _SHORTEST_QUESTION
    return long_enough and squashed_question in squashed_text


def gives_away(question: str, gold: str, wrong: Iterable[str] = ()) -> bool:
    """A question that also names a wrong option still leaves a choice."""
    return mentions(question, gold) and not any(mentions(question, option) for option in wrong)

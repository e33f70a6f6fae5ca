"""Reads a call out of a line of model output. Nothing here runs it."""

import re
from typing import NamedTuple

# Names and values are two of these. No English word that the world uses is spelled so.
SYLLABLES = [consonant + vowel for consonant in "bdjklmnrstv" for vowel in "aiou"]

_MADE_UP = re.compile(rf"\b(?:{'|'.join(SYLLABLES)}){{2}}\b")
_CALL = re.compile(r"(?:action:)?[\s`]*(\w+)\s*\(([^()]*)\)[\s`.;]*")
_DECORATION = re.compile(r"""["'`“”‘’]|\w+\s*=""")


class Call(NamedTuple):
    tool: str
    arguments: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.tool}({', '.join(self.arguments)})"


def first_line(output: str) -> str:
    return output.strip().partition("\n")[0].strip()


def parse(line: str) -> Call | None:
    """Letter case, quotes, spaces, `name=` and a full stop do not matter: no tier tests those."""
    if not (found := _CALL.fullmatch(line.lower())):
        return None
    inside = _MADE_UP.sub(lambda word: word[0].capitalize(), _DECORATION.sub("", found[2]))
    arguments = tuple(part.strip().removesuffix(".") for part in inside.split(","))
    return Call(found[1], arguments if any(arguments) else ())

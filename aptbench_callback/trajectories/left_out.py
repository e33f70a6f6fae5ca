"""Counts the text of a saved run that its reader did not pass on.

It compares the file with what was read, so it knows no format, and no reader can forget a field.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from aptbench_callback.trajectories.chat import TURN_LISTS
from aptbench_callback.trajectories.common import Record, decoded, speaker
from aptbench_callback.trajectories.text import clean, listed

# One word under such a name is a label, and no text.
_LABEL = re.compile(
    r"(?i)(?:^|_)(?:ids?|role|from|source|type|kind|object|status|name|model|timestamp|format"
    r"|version|finish_reason|agent|requestor|provider|fingerprint)$"
)
_MARKUP = re.compile(
    r"^THOUGHT:|```\w*|</?(?:output(?:_head|_tail)?|mswea_bash_command)>|###STOP###"
    r"|<returncode>-?\d+</returncode>"
)
_OTHERS = {"system", "developer", "user", "human", "tool", "observation", "environment", "exit"}
_FIELDS_SHOWN, _OTHER_FIELDS_SHOWN = 30, 8
_BY_FIELD = "{name} {count:,}"
_LONGEST_NAME = 40
_LINES_SEARCHED = 10


class LeftOutText:
    """Characters by field, such as `messages[assistant].refusal`, over many runs."""

    def __init__(self) -> None:
        self.of_agent, self.other = Counter[str](), Counter[str]()

    def add(self, record: Record, kept: Sequence[str]) -> None:
        """A line is left out if none of the kept texts has it. So a mere copy does not count."""
        finder = _Finder(kept)
        for name, value in record.items():
            is_turns = name in TURN_LISTS and isinstance(value, list)
            for entry in value if is_turns else [value]:
                who = speaker(entry) if is_turns and isinstance(entry, dict) else ""
                start = f"{name}[{who if who.isidentifier() else ''}]" if is_turns else name
                counts = self.of_agent if is_turns and who not in _OTHERS else self.other
                for path, characters in finder.missing(entry, start):
                    shown = path if is_turns else path[:2]  # a config has a hundred fields
                    counts[".".join(part[:_LONGEST_NAME] for part in shown)] += characters

    def account(self) -> str:
        places = (
            ("of the agent's turns", listed(self.of_agent, _FIELDS_SHOWN, _BY_FIELD)),
            ("elsewhere", listed(self.other, _OTHER_FIELDS_SHOWN, _BY_FIELD)),
        )
        return "\n".join(f"Characters left out {at}, by field: {own}." for at, own in places if own)


class _Finder:
    def __init__(self, kept: Sequence[str]) -> None:
        self._known = {*kept, *(line.strip() for text in kept for line in text.split("\n")), ""}
        # To search long listings for parts of lines would take most of the time of reading.
        self._searched = "\n".join(text for text in kept if text.count("\n") < _LINES_SEARCHED)

    def missing(self, content: Any, start: str) -> Iterator[tuple[tuple[str, ...], int]]:
        """The path of each string that is not kept whole, and its characters that are not."""
        waiting: list[tuple[tuple[str, ...], Any]] = [((start,), content)]
        while waiting:
            path, value = waiting.pop()
            if isinstance(value, dict):
                waiting += [((*path, name), own) for name, own in value.items()]
            elif isinstance(value, list):
                waiting += [(path, own) for own in value]
            elif not isinstance(value, str) or value in self._known or _is_label(path[-1], value):
                continue
            elif (inner := decoded(value, _without_names)) is not value:  # as arguments are
                waiting.append((path, inner))
            elif count := self._characters(value):
                yield path, count

    def _characters(self, text: str) -> int:
        if self._has(text):
            return 0
        lines = [line.strip() for line in clean(text).split("\n")]
        unknown = (line for line in lines if line not in self._known)
        pieces = (piece.strip() for line in unknown for piece in _MARKUP.split(line))
        return sum(len(piece) for piece in pieces if not self._has(piece))

    def _has(self, text: str) -> bool:
        if text in self._known or text in self._searched:
            return True
        escaped = json.dumps(text, ensure_ascii=False)[1:-1]  # as in a call
        return escaped != text and escaped in self._searched


def _without_names(fields: Record) -> list[Any]:
    """The names within a text are its data, which stays out of the log."""
    return [value for name, value in fields.items() if not _is_label(name, value)]


def _is_label(name: str, value: Any) -> bool:
    # Chinese and Japanese have no spaces, so a whole paragraph would pass for a word.
    is_word = isinstance(value, str) and value.isascii() and len(value.split(maxsplit=1)) == 1
    return is_word and bool(_LABEL.search(name))

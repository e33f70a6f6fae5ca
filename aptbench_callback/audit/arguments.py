"""Finds the arguments of a shell command, or of a call such as `name(key="value")`."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

# Letters and digits together, but not in a time, an address or a JSON key.
ID = re.compile(r'(?<![\w:.-])(?=\w*\d)(?=\w*[A-Za-z])\w{5,40}(?![\w:-]|":)', re.ASCII)
_CALL = re.compile(r"[\w.-]+\(")
_IN_CALL = re.compile(
    r'(?P<name>\w+)=|"(?P<key>\w+)": |"(?P<text>(?:[^"\\]|\\.)*)"?|(?P<number>\d+(?:\.\d+)?)'
)
_IN_COMMAND = re.compile(
    r"""(?x) (?:^|[|&;])\s*[^\s|&;"']+ | <<-?\ ?\S+ | (?<!\S)--?\w[\w-]* | \d?>&\d | /dev/null
    | "(?P<double>(?:[^"\\]|\\.)*)"? | '(?P<single>[^']*)'? | (?P<bare>\.*[\w/~*][^\s"'|&;<>()=]*)
    """
)
_KINDS = {
    "lines": re.compile(r"\d+[,:]\d+p?"),
    "number": re.compile(r"[\d.]+"),
    "path": re.compile(r"[\w.*~-]*/[\w./*:-]*|[\w*.-]+\.[A-Za-z]\w{0,4}(?:::\S+)?"),
}


class Argument(NamedTuple):
    kind: str  # lines, number, path, text, or word for one such as `install` or `src`
    value: str
    start: int
    name: str = ""  # of the call's parameter

    def replace_in(self, step: str, value: str) -> str:
        return step[: self.start] + value + step[self.start + len(self.value) :]


@lru_cache(maxsize=4096)
def arguments(step: str) -> tuple[Argument, ...]:
    """Without the names of programs, and without flags."""
    found = _of_call(step) if is_call(step) else _of_command(step)
    return tuple(argument for argument in found if argument.value)


def values(step: str) -> list[Argument]:
    """The arguments that name something. A bare word may be a subcommand, known to everyone."""
    return [argument for argument in arguments(step) if argument.kind in ("path", "text")]


def is_call(step: str) -> bool:
    return bool(_CALL.match(step))


def form_of(action: str) -> str:
    """The step with a blank for each value."""
    for argument in reversed(arguments(action)):
        if argument.kind != "word":
            action = argument.replace_in(action, "…")
    return action


def tool_of(step: str) -> str:
    """`python3` and `/usr/bin/python` are one tool."""
    return re.split(r"[\s(]", step)[0].rpartition("/")[2].rstrip("0123456789.")


def _of_call(step: str) -> Iterator[Argument]:
    name = ""
    for found in _IN_CALL.finditer(step, step.index("(")):
        group = found.lastgroup or ""
        if group in ("name", "key"):
            name = found[group]
        elif name != "command" or not found[group].replace("_", "").isalpha():  # a subcommand
            is_path = group == "text" and _KINDS["path"].fullmatch(found[group])
            yield Argument("path" if is_path else group, found[group], found.start(group), name)


def _of_command(step: str) -> Iterator[Argument]:
    for found in _IN_COMMAND.finditer(step):
        if group := found.lastgroup:
            value = found[group]
            other = "word" if group == "bare" and re.fullmatch("[a-z-]+", value) else "text"
            kind = next((kind for kind, form in _KINDS.items() if form.fullmatch(value)), other)
            yield Argument(kind, value, found.start(group))

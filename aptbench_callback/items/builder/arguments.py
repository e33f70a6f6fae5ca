"""Gives a step a wrong argument, of the same kind as the right one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from random import Random

from aptbench_callback.items.builder.paths import creates_file, same_file
from aptbench_callback.items.builder.secrets import REDACTED

# A flag's own number is left out, as `head -20` is as good as `head -10`.
_ARGUMENT = re.compile(
    r"""(?x)
    (?<![\w./@-])(?P<path>(?:\.{0,2}/)?(?:[\w.-]+/)*[\w-]+\.[A-Za-z]\w{0,4})(?![\w(./])
    | (?:\b(?P<name>\w+)=)?(?P<quote>["'])(?!EOF)
        (?P<string>(?:(?!(?P=quote))[^\\]|\\.){2,80})(?P=quote)
    | (?<![\w./-])(?P<number>\d\d+|(?<==)\d)(?![\w.>])
    | (?<=\ )(?P<word>/?[A-Za-z_][\w/-]{2,})(?=\ |$)
    """
)
_FILE_NAME = re.compile(r"[\w./-]+\.[A-Za-z]\w{0,4}")


class Arguments:
    def __init__(self, own: Iterable[str], foreign: Iterable[str]) -> None:
        """Values are taken from the run's own texts where those have one to offer."""
        self._pools = [_values_by_kind(own), _values_by_kind(foreign)]

    def spoil(self, step: str, rng: Random) -> str | None:
        found = list(_arguments(step))
        if creates_file(step):  # a new file could as well have another name
            found = [argument for argument in found if argument[0] != "path"]
        rng.shuffle(found)
        for kind, start, end in sorted(found, key=lambda argument: argument[0] == "word"):
            if other := self._other(kind, step[start:end], rng):
                return step[:start] + other + step[end:]
        return None

    def _other(self, kind: str, value: str, rng: Random) -> str | None:
        if kind == "number":  # every digit, as a nearby line number would do as well
            return "".join(rng.choice("123456789".replace(digit, "")) for digit in value)
        for pool in self._pools:
            if others := [o for o in pool[kind] if not same_file(_bare(o), _bare(value))]:
                return rng.choice(
                    [o for o in others if o[0] in "./" and o[0] == value[0]] or others
                )
        if kind not in ("path", "word") and (last := re.search(r"\d(?=\D*$)", value)):
            digit = rng.choice("12345678".replace(last[0], ""))
            return value[: last.start()] + digit + value[last.end() :]
        return None


def _bare(value: str) -> str:
    return value.replace("/./", "/").lstrip("./").casefold()


def _arguments(step: str) -> Iterator[tuple[str, int, int]]:
    """The kind and place of each. The command's own name is not one."""
    for found in _ARGUMENT.finditer(step):
        group = next(name for name in ("path", "string", "number", "word") if found[name])
        kind = group
        if group == "string":
            is_file = _FILE_NAME.fullmatch(found[group])
            kind = "path" if is_file else f"{found['name'] or ''}={found['quote']}"
        if found.start() and REDACTED not in found[group]:
            yield kind, *found.span(group)


def _values_by_kind(texts: Iterable[str]) -> dict[str, list[str]]:
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for text in texts:
        for kind, start, end in _arguments(text):
            values[kind][text[start:end]] = None
    return defaultdict(list, {kind: list(found) for kind, found in values.items()})

"""A few people and files in memory, and the calls that act on them. No call is run as code."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

# Names and values are two of these. No English word that the world uses is spelled so.
SYLLABLES = [consonant + vowel for consonant in "bdjklmnrstv" for vowel in "aiou"]

_MADE_UP = re.compile(rf"\b(?:{'|'.join(SYLLABLES)}){{2}}\b")
_CALL = re.compile(r"(?:action:)?[\s`]*(\w+)\s*\(([^()]*)\)[\s`.;]*")
_DECORATION = re.compile(r"""["'`“”‘’]|\w+\s*=""")
ERROR, NOBODY, BUSY = "error: ", "nobody", "busy, try again"
Cell = tuple[str, str]  # a person and a field, a file and "text", or what was searched for


class Call(NamedTuple):
    tool: str
    arguments: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.tool}({', '.join(self.arguments)})"


def parse(line: str) -> Call | None:
    """Letter case, quotes, spaces, `name=` and a full stop do not matter: no tier tests those."""
    if not (found := _CALL.fullmatch(line.lower())):
        return None
    inside = _MADE_UP.sub(lambda word: word[0].capitalize(), _DECORATION.sub("", found[2]))
    arguments = tuple(part.strip().removesuffix(".") for part in inside.split(","))
    return Call(found[1], arguments if any(arguments) else ())


class _RefusedError(Exception):
    """Becomes the call's result. It never quotes the model, so results stay short."""


@dataclass
class World:
    people: dict[str, dict[str, str]]
    files: dict[str, str] = field(default_factory=dict)
    messages: list[tuple[str, str]] = field(default_factory=list)
    faults: dict[tuple[str, str], str] = field(default_factory=dict)  # by tool and first argument
    codes: dict[str, str] = field(default_factory=dict)  # of the people who are locked
    # Searches that answer the task's question about a cell, even where they find nobody.
    rules_out: dict[Cell, list[Cell]] = field(default_factory=dict)
    seen: set[Cell] = field(default_factory=set, repr=False)

    def perform(self, call: Call) -> str:
        tool = TOOLS[call.tool]
        if len(call.arguments) != len(tool.parameters):
            return f"{ERROR}use {Call(call.tool, tool.parameters)}"
        if fault := self.faults.get(target := (call.tool, call.arguments[0])):
            if fault == BUSY:
                del self.faults[target]
            return ERROR + fault
        try:
            return tool.act(self, *call.arguments)
        except _RefusedError as refusal:
            return f"{ERROR}{refusal}"

    def get(self, name: str, field: str) -> str:
        value = self._person(name, field)[field]
        self.seen.add((name, field))
        return value

    def find(self, field: str, value: str) -> str:
        names = [name for name in self.people if self._person(name, field)[field] == value]
        self.seen |= {(field, value), *((name, field) for name in names)}
        self.seen.update(self.rules_out.get((field, value), ()))
        return " ".join(names) or NOBODY

    def change(self, name: str, field: str, value: str) -> str:
        if field == "coins":
            raise _RefusedError("coins move only by pay")
        self._person(name, field)[field] = value
        return "ok"

    def read(self, file: str) -> str:
        if file not in self.files:
            raise _RefusedError("no such file")
        self.seen.add((file, "text"))
        return self.files[file]

    def send(self, name: str, text: str) -> str:
        self._person(name)
        self.messages.append((name, text))
        return "ok"

    def pay(self, payer: str, payee: str, coins: str) -> str:
        source, target, amount = self._person(payer), self._person(payee), _require_number(coins)
        if amount <= 0:
            raise _RefusedError("pay at least 1")
        if amount > int(source["coins"]):
            self.seen.add((payer, "coins"))
            raise _RefusedError("too few coins")
        source["coins"] = str(int(source["coins"]) - amount)
        target["coins"] = str(int(target["coins"]) + amount)
        return "ok"

    def add(self, first: str, second: str) -> str:
        return str(_require_number(first) + _require_number(second))

    def unlock(self, name: str, code: str) -> str:
        self._person(name)
        if self.codes.get(name, code) != code:
            raise _RefusedError("wrong code")
        if name in self.codes:
            self.faults.pop(("get", name), None)
        return "ok"

    def _person(self, name: str, field: str = "coins") -> dict[str, str]:
        if name not in self.people:
            raise _RefusedError("no such person")
        if field not in self.people[name]:
            raise _RefusedError("no such field")
        return self.people[name]


def as_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else None


def _require_number(text: str) -> int:
    if (number := as_number(text)) is None:
        raise _RefusedError("not a number")
    return number


class Tool(NamedTuple):
    act: Callable[..., str]
    parameters: tuple[str, ...]
    purpose: str


TOOLS = {
    "get": Tool(World.get, ("name", "field"), "a person's city, team, desk, boss or coins"),
    "find": Tool(World.find, ("field", "value"), "the people who have that value"),
    "set": Tool(World.change, ("name", "field", "value"), "changes a field"),
    "read": Tool(World.read, ("file",), "a file's text"),
    "send": Tool(World.send, ("name", "text"), "sends a message"),
    "pay": Tool(World.pay, ("payer", "payee", "coins"), "moves coins"),
    "add": Tool(World.add, ("number", "number"), "their sum"),
    "unlock": Tool(World.unlock, ("name", "code"), "opens a locked person's fields"),
}

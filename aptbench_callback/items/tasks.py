"""What a task is, and how its template and rows are read."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import read_text

Ability = Literal["planning", "action", "atomic"]
AnswerKind = Literal["letter", "command", "phrase", "letter set", "verdict"]
ABILITIES: tuple[str, ...] = get_args(Ability)

PLACEHOLDER = re.compile(r"\$([A-Z][A-Z0-9_]*)\$")
_QUESTION_FIELDS = ("execution_plan", "query", "question")


class Task(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    ability: Ability | None  # with none, it counts only for its domain
    domain: str
    answer: AnswerKind
    template: str
    rows: str
    fields: dict[str, str]
    gold: str = "answer"
    new_tokens: PositiveInt | None = None
    long: bool = False
    option_text: bool = True
    letters: Annotated[str, Field(pattern="^[A-Z]*$")] = ""  # if named, read by the later rule
    block_start: str | None = None  # of each shot and the query, where a preamble comes first
    question: str | None = None  # the field that several rows may share
    rouge: bool = False  # as for a phrase

    @property
    def has_rouge(self) -> bool:
        return self.rouge or self.answer == "phrase"

    @property
    def budget(self) -> int:
        return self.new_tokens or (30 if self.answer in ("command", "phrase") else 10)

    @property
    def has_bpb(self) -> bool:
        return self.answer != "letter set" and self.option_text


@dataclass(frozen=True)
class Template:
    shots: tuple[str, ...]
    query: str
    preamble: str = ""


@dataclass(frozen=True)
class Item:
    task: Task
    row: int
    values: dict[str, str]  # by placeholder
    gold: str  # a letter set is joined with commas
    cluster: str
    question: str | None = None  # what several rows may be about


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def read_template(task: Task, path: Path) -> Template:
    text = read_text(path, limit_mib=16).lstrip("\n")
    # Editors add and drop final newlines. Only a command starts on a line of its own.
    text = text.rstrip() + ("\n" if task.answer == "command" else "")
    start = task.block_start or text.partition("\n")[0].rstrip()
    preamble, *blocks = re.split(f"(?m)^(?={re.escape(start)})", text)
    *shots, query = blocks or [""]
    required = [*task.fields, *(["CHOICES"] if task.answer.startswith("letter") else [])]
    found = PLACEHOLDER.findall(query)
    if absent := [name for name in required if name not in found]:
        raise UsageError(
            f"{path}: the last block has no ${absent[0]}$. A template is its shots and then the "
            "query, and each of them starts with the file's first line."
        )
    if unknown := [name for name in found if name not in task.fields]:
        raise UsageError(f"{path}: ${unknown[0]}$ is not among the fields of {task.name}.")
    return Template(tuple(shot for shot in shots if shot), query, preamble)


def read_rows(task: Task, path: Path) -> list[Item]:
    items: list[Item] = []
    # Not splitlines(): JSON strings may hold other line separators.
    for number, line in enumerate(read_text(path, limit_mib=1024).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            items.append(_item(task, len(items), json.loads(line)))
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path}, line {number}: not JSON ({error.msg}). Each line must hold one object."
            ) from error
        except RecursionError as error:
            raise UsageError(f"{path}, line {number}: nested past 900 levels.") from error
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}.") from error
    if not items:
        raise UsageError(f"{path} holds no rows.")
    return items


def _item(task: Task, row: int, content: Any) -> Item:
    if not isinstance(content, dict):
        raise ValueError("each line must hold one JSON object")
    content = {key.strip().lower(): value for key, value in content.items()}

    def text(name: str, *, letters: bool = False) -> str:
        value = content.get(name.lower())
        if value is None:
            raise ValueError(f"the field {name!r} is missing")
        if letters and isinstance(value, list):
            return ",".join(map(str, value))
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise ValueError(f"the field {name!r} must be a string, not {type(value).__name__}")
        return str(value)

    gold = text(task.gold, letters=task.answer == "letter set").strip()
    if task.answer.startswith("letter"):
        gold = re.sub(r"[\s()]", "", gold).upper()
    gold = gold.lower() if task.answer == "verdict" else gold
    names = [task.question.lower()] if task.question else _QUESTION_FIELDS
    question = next((str(content[n]).strip() for n in names if content.get(n)), None)
    named = content.get("cluster")
    shared = question if named in (None, "") else str(named).strip()
    return Item(
        task=task,
        row=row,
        values={placeholder: text(name).strip() for placeholder, name in task.fields.items()},
        gold=gold,
        cluster=short_hash(shared or f"{task.name}:{row}"),
        question=question,
    )


def render(template: Template, item: Item, shots: int) -> str:
    """The first `shots` shots, then the query."""
    return template.preamble + "".join(template.shots[:shots]) + _fill(template.query, item)


def render_without_options(template: Template, item: Item) -> str:
    """The query alone, ending where an option's text can follow in place of its letter."""
    lines = [line for line in template.query.split("\n") if "$CHOICES$" not in line]
    return _fill("\n".join(lines).removesuffix("(").rstrip(" "), item)


def _fill(text: str, item: Item) -> str:
    # One pass, so that item text that looks like a placeholder stays as it is.
    return PLACEHOLDER.sub(lambda found: item.values[found[1]], text)

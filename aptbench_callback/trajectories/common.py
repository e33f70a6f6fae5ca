"""What several formats share."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from aptbench_callback.trajectories.trajectory import Step

Record = dict[str, Any]

_OTHER_ROLES = {"system", "developer", "user", "tool", "exit"}
_SHELLS = {"bash", "shell", "sh", "execute_bash", "bash_command", "run", "run_command", "terminal"}
_NOT_ARGUMENTS = {"security_risk", "thought"}
_ENDINGS = {"finish", "final_answer", "submit", "submit_answer", "answer", "done"}
_ANSWER_NAMES = ("answer", "final_answer", "result")
_TOOL_NAMES = ("function_name", "name", "toolName", "tool_name")
IDS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "id")
_OPENS_JSON = re.compile(r'\s*(?:\[\s*[\[{"\]]|\{\s*["}])')


class UnreadCallsError(Exception):
    """To read on would lose actions without a word. The message names the calls' form."""


class Call(NamedTuple):
    action: str
    id: Any = None
    closing: str = ""  # what a call that ends the run tells the user


class Turns:
    """A run's steps, in the order in which a reader meets them."""

    def __init__(self) -> None:
        self.requests: list[str] = []  # what the user said before the first step
        self.steps: list[Step] = []
        self.waiting: list[tuple[Any, Step]] = []  # calls with no result yet, and their ids
        self.closing = ""

    def add_user_message(self, said: str) -> None:
        if self.steps:
            self.steps[-1].user = text([self.steps[-1].user, said])
        else:
            self.requests.append(said)

    def add_reply(self, said: str, reasoning: str = "") -> None:
        self.steps.append(Step(said, kind="reply", reasoning=reasoning))
        self.closing = said

    def add_calls(self, calls: Sequence[Call], thought: str = "", reasoning: str = "") -> None:
        """Those that the agent made together."""
        self.waiting = []
        for number, call in enumerate(calls):
            self.steps.append(Step(call.action, thought, batched=number > 0, reasoning=reasoning))
            self.waiting.append((call.id, self.steps[-1]))
            self.closing = call.closing

    def answered_by(self, message: Record) -> Step | None:
        """The waiting call that a result is for: by its id, or else by order, as ids recur."""
        ids = [id_ for id_, _ in self.waiting]
        id_ = message.get("tool_call_id") or message.get("call_id")
        return self.waiting.pop(ids.index(id_) if id_ in ids else 0)[1] if ids else None


def first(fields: Record, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, [])), None)


def within(content: Any, *names: str) -> Any:
    """The value at a path of keys, or None."""
    for name in names:
        content = content.get(name) if isinstance(content, dict) else None
    return content


def text(content: Any) -> str:
    """A string, or the text of a list of parts."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text, content)))
    if isinstance(content, dict) and "type" in content:
        return text(content.get("text") or content.get("content"))
    if isinstance(content, str | None):
        return content or ""
    return json.dumps(content, ensure_ascii=False)


def decoded(value: Any, object_hook: Callable[[Record], Any] | None = None) -> Any:
    """The list or object that a string holds as JSON, or else the value itself."""
    if isinstance(value, str) and _OPENS_JSON.match(value):
        with suppress(ValueError, RecursionError):
            return json.loads(value, object_hook=object_hook)
    return value


def reasoning(message: Record) -> str:
    """What a reasoning model wrote before its message."""
    fields = (message.get(name) for name in ("reasoning_content", "reasoning", "thinking"))
    return next(filter(None, map(text, fields)), "")


def integer(value: Any) -> int | None:
    """Also from 1.0 or "1", as exports through data frames leave it."""
    found = re.fullmatch(r"(-?\d{1,18})(\.0+)?", str(value).strip())
    return value if isinstance(value, int) else int(found[1]) if found else None


def between(whole: str, *bounds: tuple[str, str]) -> str:
    """The task inside an agent's prompt template: the text within the first pair of patterns."""
    for start, end in bounds:
        if found := re.search(rf"{start}(.*?)(?:{end}|\Z)", whole, re.DOTALL):
            return found[1].strip()
    return whole.strip()


def parse_arguments(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except json.JSONDecodeError:
        return arguments  # a model's broken call is still what it did


def read_call(fields: Any) -> Call:
    """A shell tool's command as it is, and any other call as `name(argument=value, …)`."""
    tool = within(fields, "function") or within(fields, "custom") or fields
    if not isinstance(tool, dict) or not (name := first(tool, *_TOOL_NAMES)):
        raise UnreadCallsError("a call with no `name`")
    arguments = parse_arguments(first(tool, "arguments", "input", "args", "parameters"))
    if not isinstance(arguments, dict):
        return Call(f"{name}({text(arguments)})", first(fields, *IDS))
    action = arguments.get("command", arguments.get("keystrokes", arguments.get("cmd")))
    if name.lower() not in _SHELLS or not isinstance(action, str):
        shown = [key for key in arguments if name == "think" or key not in _NOT_ARGUMENTS]
        pairs = (f"{key}={json.dumps(arguments[key], ensure_ascii=False)}" for key in shown)
        action = f"{name}({', '.join(pairs)})"
    answer = next((text(arguments[n]) for n in _ANSWER_NAMES if n in arguments), "")
    closing = f"<answer>{answer}</answer>" if answer else text(arguments.get("message"))
    return Call(action, first(fields, *IDS), closing if name.lower() in _ENDINGS else "")


def calls_in(message: Record) -> list[Call]:
    listed = message.get("tool_calls") or filter(None, [message.get("function_call")])
    return [read_call(decoded(call)) for call in listed]


def speaker(entry: Record) -> str:
    return text(entry.get("role") or entry.get("from") or entry.get("source")).strip().lower()


def is_agents(message: Record, agent: str = "assistant") -> bool:
    """Refuses an unknown role: that may be the agent, the user with the task, or a tool."""
    role = speaker(message)
    if role != agent and role not in _OTHER_ROLES and not message.get("call_id"):
        raise ValueError(f"a message has the unknown role `{role[:40]}`")
    return role == agent

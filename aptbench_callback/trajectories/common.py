"""What several formats share."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from aptbench_callback.items.tasks import short_hash
from aptbench_callback.trajectories.trajectory import Step

Record = dict[str, Any]

_OTHER_ROLES = {"system", "developer", "user", "tool", "exit"}
_SHELLS = {"bash", "shell", "sh", "execute_bash", "bash_command", "run", "run_command", "terminal"}
_NOT_ARGUMENTS = {"security_risk", "thought"}
_ENDINGS = {"finish", "final_answer", "submit", "submit_answer", "answer", "done"}
_ANSWER_NAMES = ("answer", "final_answer", "result")
_ID_PLACES = ("instance_id", "replay_config.problem_statement.id", "task_id", "id", "session_id")
_ENDED_WELL = re.compile(r"submitted|(succe\w+|completed?|finished|done|ok|0)$", re.IGNORECASE)
_OUTCOME_PLACES = (
    *("", "report", "test_result report", "test_result", "info", "extra", "metadata"),
    *("reward_info", "info reward_info"),
)
_VERDICTS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_OPENS_JSON = re.compile(r'\s*(?:\[\s*[\[{"\]]|\{\s*["}])')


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


def call_text(name: str, arguments: Any) -> str:
    """A shell tool's command as it is, and any other call as `name(argument=value, …)`."""
    arguments = parse_arguments(arguments)
    if not isinstance(arguments, dict):
        return f"{name}({text(arguments)})"
    command = arguments.get("command", arguments.get("keystrokes", arguments.get("cmd")))
    if name.lower() in _SHELLS and isinstance(command, str):
        return command
    shown = {key: value for key, value in arguments.items() if key not in _NOT_ARGUMENTS}
    shown = arguments if name == "think" else shown
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in shown.items())
    return f"{name}({', '.join(pairs)})"


def closing_words(name: str, arguments: Any) -> str:
    """What a call that ends the run tells the user."""
    arguments = parse_arguments(arguments)
    if name.lower() not in _ENDINGS or not isinstance(arguments, dict):
        return ""
    if answer := next((text(arguments[n]) for n in _ANSWER_NAMES if n in arguments), ""):
        return f"<answer>{answer}</answer>"
    return text(arguments.get("message"))


def recorded_outcome(record: Mapping[str, Any]) -> bool | None:
    for names in (["resolved"], ["success", "reward"]):  # a test's verdict before any other
        paths = ((*place.split(), name) for place in _OUTCOME_PLACES for name in names)
        values = (str(within(record, *path)).strip().lower() for path in paths)
        # Any other reward is on a scale that we do not know.
        if verdicts := [_VERDICTS[value] for value in values if value in _VERDICTS]:
            return all(verdicts)
    # To submit is not to solve, but a run that stopped short of submitting has failed.
    status = text(within(record, "info", "exit_status") or record.get("exit_status"))
    return False if status and not _ENDED_WELL.match(status.strip()) else None


def recorded_id(record: Mapping[str, Any]) -> str:
    return _first_id(within(record, *place.split(".")) for place in _ID_PLACES)


def recorded_task(record: Mapping[str, Any], instructions: str) -> str:
    """A number names a task only within its set, which the system message stands for."""
    name = _first_id(record.get(place) for place in ("instance_id", "task_id"))
    return f"{name}-{short_hash(instructions)}" if name.isdigit() else name


def _first_id(values: Iterable[Any]) -> str:
    ids = (value if isinstance(value, str) else integer(value) for value in values)
    return next((str(id_) for id_ in ids if id_ is not None), "")


def speaker(entry: Record) -> str:
    return text(entry.get("role") or entry.get("from") or entry.get("source")).strip().lower()


def is_agents(message: Record, agent: str = "assistant") -> bool:
    """Refuses an unknown role: that may be the agent, the user with the task, or a tool."""
    role = speaker(message)
    if role != agent and role not in _OTHER_ROLES and not message.get("call_id"):
        raise ValueError(f"a message has the unknown role `{role[:40]}`")
    return role == agent


def first_user_text(messages: Sequence[Record]) -> str:
    return next((text(m.get("content")) for m in messages if speaker(m) == "user"), "")


def observe(step: Step, observation: str) -> None:
    step.observation = "\n".join(filter(None, (step.observation, observation)))


def add_user_message(step: Step, said: str) -> None:
    step.user = "\n".join(filter(None, (step.user, said)))


def pair_results(waiting: list[tuple[Any, Step]], message: Record) -> Step | None:
    """The waiting call that a tool message answers: by its id, or else by order, as ids recur."""
    ids = [id_ for id_, _ in waiting]
    id_ = message.get("tool_call_id") or message.get("call_id")
    return waiting.pop(ids.index(id_) if id_ in ids else 0)[1] if waiting else None

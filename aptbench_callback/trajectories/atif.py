"""The Agent Trajectory Interchange Format: one object with `schema_version` and `steps`."""

import json
import re

from aptbench_callback.trajectories import common
from aptbench_callback.trajectories.common import Record, text, within
from aptbench_callback.trajectories.trajectory import Step, Trajectory

_TASK_BOUNDS = ((r"\nTask Description:\n", r"\nCurrent terminal state:"),)
_XML_KEYSTROKES = re.compile(r"<keystrokes[^>]*>(.*?)</keystrokes>", re.DOTALL)


def recognises(record: Record) -> bool:
    return text(record.get("schema_version")).upper().startswith("ATIF")


def read(record: Record) -> Trajectory:
    if not re.match(r"ATIF-v1\b", record["schema_version"], re.IGNORECASE):
        raise ValueError(f"{record['schema_version']} is not read, only ATIF-v1")
    # OpenHands' `message` describes the action after it is done.
    messages_are_thoughts = "openhands" not in text(within(record, "agent", "name")).lower()
    requests: list[str] = []
    steps: list[Step] = []
    actions, closing = 0, ""
    for entry in record["steps"]:
        message = text(entry.get("message"))
        if common.speaker(entry) == "user" and steps:
            common.add_user_message(steps[-1], message)
        elif common.speaker(entry) == "user":
            requests.append(message)
        elif common.is_agents(entry, "agent"):
            own = _steps(entry, message, messages_are_thoughts)
            for step in own:
                step.copied = bool(entry.get("is_copied_context"))
            steps += own
            actions += not own[0].copied
            closing = message if own[0].kind == "reply" else ""
            for call in entry.get("tool_calls") or []:
                closing = common.closing_words(call["function_name"], call.get("arguments"))
    task = common.between(requests[0], *_TASK_BOUNDS) if requests else ""
    # A continuation's hand-over is history, so that all parts of a run have one task.
    handover = [Step("", user=said, copied=True) for said in requests[1:]]
    continued = bool(record.get("continued_trajectory_ref"))
    return Trajectory("atif", task, handover + steps, actions, closing=closing, continued=continued)


def _steps(entry: Record, message: str, message_is_thought: bool) -> list[Step]:
    reasoning, calls = common.reasoning(entry), entry.get("tool_calls") or []
    thought = message if message_is_thought else ""
    steps = [
        Step(
            common.call_text(call["function_name"], call.get("arguments")),
            thought,
            reasoning=reasoning,
        )
        for call in calls
    ] or _terminus_steps(message, reasoning)
    for step in steps[1:]:
        step.batched = True
    by_id = {call.get("tool_call_id"): step for call, step in zip(calls, steps, strict=False)}
    for result in within(entry, "observation", "results") or []:
        step = by_id.get(result.get("source_call_id") or "", steps[-1])
        common.observe(step, text(result.get("content")))
        step.refused = step.observation.startswith("Previous response had parsing errors")
    return steps


def _terminus_steps(message: str, reasoning: str) -> list[Step]:
    """Terminus 2 puts its commands in the message. Any other message is a reply."""
    if typed := _XML_KEYSTROKES.findall(message):
        plan = common.between(message, ("<plan>", "</plan>"), (r"\A", "<commands>"))
        return [Step(keys, plan, reasoning=reasoning) for keys in typed]
    try:
        reply = json.loads(message[message.find("{") : message.rfind("}") + 1])
        typed = [text(command["keystrokes"]) for command in reply["commands"]]
    except (ValueError, LookupError, TypeError):
        return [Step(message, kind="reply", reasoning=reasoning)]
    thought = " ".join(text(reply.get(name)) for name in ("analysis", "plan"))
    idle = "mark_task_complete()" if reply.get("task_complete") else ""
    return [Step(keys, thought, reasoning=reasoning) for keys in typed or [idle]]

"""The Agent Trajectory Interchange Format: one object with `schema_version` and `steps`."""

import json
import re

from aptbench_callback.trajectories import common
from aptbench_callback.trajectories.common import Call, Record, Turns, text, within
from aptbench_callback.trajectories.trajectory import Step, Trajectory

_TASK_BOUNDS = (r"\nTask Description:\n", r"\nCurrent terminal state:")
_XML_KEYSTROKES = re.compile(r"<keystrokes[^>]*>(.*?)</keystrokes>", re.DOTALL)


def read(record: Record) -> Trajectory | None:
    if not (version := text(record.get("schema_version"))).upper().startswith("ATIF"):
        return None
    if not re.match(r"ATIF-v1\b", version, re.IGNORECASE):
        raise ValueError(f"{version} is not read, only ATIF-v1")
    # OpenHands' `message` describes the action after it is done.
    messages_are_thoughts = "openhands" not in text(within(record, "agent", "name")).lower()
    turns, actions = Turns(), 0
    for entry in record["steps"]:
        message, before = text(entry.get("message")), len(turns.steps)
        if common.speaker(entry) == "user":
            turns.add_user_message(message)
        elif common.is_agents(entry, "agent"):
            if calls := common.calls_in(entry):
                turns.add_calls(calls, message * messages_are_thoughts, common.reasoning(entry))
            else:
                _add_terminus_turn(turns, message, common.reasoning(entry))
            for step in turns.steps[before:]:
                step.copied = bool(entry.get("is_copied_context"))
            actions += not entry.get("is_copied_context")
            by_id = dict(turns.waiting) if calls else {}
            for result in within(entry, "observation", "results") or []:
                step = by_id.get(result.get("source_call_id") or "", turns.steps[-1])
                step.observation = text([step.observation, result.get("content")])
                step.refused = step.observation.startswith("Previous response had parsing errors")
    task = common.between(turns.requests[0], _TASK_BOUNDS) if turns.requests else ""
    # A continuation's hand-over is history, so that all parts of a run have one task.
    steps = [Step("", user=said, copied=True) for said in turns.requests[1:]] + turns.steps
    continued = bool(record.get("continued_trajectory_ref"))
    return Trajectory("atif", task, steps, actions, closing=turns.closing, continued=continued)


def _add_terminus_turn(turns: Turns, message: str, reasoning: str) -> None:
    """Terminus 2 puts its commands in the message. Any other message is a reply."""
    if typed := _XML_KEYSTROKES.findall(message):
        plan = common.between(message, ("<plan>", "</plan>"), (r"\A", "<commands>"))
        return turns.add_calls(list(map(Call, typed)), plan, reasoning)
    try:
        reply = json.loads(message[message.find("{") : message.rfind("}") + 1])
        typed = [text(command["keystrokes"]) for command in reply["commands"]]
    except (ValueError, LookupError, TypeError):
        return turns.add_reply(message, reasoning)
    thought = " ".join(text(reply.get(name)) for name in ("analysis", "plan"))
    idle = "mark_task_complete()" if reply.get("task_complete") else ""
    return turns.add_calls(list(map(Call, typed or [idle])), thought, reasoning)

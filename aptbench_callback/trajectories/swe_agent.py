"""SWE-agent's `.traj`: one object with `history`, and usually `trajectory` and `info`."""

import re

from aptbench_callback.trajectories import common
from aptbench_callback.trajectories.common import Record, text, within
from aptbench_callback.trajectories.trajectory import Step, Trajectory

_PROMPT_TAIL = re.compile(
    r"\s*\(Open file: [^\n]*\)\s*\(Current directory: [^\n]*\)\s*bash-\$\s*\Z"
)
_TASK_BOUNDS = (("ISSUE:", r"\nINSTRUCTIONS:"), ("<pr_description>", "</pr_description>"))


def recognises(record: Record) -> bool:
    history = record.get("history")
    return isinstance(history, list) and any(
        within(message, "role") and {"agent", "action", "message_type"} & set(message)
        for message in history
    )


def read(record: Record) -> Trajectory:
    history = [message for message in record["history"] if not message.get("is_demo")]
    steps = [
        Step(text(step.get("action")), text(step.get("thought")), text(step.get("observation")))
        for step in record.get("trajectory") or []
    ] or _from_history(history)
    for step in steps:
        step.refused = step.observation.startswith("Your output was not formatted correctly")
    last = steps[-1].observation if steps and steps[-1].action.strip() == "submit" else ""
    return Trajectory(
        format="swe-agent",
        task=common.between(common.first_user_text(history), *_TASK_BOUNDS),
        steps=steps,
        actions=len(steps),
        patch=text(within(record, "info", "submission")) or last,
    )


def _from_history(history: list[Record]) -> list[Step]:
    steps: list[Step] = []
    for message in history:
        if common.is_agents(message):
            action, thought = text(message.get("action")), text(message.get("thought"))
            steps.append(Step(action, thought, reasoning=common.reasoning(message)))
        elif steps:
            common.observe(steps[-1], _PROMPT_TAIL.sub("", text(message.get("content"))))
    return steps

"""mini-swe-agent's `.traj.json`: messages, bare or in an object."""

import re
from typing import Any

from aptbench_callback.trajectories import common, messages
from aptbench_callback.trajectories.common import Record, text, within
from aptbench_callback.trajectories.trajectory import Step, Trajectory

_BLOCK = re.compile(
    r"```(?:mswea_bash_command|bash)[ \t]*\r?\n(.*?)\r?\n```"
    r"|<mswea_bash_command>(.*?)</mswea_bash_command>",
    re.DOTALL,
)
_RETURN_CODE = re.compile(r"<returncode>(-?\d+)</returncode>")
_OUTPUT = re.compile(r"<output>\n?(.*)</output>", re.DOTALL)
_ENDS = re.compile(r"<output_head>\n?(.*)</output_head>.*?<output_tail>\n?(.*)</output_tail>", re.S)
_COMPLAINTS = ("Please always provide EXACTLY ONE action", "Format error:")
_TASK_BOUNDS = (
    (r"<pr_description>\s*(?:Consider the following PR description:)?", "</pr_description>"),
    ("Please solve this issue:", r"\nYou can execute bash commands"),
)


def recognises(record: Record) -> bool:
    listed = record.get("messages")
    return isinstance(listed, list) and (
        text(record.get("trajectory_format")).startswith("mini-swe-agent")
        or any(
            within(message, "extra", "actions")
            or text(within(message, "content")).startswith("<returncode>")
            or "```mswea_bash_command" in text(within(message, "content"))
            for message in listed
        )
    )


def read(record: Record) -> Trajectory:
    steps: list[Step] = []
    waiting: list[tuple[Any, Step]] = []
    for saved in record["messages"]:
        message = messages.response_as_openai(saved) if messages.is_response(saved) else saved
        if within(message, "extra", "actions") or common.is_agents(message):
            waiting = _calls(message)
            steps += [step for _, step in waiting]
        elif step := common.pair_results(waiting, message):
            _observe(step, message)
    submission = text(within(record, "info", "submission"))
    return Trajectory(
        format="mini-swe-agent",
        task=common.between(common.first_user_text(record["messages"]), *_TASK_BOUNDS),
        steps=steps,
        actions=len(steps),
        patch=submission or (steps[-1].observation if steps else ""),
    )


def _calls(message: Record) -> list[tuple[Any, Step]]:
    content = text(message.get("content"))
    blocks = list(_BLOCK.finditer(content))
    thought = content[: blocks[0].start()] if blocks else content
    thought = thought.strip().removeprefix("THOUGHT:")
    actions = within(message, "extra", "actions")
    if actions is None and message.get("tool_calls"):
        actions = [
            {"tool_call_id": call.get("id"), "command": common.call_text(**_function(call))}
            for call in message["tool_calls"]
        ]
    if actions is None:
        if len(blocks) != 1:  # the agent refuses such a reply, and runs nothing
            return [(None, Step("", thought, failed=True, refused=True))]
        actions = [{"command": blocks[0][1] or blocks[0][2]}]
    reasoning = common.reasoning(message)
    return [
        (
            action.get("tool_call_id"),
            Step(text(action["command"]), thought, batched=number > 0, reasoning=reasoning),
        )
        for number, action in enumerate(actions)
    ]


def _function(call: Record) -> Record:
    return {"name": call["function"]["name"], "arguments": call["function"].get("arguments")}


def _observe(step: Step, message: Record) -> None:
    content = text(message.get("content") or message.get("output"))
    code, output = _RETURN_CODE.search(content), _OUTPUT.search(content)
    raw = within(message, "extra", "raw_output")
    if raw is not None:
        step.observation = text(raw)
    elif ends := _ENDS.search(content):  # a long output, without the advice that comes with it
        step.observation = "[...]\n".join(ends.groups())
    else:
        step.observation = output[1] if output else content
    if content.startswith(_COMPLAINTS):
        step.failed = step.refused = True
    elif content.startswith("The last command <command>"):
        step.failed, step.observation = (
            True,
            f"The command timed out.\n{output[1] if output else ''}",
        )
    status = int(code[1]) if code else within(message, "extra", "returncode")
    if status is not None:
        step.failed = status != 0 and bool(step.observation.strip())  # not grep finding nothing

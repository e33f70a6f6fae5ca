"""The files of the SWE-agent family: its own `.traj`, and mini-swe-agent's `.traj.json`."""

import re

from aptbench_callback.trajectories import chat, common
from aptbench_callback.trajectories.common import Call, Record, Turns, text, within
from aptbench_callback.trajectories.trajectory import Step, Trajectory

_PROMPT_TAIL = re.compile(
    r"\s*\(Open file: [^\n]*\)\s*\(Current directory: [^\n]*\)\s*bash-\$\s*\Z"
)
_TASK_BOUNDS = (("ISSUE:", r"\nINSTRUCTIONS:"), ("<pr_description>", "</pr_description>"))
_BLOCK = re.compile(
    r"```(?:mswea_bash_command|bash)[ \t]*\r?\n(.*?)\r?\n```"
    r"|<mswea_bash_command>(.*?)</mswea_bash_command>",
    re.DOTALL,
)
_RETURN_CODE = re.compile(r"<returncode>(-?\d+)</returncode>")
_OUTPUT = re.compile(r"<output>\n?(.*)</output>", re.DOTALL)
_ENDS = re.compile(r"<output_head>\n?(.*)</output_head>.*?<output_tail>\n?(.*)</output_tail>", re.S)
_COMPLAINTS = ("Please always provide EXACTLY ONE action", "Format error:")
_MINI_TASK_BOUNDS = (
    (r"<pr_description>\s*(?:Consider the following PR description:)?", "</pr_description>"),
    ("Please solve this issue:", r"\nYou can execute bash commands"),
)


def read(record: Record) -> Trajectory | None:
    """One object with `history`, and usually `trajectory` and `info`."""
    if not isinstance(record.get("history"), list) or not any(
        within(message, "role") and {"agent", "action", "message_type"} & set(message)
        for message in record["history"]
    ):
        return None
    history = [message for message in record["history"] if not message.get("is_demo")]
    steps = [
        Step(text(step.get("action")), text(step.get("thought")), text(step.get("observation")))
        for step in record.get("trajectory") or []
    ]
    for message in [] if steps else history:
        if common.is_agents(message):
            action, thought = text(message.get("action")), text(message.get("thought"))
            steps.append(Step(action, thought, reasoning=common.reasoning(message)))
        elif steps:
            result = _PROMPT_TAIL.sub("", text(message.get("content")))
            steps[-1].observation = text([steps[-1].observation, result])
    for step in steps:
        step.refused = step.observation.startswith("Your output was not formatted correctly")
    task = common.between(_first_user_text(history), *_TASK_BOUNDS)
    last = steps[-1].observation if steps and steps[-1].action.strip() == "submit" else ""
    patch = text(within(record, "info", "submission")) or last
    return Trajectory("swe-agent", task, steps, len(steps), patch=patch)


def read_mini(record: Record) -> Trajectory | None:
    """Messages, bare or in an object."""
    messages = record.get("messages")
    if not isinstance(messages, list) or not (is_mini_file(record) or any(map(_is_mini, messages))):
        return None
    turns = Turns()
    for message in map(chat.opened, messages):
        if within(message, "extra", "actions") or common.is_agents(message):
            _add_reply(turns, message)
        elif step := turns.answered_by(message):
            _observe(step, message)
    task, steps = common.between(_first_user_text(messages), *_MINI_TASK_BOUNDS), turns.steps
    patch = text(within(record, "info", "submission")) or (steps[-1].observation if steps else "")
    return Trajectory("mini-swe-agent", task, steps, len(steps), patch=patch)


def is_mini_file(record: Record) -> bool:
    return text(record.get("trajectory_format")).startswith("mini-swe-agent")


def _is_mini(message: Record) -> bool:
    content = text(within(message, "content"))
    is_marked = content.startswith("<returncode>") or "```mswea_bash_command" in content
    return is_marked or bool(within(message, "extra", "actions"))


def _first_user_text(messages: list[Record]) -> str:
    return next((text(m.get("content")) for m in messages if common.speaker(m) == "user"), "")


def _add_reply(turns: Turns, message: Record) -> None:
    content = text(message.get("content"))
    blocks = list(_BLOCK.finditer(content))
    thought = content[: blocks[0].start()] if blocks else content
    thought = thought.strip().removeprefix("THOUGHT:")
    if (actions := within(message, "extra", "actions")) is not None:
        calls = [Call(text(action["command"]), action.get("tool_call_id")) for action in actions]
    elif not (calls := common.calls_in(message)) and len(blocks) == 1:
        calls = [Call(text(blocks[0][1] or blocks[0][2]))]
    if calls or actions is not None:
        turns.add_calls(calls, thought, common.reasoning(message))
    else:  # the agent refuses such a reply, and runs nothing
        turns.add_calls([Call("")], thought)
        turns.steps[-1].failed = turns.steps[-1].refused = True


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
        step.failed = True
        step.observation = f"The command timed out.\n{output[1] if output else ''}"
    status = int(code[1]) if code else within(message, "extra", "returncode")
    if status is not None:
        step.failed = status != 0 and bool(step.observation.strip())  # not grep finding nothing

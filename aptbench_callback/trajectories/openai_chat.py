"""OpenAI chat messages: a bare list, a record's `messages`, or tau-bench's `traj`."""

import re
from typing import Any

from aptbench_callback.trajectories import common
from aptbench_callback.trajectories.common import Record, within
from aptbench_callback.trajectories.messages import UnreadCallsError
from aptbench_callback.trajectories.trajectory import Step, Trajectory

_CALL_IN_TEXT = re.compile(
    r"<tool_call>|<function=|<function_calls>|<execute_\w+>|\[TOOL_CALLS\]|<\|python_tag\|>"
    r"|^Action Input:",
    re.MULTILINE,
)
_END_OF_CHAT = "###STOP###"  # tau-bench's simulated user


def recognises(record: Record) -> bool:
    messages = record.get("messages")
    return isinstance(messages, list) and any(within(message, "role") for message in messages)


def read(record: Record) -> Trajectory:
    opening: list[Record] = []  # a request may take several turns to make
    steps: list[Step] = []
    waiting: list[tuple[Any, Step]] = []
    closing = instructions = ""
    for message in record["messages"]:
        role, content = message["role"], message["content"]
        content = content.replace(_END_OF_CHAT, "") if role == "user" else content
        reasoning = common.reasoning(message)
        if role == "assistant" and (calls := _calls(message)):
            actions = [(id_, common.call_text(name, arguments)) for id_, name, arguments in calls]
            waiting = [
                (id_, Step(action, content, batched=number > 0, reasoning=reasoning))
                for number, (id_, action) in enumerate(actions)
            ]
            steps += [step for _, step in waiting]
            closing = common.closing_words(*calls[-1][1:])
        elif role in ("system", "developer") and not steps:
            instructions = f"{instructions}\n{content}"
        elif role == "tool":
            if step := common.pair_results(waiting, message):
                step.observation, step.failed = content, message.get("is_error") or None
        elif role in ("user", "assistant") and not steps:
            opening.append(message | {"content": content})
        elif role == "assistant" and content:
            steps.append(Step(content, kind="reply", reasoning=reasoning))
            closing = content
        elif role == "user":
            common.add_user_message(steps[-1], content)
        elif content and role not in ("system", "developer"):  # it may be the agent, or a tool
            raise ValueError(f"a message has the unknown role `{role[:40]}`")
    if not steps:
        _require_no_calls(record["messages"])
    turns = [f"{message['role'].capitalize()}: {message['content']}" for message in opening]
    request, *replies = _as_steps(opening)
    return Trajectory(
        format="tau-bench" if "traj" in record else "openai-chat",
        task=opening[0]["content"] if len(opening) == 1 else "\n".join(turns),
        steps=steps,
        actions=sum(step.kind == "call" for step in steps),
        closing=closing,
        instructions=instructions,
        request=request.user,
        opening=replies,
    )


def _as_steps(messages: list[Record]) -> list[Step]:
    """The first step holds only what the user said before any reply."""
    steps = [Step("")]
    for message in messages:
        if message["role"] == "user":
            common.add_user_message(steps[-1], message["content"])
        else:
            steps.append(
                Step(message["content"], kind="reply", reasoning=common.reasoning(message))
            )
    return steps


def _require_no_calls(messages: list[Record]) -> None:
    for message in messages:
        if message["role"] == "assistant" and (mark := _CALL_IN_TEXT.search(message["content"])):
            raise UnreadCallsError(f"calls written in the text, with `{mark[0]}`")
    for message in messages:
        if fields := [n for n, value in message.items() if value and re.search("(?i)calls?$", n)]:
            raise UnreadCallsError(f"the field `{fields[0][:40]}`")
        if message["role"] == "tool":
            raise UnreadCallsError("tool results, and no `tool_calls` before them")


def _calls(message: Record) -> list[tuple[Any, str, Any]]:
    legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
    calls = []
    for call in message.get("tool_calls") or legacy:
        tool = call.get("function") or call.get("custom") or call
        if not tool.get("name"):
            raise UnreadCallsError("`tool_calls` with no `name`")
        other = tool.get("input", tool.get("args"))
        calls.append((call.get("id"), tool["name"], tool.get("arguments", other)))
    return calls

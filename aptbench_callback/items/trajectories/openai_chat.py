"""OpenAI chat messages: a bare list, or a record's `messages`."""

from typing import Any

from aptbench_callback.items.trajectories import common
from aptbench_callback.items.trajectories.common import Record, text, within
from aptbench_callback.items.trajectories.trajectory import Step, Trajectory


def recognises(record: Record) -> bool:
    messages = record.get("messages")
    return isinstance(messages, list) and any(within(message, "role") for message in messages)


def read(record: Record) -> Trajectory:
    opening: list[tuple[str, str]] = []  # a request may take several turns to make
    steps: list[Step] = []
    waiting: list[tuple[Any, Step]] = []
    closing = instructions = ""
    for message in record["messages"]:
        role, content = text(message.get("role")).lower(), text(message.get("content"))
        if role == "assistant" and (calls := _calls(message)):
            thought = content or text(message.get("reasoning_content") or message.get("reasoning"))
            waiting = [
                (id_, Step(common.call_text(name, arguments), thought, batched=number > 0))
                for number, (id_, name, arguments) in enumerate(calls)
            ]
            steps += [step for _, step in waiting]
            closing = common.closing_words(*calls[-1][1:])
        elif role in ("system", "developer") and not steps:
            instructions = f"{instructions}\n{content}"
        elif role in ("tool", "function"):
            if step := common.pair_results(waiting, message):
                step.observation = content
        elif role in ("user", "assistant") and not steps:
            opening.append((role, content))
        elif role == "assistant" and content:
            steps.append(Step(content, kind="reply"))
            closing = content
        elif role == "user":
            common.observe(steps[-1], f"User: {content}")
    turns = [f"{role.capitalize()}: {said}" for role, said in opening]
    return Trajectory(
        format="openai-chat",
        task=opening[0][1] if len(opening) == 1 else "\n".join(turns),
        steps=steps,
        actions=sum(step.kind == "call" for step in steps),
        closing=closing,
        instructions=instructions,
    )


def _calls(message: Record) -> list[tuple[Any, str, Any]]:
    legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
    calls = []
    for call in message.get("tool_calls") or legacy:
        tool = call.get("function") or call.get("custom") or call
        other = tool.get("input", tool.get("args"))
        calls.append((call.get("id"), tool["name"], tool.get("arguments", other)))
    return calls

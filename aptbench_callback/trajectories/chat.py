"""Chat logs: OpenAI's messages, tau-bench's `traj`, and others that are rewritten as those."""

import re
from collections.abc import Iterator
from typing import Any

from aptbench_callback.trajectories import common
from aptbench_callback.trajectories.common import Record, UnreadCallsError, first, text, within
from aptbench_callback.trajectories.trajectory import Trajectory

_CHATS = ("messages", "traj", "conversations", "contents", "input")
TURN_LISTS = (*_CHATS, "trajectory", "history", "events", "steps")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "ai", "model", "agent"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_response", "function_result"), "tool"),
}
# Types of content blocks, and of messages that hold one call. Lower case, without _ or -.
_CALLS = {"tooluse", "toolcall", "functioncall", "customtoolcall", "servertooluse", "mcptooluse"}
_RESULTS = ("toolresult", "functionresponse", "functioncalloutput", "customtoolcalloutput")
_THOUGHTS = {"thinking", "reasoning"}
_WRITTEN = {"text", "inputtext", "outputtext", *_THOUGHTS}
_TEXT_FIELDS = {"text", "thought", "thoughtSignature"}
_CALL_IN_TEXT = re.compile(
    r"<tool_call>|<function=|<function_calls>|<execute_\w+>|\[TOOL_CALLS\]|<\|python_tag\|>"
    r"|^Action Input:",
    re.MULTILINE,
)
_END_OF_CHAT = "###STOP###"  # tau-bench's simulated user


def is_item(value: Record) -> bool:
    """Whether this is an item of OpenAI's Responses API, which has a type and no role."""
    kind = _plain(value.get("type"))
    return kind in _THOUGHTS or kind.endswith(("call", "calloutput", "tooluse", "toolresult"))


def as_openai(record: Record) -> Record:
    """The record with `messages`, where it holds a chat."""
    # Beside a `history`, a `trajectory` is SWE-agent's.
    for name in _CHATS if record.get("history") else (*_CHATS, "trajectory"):
        listed = record.get(name)
        if isinstance(listed, list) and any(within(m, "role") or within(m, "from") for m in listed):
            system = [{"role": "system", "content": s} for s in [record.get("system")] if s]
            return record | {"messages": _joined([*system, *listed])}
    return record


def opened(message: Record) -> Record:
    """A whole reply of the Responses API, with its items under `output`, as one message."""
    if message.get("object") != "response" or not isinstance(message.get("output"), list):
        return message
    items = [own for item in message["output"] for own in _rewritten(item)]
    return message | {
        "role": "assistant",
        "content": text([item["content"] for item in items]),
        "reasoning_content": text([item.get("reasoning_content") for item in items]),
        "tool_calls": [call for item in items for call in item.get("tool_calls", [])],
    }


def _joined(messages: list[Record]) -> list[Record]:
    """A turn may be spread over several messages: reasoning, text, and then each call."""
    joined: list[Record] = []
    for message in (own for original in messages for own in _rewritten(original)):
        last = joined[-1] if joined else {}
        only_calls = message.get("tool_calls") and not message["content"]
        only_reasoned = not (last.get("content") or last.get("tool_calls"))
        if last.get("role") == message["role"] == "assistant" and (only_calls or only_reasoned):
            calls = [*(last.get("tool_calls") or []), *(message.get("tool_calls") or [])]
            reasoned = text([common.reasoning(last), common.reasoning(message)])
            last |= {name: value for name, value in message.items() if value}
            last |= {"tool_calls": calls, "reasoning_content": reasoned}
        else:
            joined.append(message)
    return joined


def _rewritten(message: Record) -> Iterator[Record]:
    message = opened(message)
    role = common.speaker(message)
    content = first(message, "content", "parts", "value")
    if _plain(role) in _CALLS:  # the content is the call, or several
        calls = common.parse_arguments(content) if content else message
        calls = calls if isinstance(calls, list) else [calls]
        yield {"role": "assistant", "content": "", "tool_calls": calls}
        return
    if is_item(message) and not message.get("tool_calls"):
        role, content = "assistant", [message]
    role = _ROLES.get(role, role)
    content = content if role == "tool" else _blocks_in(content)
    may_hide_calls = role == "assistant" and not message.get("tool_calls")
    said, thoughts, calls, results = [], [], [], []
    for block in content if isinstance(content, list) else [content]:
        kind, fields = _block(block)
        if kind in _CALLS:
            calls.append(fields)
        elif kind.endswith(_RESULTS):
            results.append(_result(fields))
        elif kind in _THOUGHTS:
            thoughts.append(text(first(fields, "thinking", "text", "content", "summary")))
        elif may_hide_calls and ("call" in kind or "tool" in kind):
            raise UnreadCallsError(f"type `{text(fields.get('type') or kind)[:40]}`")
        else:
            said.append(text(fields.get("text") if kind == "text" else block))
    own = {"role": role, "content": "\n".join(filter(None, said))}
    found = {"tool_calls": calls, "reasoning_content": "\n".join(thoughts)}
    if (calls or message.get("tool_calls")) and role not in ("assistant", "tool", "user"):
        raise UnreadCallsError(f"calls under the role `{role[:40]}`")
    yield from [] if calls else results  # a user's words follow the results of earlier calls
    if own["content"] or calls or not results:
        yield message | own | {name: value for name, value in found.items() if value}
    yield from results if calls else []  # of tools that the provider ran


def _blocks_in(content: Any) -> Any:
    """A table's column has one type, so blocks among plain messages are saved as JSON text."""
    blocks = common.decoded(content)
    for block in blocks if isinstance(blocks, list) else []:
        if _block(block)[0] in (*_CALLS, *_RESULTS) or _plain(within(block, "type")) in _WRITTEN:
            return blocks
    return content


def _block(block: Any) -> tuple[str, Record]:
    """A block's type and fields. Gemini and Bedrock give the type as the name of a field."""
    if not isinstance(block, dict):
        return "", {}
    if "type" in block:
        return _plain(block["type"]), block
    for name, fields in block.items():
        if _plain(name) in (*_CALLS, *_RESULTS) and isinstance(fields, dict):
            return _plain(name), fields
    return "text" if set(block) <= _TEXT_FIELDS else "", block


def _result(fields: Record) -> Record:
    content = first(fields, "content", "output", "result", "response")
    parts = content if isinstance(content, list) else [content]
    # A list of parts, or else a tool's own JSON.
    if all(
        isinstance(p, dict) and {"text", "json", "value"} & set(p) and len(p) < 3 for p in parts
    ):
        content = [text(first(part, "text", "json", "value")) for part in parts]
    return {
        "role": "tool",
        "tool_call_id": first(fields, *common.IDS),
        "content": text(content),
        "is_error": fields.get("is_error") or fields.get("status") == "error",
    }


def _plain(kind: Any) -> str:
    return kind.lower().replace("_", "").replace("-", "") if isinstance(kind, str) else ""


def read(record: Record) -> Trajectory | None:
    messages = record.get("messages")
    if not isinstance(messages, list) or not any(within(message, "role") for message in messages):
        return None
    opening, turns = common.Turns(), common.Turns()  # a request may take several turns to make
    request, instructions = [], ""
    for message in messages:
        role, content, reasoning = message["role"], message["content"], common.reasoning(message)
        if role == "assistant" and (calls := common.calls_in(message)):
            turns.add_calls(calls, content, reasoning)
        elif role == "assistant" and (content or not turns.steps):
            (turns if turns.steps else opening).add_reply(content, reasoning)
        elif role == "user":
            content = content.replace(_END_OF_CHAT, "")
            (turns if turns.steps else opening).add_user_message(content)
        elif role in ("system", "developer"):
            instructions += "" if turns.steps else f"\n{content}"
        elif role == "tool" and (step := turns.answered_by(message)):
            step.observation, step.failed = content, message.get("is_error") or None
        elif content and role != "tool":  # it may be the agent, or a tool
            raise ValueError(f"a message has the unknown role `{role[:40]}`")
        if role in ("user", "assistant") and not turns.steps:
            request.append(f"{role.capitalize()}: {content}")
    if not turns.steps:
        _require_no_calls(messages)
    return Trajectory(
        format="tau-bench" if "traj" in record else "openai-chat",
        task=request[0].partition(": ")[2] if len(request) == 1 else "\n".join(request),
        steps=turns.steps,
        actions=sum(step.kind == "call" for step in turns.steps),
        closing=turns.closing,
        instructions=instructions,
        request=text(opening.requests),
        opening=opening.steps,
    )


def _require_no_calls(messages: list[Record]) -> None:
    for message in messages:
        if message["role"] == "assistant" and (mark := _CALL_IN_TEXT.search(message["content"])):
            raise UnreadCallsError(f"calls written in the text, with `{mark[0]}`")
    for message in messages:
        if fields := [n for n, value in message.items() if value and re.search("(?i)calls?$", n)]:
            raise UnreadCallsError(f"the field `{fields[0][:40]}`")
        if message["role"] == "tool":
            raise UnreadCallsError("tool results, and no `tool_calls` before them")

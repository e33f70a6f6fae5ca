"""Rewrites other chat logs as OpenAI chat messages, so that one reader serves them all."""

from collections.abc import Iterator
from typing import Any

from aptbench_callback.trajectories.common import (
    Record,
    parse_arguments,
    reasoning,
    speaker,
    text,
    within,
)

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
_TEXT_FIELDS = {"text", "thought", "thoughtSignature"}
_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "id")


class UnreadCallsError(Exception):
    """To read on would lose actions without a word."""

    def __init__(self, form: str) -> None:
        super().__init__(f"its call format is not supported ({form})")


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


def is_response(message: Record) -> bool:
    """Whether this is a whole reply of the Responses API, with its items under `output`."""
    return message.get("object") == "response" and isinstance(message.get("output"), list)


def response_as_openai(response: Record) -> Record:
    items = [own for item in response["output"] for own in _rewritten(item)]
    return response | {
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
            reasoned = text([reasoning(last), reasoning(message)])
            last |= {name: value for name, value in message.items() if value}
            last |= {"tool_calls": calls, "reasoning_content": reasoned}
        else:
            joined.append(message)
    return joined


def _rewritten(message: Record) -> Iterator[Record]:
    message = response_as_openai(message) if is_response(message) else message
    role = speaker(message)
    content = _first(message, "content", "parts", "value")
    if _plain(role) in _CALLS:  # the content is the call, or several
        calls = parse_arguments(content) if content else message
        calls = calls if isinstance(calls, list) else [calls]
        yield {"role": "assistant", "content": "", "tool_calls": list(map(_call, calls))}
        return
    if is_item(message) and not message.get("tool_calls"):
        role, content = "assistant", [message]
    role = _ROLES.get(role, role)
    may_hide_calls = role == "assistant" and not message.get("tool_calls")
    said, thoughts, calls, results = [], [], [], []
    for block in content if isinstance(content, list) else [content]:
        kind, fields = _block(block)
        if kind in _CALLS:
            calls.append(_call(fields))
        elif kind.endswith(_RESULTS):
            results.append(_result(fields))
        elif kind in _THOUGHTS:
            thoughts.append(text(_first(fields, "thinking", "text", "content", "summary")))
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


def _call(fields: Any) -> Record:
    tool = within(fields, "function") or fields
    if not isinstance(tool, dict) or not (name := _first(tool, "name", "toolName", "tool_name")):
        raise UnreadCallsError("a call with no `name`")
    arguments = _first(tool, "arguments", "input", "args", "parameters")
    return {"id": _first(fields, *_IDS), "function": {"name": name, "arguments": arguments}}


def _result(fields: Record) -> Record:
    content = _first(fields, "content", "output", "result", "response")
    parts = content if isinstance(content, list) else [content]
    # A list of parts, or else a tool's own JSON.
    if all(
        isinstance(p, dict) and {"text", "json", "value"} & set(p) and len(p) < 3 for p in parts
    ):
        content = [text(_first(part, "text", "json", "value")) for part in parts]
    return {
        "role": "tool",
        "tool_call_id": _first(fields, *_IDS),
        "content": text(content),
        "is_error": fields.get("is_error") or fields.get("status") == "error",
    }


def _first(fields: Record, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, [])), None)


def _plain(kind: Any) -> str:
    return kind.lower().replace("_", "").replace("-", "") if isinstance(kind, str) else ""

"""OpenHands' events: a bare list, or the `history` of a resolver's or an evaluation's record."""

from typing import Any

from aptbench_callback.trajectories import common
from aptbench_callback.trajectories.common import Record, text, within
from aptbench_callback.trajectories.trajectory import Step, Trajectory

_BOOKKEEPING = {
    *("null", "system", "recall", "change_agent_state", "agent_state_changed"),
    *("condensation", "condensation_request", "condense"),
}
_NOT_ARGUMENTS = {
    *("action", "thought", "is_confirmed", "action_risk", "confirmation_state", "impl_source"),
    *("hidden", "blocking", "keep_prompt", "translated_ipython_code"),
}
_TASK_BOUNDS = (
    ("<issue_description>", "</issue_description>"),
    ("<pr_description>", "</pr_description>"),
    ("# Problem Statement", r"\nIMPORTANT: You should ONLY"),
)


def recognises(record: Record) -> bool:
    return any(
        isinstance(event.get("action"), str) and "role" not in event for event in events(record)
    )


def read(record: Record) -> Trajectory:
    requests: list[str] = []
    steps: list[Step] = []
    by_id: dict[Any, Step] = {}
    closing, response = "", None
    for event in events(record):
        name, arguments = event.get("action"), event.get("args") or event
        if (name or event.get("observation")) in _BOOKKEEPING:
            continue
        if name is None:
            if step := by_id.get(event.get("cause")) or (steps[-1] if steps else None):
                _observe(step, event)
        elif _is_users(event, requests, steps):
            said = text(arguments.get("content")) if name == "message" else ""
            if said and steps:
                common.add_user_message(steps[-1], said)
            elif said:
                requests.append(said)
        else:
            steps.append(step := _step(name, arguments, event))
            before, response = response, within(event, "tool_call_metadata", "model_response", "id")
            calls = common.integer(within(event, "tool_call_metadata", "total_calls_in_response"))
            step.batched = (calls or 1) > 1 and response == before
            if "id" in event:
                by_id[event["id"]] = step
            closing = _closing(name, arguments)
    return trajectory(record, requests, steps, closing)


def trajectory(record: Record, requests: list[str], steps: list[Step], closing: str) -> Trajectory:
    request = "\n".join(requests) or text(record.get("instruction"))
    return Trajectory(
        format="openhands",
        task=common.between(request, *_TASK_BOUNDS),
        steps=steps,
        actions=len(steps),
        id=_issue_id(record.get("issue")),
        patch=text(record.get("git_patch") or within(record, "test_result", "git_patch")),
        closing=closing,
    )


def events(record: Record) -> list[Record]:
    history = record.get("history") or record.get("events")
    entries = history if isinstance(history, list) else []
    # Older evaluations hold [action, observation] pairs.
    flat = (e for entry in entries for e in (entry if isinstance(entry, list) else [entry]))
    return [event for event in flat if isinstance(event, dict)]


def _is_users(event: Record, requests: list[str], steps: list[Step]) -> bool:
    if source := common.speaker(event):
        return source != "agent"
    # Flat events name no source: the user speaks first, and whenever the agent has asked.
    asked = bool(steps) and steps[-1].kind == "reply" and not steps[-1].observation
    return event["action"] == "message" and (asked or not (requests or steps))


def _step(name: str, arguments: Record, event: Record) -> Step:
    if name == "message":
        return Step(text(arguments.get("content")), kind="reply")
    if name == "finish":
        return Step("finish()")  # its thought is a report to the user, written after the fact
    action = (
        text(arguments.get({"run": "command", "run_ipython": "code"}.get(name, "")))
        or _models_call(event.get("tool_call_metadata"))
        or text(arguments.get("translated_ipython_code"))
    )
    given = {k: v for k, v in arguments.items() if k not in _NOT_ARGUMENTS and v not in (None, "")}
    return Step(action or common.call_text(name, given), text(arguments.get("thought")))


def _models_call(metadata: Record | None) -> str:
    for choice in within(metadata, "model_response", "choices") or []:
        for call in within(choice, "message", "tool_calls") or []:
            if call.get("id") == within(metadata, "tool_call_id"):
                return common.call_text(call["function"]["name"], call["function"]["arguments"])
    return ""


def _observe(step: Step, event: Record) -> None:
    common.observe(step, text(event.get("content")))
    places = (("exit_code",), ("extras", "exit_code"), ("extras", "metadata", "exit_code"))
    codes = [c for place in places if (c := common.integer(within(event, *place))) is not None]
    if event.get("observation") == "error":
        step.failed = True
    elif codes:  # -1 is a command that is still running
        step.failed = codes[0] > 0 and bool(step.observation.strip())


def _closing(name: str, arguments: Record) -> str:
    fields = {"message": ("content",), "finish": ("final_thought", "thought")}.get(name, ())
    return next(filter(None, (text(arguments.get(field)) for field in fields)), "")


def _issue_id(issue: Any) -> str:
    """As SWE-bench would name it."""
    parts = [within(issue, name) for name in ("owner", "repo", "number")]
    return "{}__{}-{}".format(*parts) if all(parts) else ""

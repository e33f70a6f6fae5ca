"""OpenHands' events, V0 or V1: a bare list, or the `history` of a record."""

from typing import Any

from aptbench_callback.trajectories import common
from aptbench_callback.trajectories.common import Call, Record, Turns, text, within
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
_EXIT_CODE_PLACES = ("", "extras", "extras metadata", "metadata")
_RESULTS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")


def read(record: Record) -> Trajectory | None:
    history = record.get("history") or record.get("events")
    entries = history if isinstance(history, list) else []
    # Older evaluations hold [action, observation] pairs.
    flat = (e for entry in entries for e in (entry if isinstance(entry, list) else [entry]))
    events = [event for event in flat if isinstance(event, dict)]
    if any(event.get("kind") in ("ActionEvent", "MessageEvent") for event in events):
        turns = _v1_turns(events)
    elif any(isinstance(event.get("action"), str) and "role" not in event for event in events):
        turns = _v0_turns(events)
    else:
        return None
    request = "\n".join(turns.requests) or text(record.get("instruction"))
    issue = [within(record, "issue", name) for name in ("owner", "repo", "number")]
    return Trajectory(
        format="openhands",
        task=common.between(request, *_TASK_BOUNDS),
        steps=turns.steps,
        actions=len(turns.steps),
        id="{}__{}-{}".format(*issue) if all(issue) else "",  # as SWE-bench would name it
        patch=text(record.get("git_patch") or within(record, "test_result", "git_patch")),
        closing=turns.closing,
    )


def _v0_turns(events: list[Record]) -> Turns:
    turns, response = Turns(), None
    by_id: dict[Any, Step] = {}
    for event in events:
        name, arguments = event.get("action"), event.get("args") or event
        if (name or event.get("observation")) in _BOOKKEEPING:
            continue
        if name is None:
            if turns.steps:
                step = by_id.get(event.get("cause"), turns.steps[-1])
                step.observation = text([step.observation, event.get("content")])
                _judge(step, event.get("observation") == "error", event)
        elif _is_users(event, turns):
            if name == "message" and (said := text(arguments.get("content"))):
                turns.add_user_message(said)
        else:
            _add_action(turns, name, arguments, metadata := event.get("tool_call_metadata"))
            before, response = response, within(metadata, "model_response", "id")
            calls = common.integer(within(metadata, "total_calls_in_response"))
            turns.steps[-1].batched = (calls or 1) > 1 and response == before
            if "id" in event:
                by_id[event["id"]] = turns.steps[-1]
    return turns


def _is_users(event: Record, turns: Turns) -> bool:
    if source := common.speaker(event):
        return source != "agent"
    # Flat events name no source: the user speaks first, and whenever the agent has asked.
    asked = any(step.kind == "reply" and not step.observation for step in turns.steps[-1:])
    return event["action"] == "message" and (asked or not (turns.requests or turns.steps))


def _add_action(turns: Turns, name: str, arguments: Record, metadata: Record | None) -> None:
    thought = text(arguments.get("thought"))
    if name == "message":
        return turns.add_reply(text(arguments.get("content")))
    if name == "finish":  # its thought is a report to the user, written after the fact
        report = text(arguments.get("final_thought")) or thought
        return turns.add_calls([Call("finish()", closing=report)])
    models_calls = (
        common.read_call(call).action
        for choice in within(metadata, "model_response", "choices") or []
        for call in within(choice, "message", "tool_calls") or []
        if call.get("id") == within(metadata, "tool_call_id")
    )
    given = {k: v for k, v in arguments.items() if k not in _NOT_ARGUMENTS and v not in (None, "")}
    action = (
        text(arguments.get({"run": "command", "run_ipython": "code"}.get(name, "")))
        or next(models_calls, "")
        or text(arguments.get("translated_ipython_code"))
        or common.read_call({"name": name, "arguments": given}).action
    )
    return turns.add_calls([Call(action)], thought)


def _v1_turns(events: list[Record]) -> Turns:
    turns, response = Turns(), None
    lists_actions = any(event.get("action") for event in events)
    for event in events:
        kind, said = event.get("kind"), text(within(event, "llm_message", "content"))
        if kind == "ActionEvent":
            before, response = response, event.get("llm_response_id")
            batched, waiting = bool(response) and response == before, turns.waiting
            thought = turns.steps[-1].thought if batched else text(event.get("thought"))
            turns.add_calls([_v1_call(event)], thought, common.reasoning(event))
            if batched:
                turns.steps[-1].batched, turns.waiting = True, waiting + turns.waiting
            # The SDK leaves `action` empty where the arguments do not fit the tool.
            turns.steps[-1].refused = event.get("action", None if lists_actions else True) is None
        elif kind in _RESULTS and (step := turns.answered_by(event)):
            seen = event.get("observation") or {}
            error = text(event.get("error") or event.get("rejection_reason") or seen.get("error"))
            step.observation = error or text(seen.get("content") or seen.get("output"))
            _judge(step, bool(error or seen.get("is_error")), seen)
        elif said and common.speaker(event) == "agent":
            turns.add_reply(said, common.reasoning(event["llm_message"]))
        elif said:
            turns.add_user_message(said)
    return turns


def _v1_call(event: Record) -> Call:
    call = within(event, "tool_call", "function") or event.get("tool_call") or {}
    fields = (event.get("action") or {}).items()
    given = {name: value for name, value in fields if name != "kind" and value is not None}
    about = {"id": event.get("tool_call_id"), "name": call.get("name") or event["tool_name"]}
    return common.read_call(about | {"arguments": call.get("arguments", given)})


def _judge(step: Step, is_error: bool, result: Record) -> None:
    places = (within(result, *place.split(), "exit_code") for place in _EXIT_CODE_PLACES)
    codes = [code for code in map(common.integer, places) if code is not None]
    if is_error:
        step.failed = True
    elif codes:  # -1 is a command that is still running
        step.failed = codes[0] > 0 and bool(step.observation.strip())

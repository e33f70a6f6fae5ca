"""Events of the OpenHands V1 SDK, each with a `kind`: a bare list, or a record's `history`."""

from typing import Any

from aptbench_callback.trajectories import common, openhands
from aptbench_callback.trajectories.common import Record, text, within
from aptbench_callback.trajectories.trajectory import Step, Trajectory

_RESULTS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")


def recognises(record: Record) -> bool:
    kinds = (event.get("kind") for event in openhands.events(record))
    return any(kind in ("ActionEvent", "MessageEvent") for kind in kinds)


def read(record: Record) -> Trajectory:
    requests: list[str] = []
    steps: list[Step] = []
    waiting: list[tuple[Any, Step]] = []
    closing, response = "", None
    lists_actions = any(event.get("action") for event in openhands.events(record))
    for event in openhands.events(record):
        kind, said = event.get("kind"), text(within(event, "llm_message", "content"))
        if kind == "ActionEvent":
            name, arguments = _call(event)
            before, response = response, event.get("llm_response_id")
            batched = bool(response) and response == before
            thought = steps[-1].thought if batched else text(event.get("thought"))
            action, reasoning = common.call_text(name, arguments), common.reasoning(event)
            steps.append(Step(action, thought, batched=batched, reasoning=reasoning))
            # The SDK leaves `action` empty where the arguments do not fit the tool.
            steps[-1].refused = event.get("action", None if lists_actions else True) is None
            waiting = [*(waiting if batched else []), (event.get("tool_call_id"), steps[-1])]
            closing = common.closing_words(name, arguments)
        elif kind in _RESULTS and (step := common.pair_results(waiting, event)):
            _observe(step, event)
        elif said and common.speaker(event) == "agent":
            steps.append(Step(said, kind="reply", reasoning=common.reasoning(event["llm_message"])))
            closing = said
        elif said and steps:
            common.add_user_message(steps[-1], said)
        elif said:
            requests.append(said)
    return openhands.trajectory(record, requests, steps, closing)


def _call(event: Record) -> tuple[str, Any]:
    call = within(event, "tool_call", "function") or event.get("tool_call") or {}
    fields = (event.get("action") or {}).items()
    given = {name: value for name, value in fields if name != "kind" and value is not None}
    return text(call.get("name") or event["tool_name"]), call.get("arguments", given)


def _observe(step: Step, event: Record) -> None:
    seen = event.get("observation") or {}
    error = text(event.get("error") or event.get("rejection_reason") or seen.get("error"))
    step.observation = error or text(seen.get("content") or seen.get("output"))
    code = common.integer(seen.get("exit_code", within(seen, "metadata", "exit_code")))
    if error or seen.get("is_error"):
        step.failed = True
    elif code is not None:  # -1 is a command that is still running
        step.failed = code > 0 and bool(step.observation.strip())

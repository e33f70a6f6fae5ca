"""Chat logs and events in other shapes give the steps that OpenAI's messages give."""

import json

import pytest
from support import outside
from trajectories import as_mini_swe_agent, as_openai_chat, coding_run

from aptbench_callback.trajectories.files import Unreadable, read_runs

RUN = coding_run(1)


def parts(text, kind="text"):
    return [{"type": kind, "text": text}]


def anthropic(n, turn, arguments):
    call = {"type": "tool_use", "id": f"c{n}", "name": "bash", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": f"c{n}", "content": parts(turn.output)}
    thought = {"type": "thinking", "thinking": turn.thought} if n % 2 else parts(turn.thought)[0]
    return [
        {"role": "assistant", "content": [thought, call]},
        {"role": "user", "content": [result]},
    ]


def bedrock(n, turn, arguments):
    call = {"toolUse": {"toolUseId": f"c{n}", "name": "bash", "input": arguments}}
    result = {"toolResult": {"toolUseId": f"c{n}", "content": [{"text": turn.output}]}}
    return [
        {"role": "assistant", "content": [{"text": turn.thought}, call]},
        {"role": "user", "content": [result]},
    ]


def gemini(n, turn, arguments):
    call = {"functionCall": {"name": "bash", "args": arguments}}
    result = {"functionResponse": {"name": "bash", "response": {"text": turn.output}}}
    return [
        {"role": "model", "parts": [{"text": turn.thought}, call]},
        {"role": "user", "parts": [result]},
    ]


def responses(n, turn, arguments):
    said = {"type": "message", "role": "assistant", "content": parts(turn.thought, "output_text")}
    reasoned = {"type": "reasoning", "summary": parts(turn.thought, "summary_text")}
    call = {"id": f"f{n}", "call_id": f"c{n}", "name": "bash", "arguments": json.dumps(arguments)}
    return [
        said if n % 2 else reasoned,
        {"type": "function_call", **call},
        {"type": "function_call_output", "call_id": f"c{n}", "output": turn.output},
    ]


def sharegpt(n, turn, arguments):
    return [
        {"from": "gpt", "value": turn.thought},
        {"from": "function_call", "value": json.dumps({"name": "bash", "arguments": arguments})},
        {"from": "observation", "value": turn.output},
    ]


def own_roles(n, turn, arguments):
    return [
        {"role": "assistant", "content": turn.thought},
        {"role": "tool_call", "content": json.dumps({"name": "bash", "arguments": arguments})},
        {"role": "tool_response", "content": turn.output},
    ]


def openhands_v1(n, turn, arguments):
    ids = {"tool_name": "terminal", "tool_call_id": f"c{n}"}
    action = {"kind": "TerminalAction", **arguments}
    seen = {"kind": "TerminalObservation", "content": parts(turn.output), "exit_code": turn.code}
    return [
        {"kind": "ActionEvent", "thought": parts(turn.thought), "action": action, **ids},
        {"kind": "ConversationStateUpdateEvent", "source": "environment", "key": "stats"},
        {"kind": "ObservationEvent", "observation": seen, **ids},
    ]


def entries(shape):
    first = {"role": "user", "content": RUN.task}
    if shape is openhands_v1:
        first = {"kind": "MessageEvent", "source": "user", "llm_message": first}
    turns = (shape(n, turn, {"command": turn.command}) for n, turn in enumerate(RUN.turns))
    return [first, *(entry for turn in turns for entry in turn)]


def read(tmp_path, *values):
    (path := tmp_path / "run.json").write_text("\n".join(map(json.dumps, values)))
    [run] = read_runs(path)
    return run


@pytest.mark.parametrize("saved", ["record", "list", "lines"])
@pytest.mark.parametrize(
    "shape", [anthropic, bedrock, gemini, responses, sharegpt, own_roles, openhands_v1]
)
def test_each_shape_keeps_every_thought_call_and_result(tmp_path, shape, saved):
    listed = entries(shape)
    record = {"history" if shape is openhands_v1 else "messages": listed}
    run = read(tmp_path, *{"record": [record], "list": [listed], "lines": listed}[saved])
    assert (run.task, run.actions) == (RUN.task, len(RUN.turns))
    steps = [(step.thought, step.action, step.observation) for step in run.steps]
    assert steps == [turn[:3] for turn in RUN.turns]
    assert not any(step.batched or step.user for step in run.steps)


def test_calls_in_messages_of_their_own_meet_their_results(tmp_path):
    task, thought, first, one, _, second, two = entries(responses)[:7]
    run = read(tmp_path, [task, thought, first, second, two, one])
    assert [(s.action, s.observation) for s in run.steps] == [t[1:3] for t in RUN.turns[:2]]
    assert [step.batched for step in run.steps] == [False, True]


def test_openhands_v1_errors_and_replies(tmp_path):
    events = entries(openhands_v1)
    events[1] |= {"action": None, "tool_call": {"name": "terminal", "arguments": "{broken"}}
    events[3] = {"kind": "AgentErrorEvent", "tool_call_id": "c0", "error": "Bad arguments"}
    events.append({"kind": "MessageEvent", "source": "agent", "llm_message": {"content": "Done."}})
    run = read(tmp_path, {"history": events})
    assert (run.steps[0].refused, run.steps[0].observation) == (True, "Bad arguments")
    assert [step.failed for step in run.steps[1:-1]] == [bool(t.code) for t in RUN.turns[1:]]
    assert run.closing == "Done."


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"role": "assistant", "content": '<tool_call>{"name": "ls"}</tool_call>'}, "<tool_call>"),
        ({"role": "assistant", "content": "<function=ls>\n</function>"}, "<function="),
        ({"role": "assistant", "content": [{"type": "tool-invocation"}]}, "tool-invocation"),
        ({"type": "computer_call", "action": {"type": "click"}}, "computer_call"),
        ({"role": "assistant", "content": "", "toolCalls": [{"name": "ls"}]}, "toolCalls"),
        ({"role": "assistant", "tool_calls": [{"tool": "ls"}]}, "no `name`"),
        ({"role": "bot", "tool_calls": [{"name": "ls"}]}, "the role `bot`"),
        ({"role": "tool", "content": "a.py"}, "tool results"),
    ],
)
def test_a_call_format_that_is_not_read_is_named(tmp_path, message, named):
    run = read(tmp_path, {"messages": [{"role": "user", "content": "List."}, message]})
    assert isinstance(run, Unreadable)
    assert "call format" in run.cause and named in run.cause


@pytest.mark.parametrize(("reward", "success"), [(1.0, True), ("1", True), (0, False), (0.5, None)])
def test_a_reward_of_one_is_a_success(tmp_path, reward, success):
    run = read(
        tmp_path, [{"task_id": 3, "reward": reward, "traj": as_openai_chat(RUN)["messages"]}]
    )
    assert (run.format, run.success) == ("tau-bench", success)


@pytest.mark.parametrize(
    ("status", "success"),
    [("Submitted", None), ("success", None), ("completed", None), (0, None), ("exit_cost", False)],
)
def test_only_a_status_of_stopping_short_is_a_failure(tmp_path, status, success):
    assert read(tmp_path, as_openai_chat(RUN) | {"exit_status": status}).success is success


def test_text_under_an_unknown_role_is_not_dropped_without_a_word(tmp_path):
    record = as_openai_chat(RUN)
    record["messages"][2]["role"] = "environment"
    assert "unknown role `environment`" in read(tmp_path, record).cause


def test_a_format_complaint_is_no_failure_of_a_command(tmp_path):
    record = as_mini_swe_agent(RUN)
    complaint = {"role": "user", "content": "Please always provide EXACTLY ONE action."}
    record["messages"][1:1] = [{"role": "assistant", "content": "I forgot."}, complaint]
    assert [step.refused for step in read(tmp_path, record).steps[:2]] == [True, False]


def test_tau_bench_is_read_as_it_is():
    runs = list(read_runs(outside("trajectories/tau-bench/gpt-4o-airline.json")))
    assert (len(runs), sum(run.success for run in runs)) == (200, 84)
    assert len({run.task_id for run in runs}) == 50


def test_a_tools_own_json_is_no_content_block(tmp_path):
    record, found = as_openai_chat(RUN), {"text": "Brakes", "year": 2019}
    record["messages"][2]["content"] = found
    record["messages"][4]["content"] = [{"type": "recall", "text": "Airbag"}]
    assert [s.observation for s in read(tmp_path, record).steps[:2]] == [
        json.dumps(found),
        "Airbag",
    ]


def test_a_result_in_the_message_of_its_call(tmp_path):
    task, call, result = entries(anthropic)[:3]
    call["content"] += result["content"]
    [step] = read(tmp_path, [task, call]).steps
    assert (step.action, step.observation) == RUN.turns[0][1:3]

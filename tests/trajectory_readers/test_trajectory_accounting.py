"""Every piece of text in a run is scored, shown as context, or counted as left out."""

import json
from contextlib import suppress
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import aptbench, outside
from trajectories import FORMATS, as_openai_chat, build, coding_run, rows

from aptbench_callback import UsageError
from aptbench_callback.trajectories.files import Unreadable, find_files, read_runs
from aptbench_callback.trajectories.left_out import LeftOutText
from aptbench_callback.trajectories.successful_runs import Outcomes
from aptbench_callback.trajectories.trajectory import transcribe

RUN = coding_run(1)
TASK = {"role": "user", "content": "Mend the cart."}
PLANTED = "A zebra hums quietly."


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(tmp_path, record):
    [run] = read_runs(write(tmp_path / "run.json", record))
    return run


def written(run):
    return transcribe(run).agent_texts()


def left_out(run):
    counts = LeftOutText()
    counts.add(run.record, transcribe(run).texts())
    return counts


def call(name, arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": name, "arguments": arguments}}],
    }


def strings(content, path=()):
    """The owner and key of each string, by its path without the places in lists."""
    keys = content if isinstance(content, dict) else range(len(content))
    for key in keys:
        own = (*path, key) if isinstance(key, str) else path
        if isinstance(content[key], str):
            yield own, content, key
        elif isinstance(content[key], dict | list):
            yield from strings(content[key], own)


def agent_fields(record):
    """By path: all strings of the agent's turns, and a field that no format has."""
    fields = {}
    for name in ("messages", "traj", "history", "trajectory", "steps"):
        for turn in record.get(name, []):
            if turn.get("role", turn.get("source")) in ("assistant", "agent", None):
                turn["aside"] = ""
                for path, *place in strings(turn, (name,)):
                    fields.setdefault(path, []).append(place)
    return fields


def plantings(value, rng):
    """The text with more at a random line. If it holds JSON, also with more inside that."""
    lines = value.split("\n")
    place = rng.randrange(len(lines) + 1)
    yield "\n".join([*lines[:place], PLANTED, *lines[place:]])
    with suppress(ValueError):
        if isinstance(inner := json.loads(value), dict):
            yield json.dumps(inner | {"aside": PLANTED})
            for _, owner, key in rng.sample(own := list(strings(inner)), min(1, len(own))):
                owner[key] += f" {PLANTED}"
                yield json.dumps(inner)


def counted(run, path):
    """What the warning gives for this field. A field may well have a count before any planting."""
    field = ".".join(path[1:])
    own = left_out(run).of_agent.items()
    return sum(n for name, n in own if name.startswith(path[0]) and name.endswith(f"].{field}"))


def assert_accounted(tmp_path, record, path, owner, key, rng):
    """Only in a label may the planted text cost the run."""
    original, before = owner[key], None
    for owner[key] in plantings(original, rng):
        run, owner[key] = read(tmp_path, record), original
        if isinstance(run, Unreadable):
            assert key in ("role", "source", "type"), (path, run.cause)
        elif not any(PLANTED in text for text in transcribe(run).texts()):
            before = counted(read(tmp_path, record), path) if before is None else before
            assert counted(run, path) >= before + len(PLANTED), path


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.extended) for n in (1, 2))]
)
def test_text_planted_in_any_field_of_any_sample_is_kept_or_counted(tmp_path, seed):
    """Every field of each folder's format once, and a random field of every other run."""
    folder, rng, tried, runs = outside("trajectories"), Random(seed), set(), 0
    for file, name in find_files([folder], list(folder.glob("swe-verified/sb-cli-reports/*"))):
        for run in read_runs(file):
            fields, runs = agent_fields(run.record), runs + 1
            paths = [path for path in fields if (name.partition("/")[0], path) not in tried]
            tried.update((name.partition("/")[0], path) for path in paths)
            for path in paths or [rng.choice(list(fields))]:
                assert_accounted(tmp_path, run.record, path, *rng.choice(fields[path]), rng)
    assert len(tried) > 100 and runs == 286


@pytest.mark.parametrize("name", FORMATS)
def test_the_count_is_exact_and_a_run_that_is_read_whole_has_none(tmp_path, name):
    record = read(tmp_path, FORMATS[name](RUN)).record
    [turns] = (own for own in record.values() if isinstance(own, list))
    before = left_out(read(tmp_path, record)).of_agent
    assert set(before) <= {"history[agent].action", "history[].observation"}  # OpenHands' "run"
    turns[1]["notes"] = [{"said": PLANTED, "copy": RUN.turns[0].thought, "id": "n1"}]
    [(field, count)] = (left_out(read(tmp_path, record)).of_agent - before).items()
    assert (field.partition("]")[2], count) == (".notes.said", len(PLANTED))


def test_the_suite_and_the_builder_log_the_counts(tmp_path, caplog):
    record = as_openai_chat(RUN) | {"resolved": True}
    record["messages"][1]["refusal"] = PLANTED
    record["messages"][2]["content"] = "A long result.\n" * 1000
    path = write(tmp_path / "run.json", record)
    listed = aptbench("items", "list", "--items=none", "--trajectories", path, "--max-context=1024")
    assert listed.code == 0
    assert "cut to fit the context, by label: Tool Result 1" in caplog.text
    assert build(path, tmp_path / "out").code == 0
    assert caplog.text.count(f"messages[assistant].refusal {len(PLANTED)}.") == 2


def test_text_with_no_spaces_does_not_pass_for_a_label(tmp_path):
    record, said = as_openai_chat(RUN), "我看过了所有的文件"
    record["messages"][1] |= {"status": said, "model": "one-word"}
    assert left_out(read(tmp_path, record)).of_agent == {"messages[assistant].status": len(said)}


def test_a_deeply_nested_field_is_counted(tmp_path):
    nested = json.loads("[" * 700 + json.dumps(PLANTED) + "]" * 700)
    assert left_out(read(tmp_path, as_openai_chat(RUN) | {"a": nested})).other == {
        "a": len(PLANTED)
    }


@pytest.mark.parametrize("name", ["openai-chat", "mini-swe-agent", "swe-agent", "atif"])
def test_reasoning_is_scored_before_the_message_beside_it(tmp_path, name):
    record = FORMATS[name](RUN)
    [turns] = (own for own in record.values() if isinstance(own, list))
    turns[1]["reasoning_content"] = PLANTED
    assert written(read(tmp_path, record))[:3] == [PLANTED, *RUN.turns[0][:2]]


def test_reasoning_before_a_reply_is_scored_and_a_copy_of_the_message_is_not(tmp_path):
    thinks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Which cart?"}]
    repeats = call("bash", {"command": "ls"}) | {"content": "I look.", "reasoning": "I look."}
    last = {"role": "assistant", "content": "Done.", "reasoning": "It works."}
    run = read(tmp_path, [TASK, {"role": "assistant", "content": thinks}, TASK, repeats, last])
    assert written(run) == ["Hm.", "Which cart?", "I look.", "ls", "It works.", "Done."]


@pytest.mark.parametrize("about", [{}, {"trajectory_format": "mini-swe-agent-1.1"}])
def test_whole_replies_of_the_responses_api(tmp_path, about):
    messages = [TASK]
    for turn in RUN.turns:
        said = [{"type": "output_text", "text": turn.thought}]
        arguments = json.dumps({"command": turn.command})
        output = [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": said},
            {"type": "function_call", "call_id": "c", "name": "bash", "arguments": arguments},
        ]
        extra = {"actions": [{"command": turn.command, "tool_call_id": "c"}]}
        messages += [
            {"object": "response", "output": output, "extra": extra},
            {"type": "function_call_output", "call_id": "c", "output": turn.output},
        ]
    [one_to_a_line] = read_runs(write(tmp_path / "run.jsonl", *messages))
    for run in (read(tmp_path, about | {"messages": messages}), one_to_a_line):
        assert [(s.reasoning, s.thought, s.action, s.observation) for s in run.steps] == [
            ("Hm.", *turn[:3]) for turn in RUN.turns
        ]


@pytest.mark.parametrize("tidied", [False, True])
def test_the_nulls_that_arrow_adds_are_dropped(tmp_path, tidied):
    messages = [TASK, call("read", {"path": "a"}), call("find", {"word": "b"})]
    padded = pa.array(messages).to_pylist()
    if tidied:
        padded = [{k: v for k, v in message.items() if v is not None} for message in padded]
    assert written(read(tmp_path, padded)) == ['read(path="a")', 'find(word="b")']


LOOK = {"name": "bash", "arguments": {"command": "ls"}}
BLOCKS = [{"type": "text", "text": "I look."}, {"type": "tool_use", "id": "c", **LOOK}]
RESULT = {"role": "tool", "content": "a.py"}


@pytest.mark.parametrize(
    ("held", "result"),
    [
        ({"content": BLOCKS}, RESULT),
        (
            {"content": BLOCKS},
            {"content": json.dumps([{"type": "tool_result", "content": "a.py"}])},
        ),
        ({"tool_calls": [{"function": LOOK}]}, RESULT | {"tool_calls": "null"}),
        ({"function_call": LOOK}, RESULT),
    ],
)
def test_a_messages_fields_may_be_held_as_json_text(tmp_path, held, result):
    """A column has one type, so that is how tables keep what differs between messages."""
    reply = {"role": "assistant", "content": "I look."} | {k: json.dumps(held[k]) for k in held}
    last = {"role": "assistant", "content": "[1] is done.", "tool_calls": "null"}
    table = pa.Table.from_pylist([{"messages": [TASK, reply, {"role": "user"} | result, last]}])
    pq.write_table(table, path := tmp_path / "runs.parquet")
    [run] = read_runs(path)
    assert written(run) == ["I look.", "ls", "[1] is done."]
    assert (run.steps[0].observation, left_out(run).of_agent) == ("a.py", {})


def test_json_that_holds_no_blocks_stays_text(tmp_path):
    said = json.dumps([{"type": "recall", "text": "Airbag"}, {"text": "Brakes"}])
    assert written(read(tmp_path, [TASK, {"role": "assistant", "content": said}])) == [said]


def test_a_null_that_the_agent_wrote_is_kept(tmp_path):
    messages = [TASK, call("set", {"to": None}), call("set", {"to": None})]
    assert written(read(tmp_path, messages)) == ["set(to=null)"] * 2


@pytest.mark.parametrize("held", ["nested", "string"])
def test_real_runs_read_the_same_from_parquet(tmp_path, held):
    runs = list(read_runs(outside("trajectories/tau-bench/gpt-4o-airline.json")))[:40]
    hold = json.dumps if held == "string" else list
    table = [{"reward": run.record["reward"], "messages": hold(run.record["traj"])} for run in runs]
    pq.write_table(pa.Table.from_pylist(table), tmp_path / "runs.parquet")
    again = list(read_runs(tmp_path / "runs.parquet"))
    assert [(transcribe(r), r.success) for r in again] == [(transcribe(r), r.success) for r in runs]


@pytest.mark.parametrize("name", FORMATS)
def test_a_folder_of_parquet_with_outcomes_builds_the_items_of_its_json(tmp_path, name):
    records = [read(tmp_path, FORMATS[name](coding_run(n))).record | {"id": n} for n in (1, 2, 4)]
    for record in records if name == "openai-chat" else []:  # a column has one type
        record["messages"][0]["content"] = record["messages"][0]["content"][0]["text"]
    (folder := tmp_path / "data").mkdir()
    pq.write_table(pa.Table.from_pylist(records), folder / "train-0.parquet")
    verdicts = pa.table({"instance_id": [1, 2, 4], "resolved": [1, 0, 1], "log": ["", "", ""]})
    pq.write_table(verdicts, outcomes := tmp_path / "outcomes.parquet")
    built = []
    for source in (folder, write(tmp_path / "runs.jsonl", *records)):
        [line] = build(source, tmp_path / "out", "--outcomes", outcomes).lines
        assert line["left_out"] == {"--outcomes says that the run failed": 1}
        built.append(sorted((row["task"], row["query"]) for row in rows(tmp_path / "out")))
    assert built[0] == built[1] != []


def test_a_file_or_a_field_that_is_not_what_it_looks_like_is_named(tmp_path):
    (path := tmp_path / "runs.parquet").write_text("version 1 of a pointer to a large file")
    assert "cannot be read as Parquet" in next(read_runs(path)).cause
    pq.write_table(pa.table({"messages": pa.array([], pa.string())}), path)
    assert next(read_runs(path)).cause == "it is empty"
    assert "no `name`" in read(tmp_path, [TASK, call(None, {})]).cause
    assert "`messages` is a string" in read(tmp_path, {"messages": str([TASK])}).cause


@pytest.mark.parametrize("name", ["openai-chat", "mini-swe-agent", "swe-agent", "atif"])
def test_a_run_is_refused_whichever_message_has_an_unknown_role(tmp_path, name):
    record = FORMATS[name](RUN)
    [turns] = (own for own in record.values() if isinstance(own, list))
    field = "source" if name == "atif" else "role"
    for turn in turns:
        role, turn[field] = turn[field], "critic"
        assert "role `critic`" in read(tmp_path, record).cause
        turn[field] = role


def test_a_shorter_run_is_no_earlier_copy_of_a_longer_one(tmp_path):
    chats = [[{"from": who, "value": f"Run {n}."} for who in ("human", "gpt") * n] for n in (1, 2)]
    path = write(tmp_path / "runs.jsonl", *({"messages": chat} for chat in chats))
    assert len(list(read_runs(path))) == 2


@pytest.mark.parametrize(
    "says",
    [
        {"reward_info": {"reward": 0.0}},
        {"metadata": json.dumps({"resolved": False})},
        {"success": True, "reward": 0},
        {"resolved": "no"},
        {"success": "Failed"},
    ],
)
def test_a_failure_counts_wherever_it_is_recorded(tmp_path, says):
    assert read(tmp_path, {"simulations": [as_openai_chat(RUN) | says]}).success is False


def test_a_damaged_report_is_refused_or_passes_no_failed_run(tmp_path):
    run, rng, refused = read(tmp_path, as_openai_chat(RUN) | {"id": "bad"}), Random(0), 0
    report = {"resolved_ids": ["good"], "unresolved_ids": ["worse", "bad", "worst"]}
    for _ in range(300):
        text = json.dumps(report, indent=rng.choice([None, 0, 2]))
        text = rng.choice([text, text.replace('"', "'"), text[rng.randrange(20) :], text[:-1]])
        before = rng.choice(["", "# a note\n", "// a note\n", "```json\n", "Results\n", "r = "])
        (path := tmp_path / "report").write_text(before + text + rng.choice(["", "\n```"]))
        try:
            assert Outcomes([path], assume_successful=False).objection(run, tmp_path / "run.json")
        except UsageError as error:
            refused += str(path) in str(error)
    assert 250 < refused < 300


@pytest.mark.parametrize(
    "heading",
    ["# failed", "Unresolved:", "unresolved_ids:", "Errors (1)", "Failed tests", "# timed out"],
)
def test_a_list_of_ids_with_a_part_for_failures_is_refused(tmp_path, heading):
    (path := tmp_path / "ids").write_text(f"good\n{heading}\nbad\n")
    with pytest.raises(UsageError, match="line 2 lists failed runs"):
        Outcomes([path], assume_successful=False)


@pytest.mark.parametrize("listed", ["good\nempty_patch_ids:\nbad", "bad,error", "bad;0.0"])
def test_a_second_list_or_a_verdict_beside_an_id_is_refused(tmp_path, listed):
    (path := tmp_path / "ids").write_text(listed)
    with pytest.raises(UsageError, match=r"line 2 starts a second list|line 1 has several columns"):
        Outcomes([path], assume_successful=False)


@pytest.mark.parametrize(
    ("outcomes", "objection"),
    [
        ("Resolved:\nfailed-login\nerror_page", None),
        ('{"resolved_ids": ["error_page"], "unresolved_ids": ["error_page"]}', "the run failed"),
    ],
)
def test_an_id_succeeds_whatever_its_name_unless_it_also_failed(tmp_path, outcomes, objection):
    run = read(tmp_path, as_openai_chat(RUN) | {"id": "error_page"})
    (path := tmp_path / "outcomes").write_text(outcomes)
    said = Outcomes([path], assume_successful=False).objection(run, tmp_path / "run.json")
    assert said == (objection and f"--outcomes says that {objection}")

"""Formats, outcomes, bad files and secrets."""

import json
import re

import pytest
from support import aptbench, json_lines, outside
from trajectories import (
    FORMATS,
    Turn,
    as_openai_chat,
    build,
    coding_run,
    contents,
    research_run,
    rows,
    save,
    small_samples,
)

from aptbench_callback.trajectories.files import read_runs


def read(name):
    return list(read_runs(outside("trajectories") / name))


def test_each_real_file_has_the_action_count_of_its_source_note(tmp_path):
    folder = outside("trajectories")
    table = [line.split("|") for line in (folder / "SOURCES.md").read_text().split("\n")]
    expected = {
        cells[1].strip(" `"): sum(map(int, re.findall(r"\d+", cells[7].partition("(")[0])))
        for cells in table
        if len(cells) == 10 and "`" in cells[1]
    }
    built = build(small_samples(), tmp_path).lines
    lines = {line["file"].removeprefix(f"{folder}/"): line for line in built}
    assert {name: line["actions"] for name, line in lines.items()} == expected
    assert len(expected) == 12
    for name, line in lines.items():
        assert line["format"] == name.partition("/")[0]
    assert {line["format"] for line in built if line["items"] + line["shots"]} == set(FORMATS)


def test_the_traps_in_the_real_files_are_avoided():
    [demonstrated] = read("swe-agent/pydicom__pydicom-1458.traj")
    assert demonstrated.task.startswith("Pixel Representation")
    assert "INSTRUCTIONS" not in demonstrated.task
    [history_only] = read("swe-agent/function_calling_simple.traj")
    assert history_only.steps[3].observation == "8.2"
    [bare] = read("mini-swe-agent/github_issue.traj.json")
    assert [step.failed for step in bare.steps[:2]] == [True, False]
    assert bare.steps[1].action == "ls -la" not in bare.steps[1].thought
    [events] = read("openhands/basic_gui_mode.json")
    assert "DOCTYPE html" in events.steps[1].action
    assert [run.success for run in read("openhands/resolver_output.jsonl")] == [True, True]
    [described] = read("atif/openhands_hello-world.trajectory.json")
    assert described.steps[0].thought == ""
    terminus = "atif/terminus_2_hello-world-context-summarization-linear-history.trajectory"
    [first], [second] = read(f"{terminus}.json"), read(f"{terminus}.cont-1.json")
    assert first.task == second.task == described.task.strip()
    assert first.steps[0].action == "mkdir test_dir\n"
    episodes = read("openai-chat/fireworks_multi_env_airline_trajectory.jsonl")
    assert sorted(run.actions for run in episodes) == [3, 5]


def test_the_unresolved_run_gives_no_items(tmp_path):
    folder, report = outside("trajectories/mini-swe-agent"), tmp_path / "report.json"
    solved, unsolved = "sqlfluff__sqlfluff-2419", "pydicom__pydicom-901"
    report.write_text(json.dumps({"resolved_ids": [solved], "unresolved_ids": [unsolved]}))
    lines = build(folder, tmp_path / "out", "--outcomes", report, assume=False).lines
    assert [bool(line["items"]) for line in lines] == [False, False, True]
    assert [list(line["left_out"]) for line in lines[:2]] == [
        ["the outcome is unknown"],
        ["--outcomes says that the run failed"],
    ]
    alone = build(folder / f"{unsolved}.traj.json", tmp_path / "out", "--outcomes", report)
    assert (alone.code, "1 (--outcomes says that the run failed)" in alone.err) == (2, True)


def test_one_run_gives_the_same_items_in_every_format(tmp_path):
    built = []
    for name in FORMATS:
        [line] = build(save(tmp_path / name, coding_run(1), name), tmp_path / f"{name}.out").lines
        assert (line["format"], line["actions"]) == (name, len(coding_run(1).turns))
        asked = rows(tmp_path / f"{name}.out", "next_action")
        built.append([(row["query"], row["intent"], row["answer"]) for row in asked])
        assert len(rows(tmp_path / f"{name}.out", "recovery")) == 1
    assert built[0]
    assert all(own == built[0] for own in built)


@pytest.mark.parametrize(
    ("outcomes", "used"),
    [
        ("\ufeffCASE-1\r\n\r\n", [1]),
        ("case-1, case-2", [1, 2]),
        ('["case-2"]', [2]),
        ('{"resolved": ["case-1"]}', [1]),
        (
            '{"instance_id": "case-1", "resolved": false}\n{"instance_id": "x", "resolved": true}',
            [2],
        ),
        ('{"case-1": {"resolved": false}}', [2]),
        ('{"resolved_ids": [], "submitted_ids": ["case-2"]}', [1]),
    ],
)
def test_outcomes_come_before_the_assumption(tmp_path, outcomes, used):
    for number in (1, 2):
        save(tmp_path / "runs", coding_run(number))
    (tmp_path / "outcomes").write_text(outcomes)
    lines = build(tmp_path / "runs", tmp_path / "out", "--outcomes", tmp_path / "outcomes").lines
    assert [n for n, line in enumerate(lines, start=1) if not line["left_out"]] == used


@pytest.mark.parametrize(
    "outcomes",
    ["", "case-1,false", "id,ok\ncase-1,0", "{", '{"a": 3}', '{"resolved": true}', "[{}]"],
)
def test_outcomes_in_another_form_are_refused(tmp_path, outcomes):
    (tmp_path / "outcomes").write_text(outcomes)
    path = save(tmp_path / "runs", coding_run(1))
    refused = build(path, tmp_path / "out", "--outcomes", tmp_path / "outcomes")
    assert (refused.code, "--outcomes" in refused.err) == (2, True)


def test_submitted_is_not_solved_and_a_recorded_failure_is_not_assumed_away(tmp_path):
    path = save(tmp_path / "runs", coding_run(1), "mini-swe-agent")
    refused = build(path, tmp_path / "out", assume=False)
    assert (refused.code, json_lines(refused.out)[0]["items"]) == (2, 0)
    assert "--assume-successful" in refused.err
    path.write_text(path.read_text().replace("Submitted", "LimitsExceeded"))
    [line] = json_lines(build(path, tmp_path / "out").out)
    assert line["left_out"] == {"the file says that the run failed": 1}


def test_a_listed_id_does_not_make_a_failed_try_succeed(tmp_path):
    tries = [as_openai_chat(coding_run(n)) | {"id": "a", "resolved": n == 1} for n in (1, 2)]
    (path := tmp_path / "tries.jsonl").write_text("\n".join(map(json.dumps, tries)))
    (ids := tmp_path / "ids").write_text("a")
    [line] = build(path, tmp_path / "out", "--outcomes", ids).lines
    assert line["left_out"] == {"the file says that the run failed": 1}


def test_mistyped_outcomes_do_not_cost_the_last_build(tmp_path):
    path = save(tmp_path / "runs", coding_run(1))
    build(path, tmp_path / "out")
    before = contents(tmp_path / "out")
    (ids := tmp_path / "ids").write_text("typo")
    assert build(path, tmp_path / "out", "--outcomes", ids).code == 2
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("closing", "golds"),
    [
        ("Final answer: **Oslo**.", ["Oslo"]),
        ("So, the answer is The records agree.", ["The records agree"]),
        ("I checked that the answer is correct and all tests pass.", []),
        ("The answer is Oslo, because the source says so.", []),
        ("Done.", []),
    ],
)
def test_only_a_clear_final_answer_is_a_gold(tmp_path, closing, golds):
    build(save(tmp_path / "runs", research_run(3)._replace(answer=closing)), tmp_path / "out")
    assert [row["answer"] for row in rows(tmp_path / "out", "final_answer")] == golds


def test_a_task_in_the_system_message_is_kept(tmp_path):
    messages = as_openai_chat(coding_run(1)._replace(task="Begin."))["messages"]
    system = {"role": "system", "content": "Mend the loader."}
    (path := tmp_path / "run.json").write_text(json.dumps([system, *messages]))
    build(path, tmp_path / "out")
    assert {row["query"] for row in rows(tmp_path / "out")} == {"Begin.\nSystem: Mend the loader."}


def test_a_bad_file_or_line_loses_nothing_else(tmp_path):
    runs = tmp_path / "runs"
    good = save(runs, coding_run(1)).read_bytes()
    line = [json.dumps(as_openai_chat(coding_run(number))) for number in (2, 3)]
    causes = {
        "cut.json": (good[:300], "not JSON"),
        "deep.json": (b"[" * 100_000, "deeply nested"),
        "empty.json": (b"", "empty"),
        "latin.json": (b'{"messages":\n"\xe9"}', "line 2: not UTF-8"),
        "lines.jsonl": (f"{line[0][:50]}\n{line[0]}\n\n{line[1]}".encode(), "line 1: not JSON"),
        "other.json": (b'{"a": 1}', "not SWE-agent"),
        "shape.json": (b'{"schema_version": "ATIF-v1.2", "steps": [3]}', "not as its format"),
        "windows.txt": (b"\xef\xbb\xbf" + good.replace(b"\n", b"\r\n"), "read before"),
    }
    for name, (content, _) in causes.items():
        (runs / name).write_bytes(content)
    first, *others = build(runs, tmp_path / "out").lines
    for other, (_, cause) in zip(others, causes.values(), strict=True):
        [reason] = other["left_out"]
        assert cause in reason
    assert (first["runs"], first["left_out"], others[4]["runs"]) == (1, {}, 2)


def test_calls_made_together_are_one_decision_and_meet_their_own_results(tmp_path):
    turns = [Turn(f"To {n}.md.", f"head {n}.md", f"seen@1.{n}") for n in (1, 2, 3)]
    messages = as_openai_chat(coding_run(1)._replace(turns=turns))["messages"]
    messages[1]["content"] = "To 1.md and 2.md."
    messages[1]["tool_calls"] += messages[3]["tool_calls"]
    messages[2:5] = [messages[4], messages[2]]
    (path := tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, messages)))
    [run] = read_runs(path)
    assert [step.observation[-8:] for step in run.steps[:2]] == ["seen@1.1", "seen@1.2"]
    build(path, tmp_path / "out")
    asked = {row["source"]["step"] for row in rows(tmp_path / "out", "next_action")}
    assert {2, 3} & asked == {3}


def test_a_folder_of_other_files_is_not_overwritten(tmp_path):
    (tmp_path / "tasks.yaml").write_text("mine")
    path = save(tmp_path / "runs", coding_run(1))
    assert aptbench("build", path, "--assume-successful", "--output-dir", tmp_path).code == 2
    assert (tmp_path / "tasks.yaml").read_text() == "mine"

import subprocess
import sys

import numpy as np
import pytest
from simulated_runs import STEPS, TASKS, World, on_disk
from support import aptbench, show

from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder


@pytest.fixture
def world():
    return World(np.random.default_rng(0))


@pytest.fixture
def pair(world):
    """B is clearly better."""
    a, b = world.mix(2)
    return a[:8], b[:8] - 0.3


def refusal(*arguments):
    outcome = aptbench("compare", *arguments)
    assert (outcome.code, outcome.out) == (2, "")
    return outcome.err


def by_step_and_key(*arguments):
    lines = aptbench("compare", *arguments, "--json").lines
    found = {(line["step"], line["key"]): line for line in lines}
    assert len(found) == len(lines)
    return found


def test_each_line_is_b_minus_a_and_names_the_better_run(tmp_path, pair):
    a, b = on_disk(tmp_path / "a", pair[0]), on_disk(tmp_path / "b", pair[1])
    lines, swapped = by_step_and_key(a, b), by_step_and_key(b, a)
    for ours, theirs in zip(show(a), show(b), strict=True):
        for key, score in ours["scores"].items():
            line = lines[ours["step"], key]
            assert line["difference"] == pytest.approx(theirs["scores"][key] - score)
            assert line["low"] < line["difference"] < line["high"]
            assert swapped[ours["step"], key]["low"] == pytest.approx(-line["high"])
    for key in ("overall_bpb", "overall"):  # less is better in one, and more in the other
        assert lines[800, key]["recent"]["verdict"] == "b"
        assert swapped[800, key]["recent"]["verdict"] == "a"
    recent = lines[800, "overall_bpb"]["recent"]
    assert (recent["steps"], recent["about"]) == ([600, 700, 800], "runs")
    assert recent["high"] - recent["difference"] < recent["detectable"] < 0.1
    text = aptbench("compare", a, b).out
    assert "b is the better run on overall_bpb" in text
    assert "better mix" not in text


def test_one_evaluation_speaks_of_checkpoints_and_a_run_ties_with_itself(tmp_path, pair):
    a, b = on_disk(tmp_path / "a", pair[0][:1]), on_disk(tmp_path / "b", pair[1][:1])
    assert "b is the better checkpoint" in aptbench("compare", a, b).out
    lines = by_step_and_key(a, a)
    assert {(line["difference"], line["verdict"]) for line in lines.values()} == {(0, "unclear")}
    assert lines[100, TASKS[0]]["high"] > 3  # no changed answer in 60 does not show equality


def test_a_winner_that_is_behind_at_the_last_step_is_said_to_be(tmp_path, world):
    for name, gaps in (("a", [0, 0, 0]), ("b", [0.6, 0.6, -0.2])):
        for seed, run in enumerate(world.mix(3)):
            on_disk(tmp_path / f"{name}{seed}", run[:3] + np.array(gaps)[:, None, None])
    mixes = [f"{name}={tmp_path / name}?" for name in "ab"]
    assert "the order is reversed" in aptbench("compare", *mixes).out
    final = by_step_and_key(*mixes)[300, "overall_bpb"]
    assert (final["verdict"], final["recent"]["verdict"]) == ("b", "a")


def test_rows_of_one_cluster_count_as_one(tmp_path, pair):
    def in_one_cluster(record):
        record.cluster = "all"

    a, b = (
        on_disk(tmp_path / n, run[:1], edit=in_one_cluster)
        for n, run in zip("ab", pair, strict=True)
    )
    assert {line["verdict"] for line in by_step_and_key(a, b).values()} == {"unclear"}


def test_six_mixes_are_ranked_with_their_ties(tmp_path, world):
    gaps = {"web": 0, "books": 0, "code": -0.3, "agents": -0.6, "math": 0, "noise": 0.3}
    for name, gap in gaps.items():
        for seed, run in enumerate(world.mix(2)):
            on_disk(tmp_path / f"{name}-{seed}", run[:3] + gap)
    mixes = [f"{name}={tmp_path / name}-*" for name in gaps]
    lines = aptbench("compare", *mixes, "--json").lines
    assert [lines[place]["name"] for place in (0, 1, 5)] == ["agents", "code", "noise"]
    ties = {line["name"]: set(line["ties"]) for line in lines}
    assert (ties["agents"], ties["web"]) == (set(), {"books", "math"})
    assert "agents is the best mix" in aptbench("compare", *mixes).out
    with_one_seed = aptbench("compare", mixes[3], tmp_path / "web-0").out
    assert "agents has the better runs" in with_one_seed


def test_only_items_under_the_same_prompt_count_and_the_rest_are_named(tmp_path, pair, caplog):
    def edit(record):
        if record.row >= 40:
            record.prompt_hash, record.metrics["gold_bits"] = "other", 1e6
        return record.task != TASKS[2]

    a = on_disk(tmp_path / "a", pair[0][:3])
    b = on_disk(tmp_path / "b", pair[0][:2], edit=edit, backend="vllm", fingerprint="other")
    RunFolder(b).write(Evaluation(step=300, attempt=1, status="failed", reason="It crashed."))
    line = by_step_and_key(a, b)[200, "overall_bpb"]
    assert (line["difference"], line["rows"], line["tasks"]) == (0, 80, 2)
    for words in (
        "20 of 60 in group/action_bpb",
        "60 of 60 in group/atomic",
        "1 with no counterpart",
        "1 failed or skipped",
        "vllm in float32",
    ):
        assert words in caplog.text


def test_runs_with_other_batch_sizes_line_up_by_tokens(tmp_path, pair):
    a = on_disk(tmp_path / "a", pair[0])
    b = on_disk(tmp_path / "b", pair[0], steps=[s // 2 for s in STEPS], tokens_per_step=20)
    lines = by_step_and_key(a, b, "--by", "tokens")
    assert {step for step, _ in lines} == set(STEPS[:8])
    assert {line["difference"] for line in lines.values()} == {0}
    assert "different numbers of tokens" in aptbench("compare", a, b).out


def test_the_items_that_changed_most_are_listed(tmp_path, pair):
    changed = pair[0][:1].copy()
    changed[0, 1, 7] += 2
    changed[0, 0, 3] -= 0.01
    a, b = on_disk(tmp_path / "a", pair[0][:1]), on_disk(tmp_path / "b", changed)
    changes = by_step_and_key(a, b, "--changes=5")[100, "overall_bpb"]["changes"]
    assert [(change["task"], change["row"]) for change in changes] == [(TASKS[1], 7), (TASKS[0], 3)]
    assert changes[0]["b"] - changes[0]["a"] == pytest.approx(2)


def test_what_cannot_be_compared_is_refused_with_its_cause(tmp_path, pair):
    def other_prompt(record):
        record.prompt_hash = "other"

    run = pair[0][:1]
    a, copy = on_disk(tmp_path / "a", run), on_disk(tmp_path / "lr=0.1", run)
    late = on_disk(tmp_path / "late", run, steps=[7], tokens_per_step=None)
    assert "Nothing is comparable" in refusal(a, on_disk(tmp_path / "b", run, edit=other_prompt))
    assert "no evaluation at the same step" in refusal(a, late)
    assert "different steps: 100, 7" in aptbench("compare", a, late, "--by=final").out
    assert "counted no tokens" in refusal(a, late, "--by=tokens")
    assert "share no items of 'speed'" in refusal(a, copy, "--key=speed")
    assert "named twice" in refusal(f"one={a}", f"one={a}", copy)
    assert "not two seeds" in refusal(f"one={a}", f"one={copy}", tmp_path / "late", "--by=final")
    assert "No folder matches" in refusal(f"one={tmp_path}/z*", a)
    assert "at least two" in refusal(a)


def test_reading_commands_never_import_torch(tmp_path, pair):
    a, b = (str(on_disk(tmp_path / n, run[:3])) for n, run in zip("ab", pair, strict=True))
    commands = [["show", a], ["compare", a, b], ["report", a, b, "-o", str(tmp_path / "r.html")]]
    script = (
        "import sys; from aptbench_callback.cli.app import app\n"
        f"for command in {commands!r}: app(command, standalone_mode=False)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert (tmp_path / "r.html").exists()

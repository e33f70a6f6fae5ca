"""What people paste: the terminal's text, the report's picture, and the training log."""

import io
import logging
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from simulated_runs import TASKS, World, on_disk
from support import aptbench
from tqdm import tqdm

from aptbench_callback.base.log import logger
from aptbench_callback.cli import output
from aptbench_callback.store.results import ItemRecord
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.scoring import Key, score_keys
from aptbench_callback.trackers.console import log_line


@pytest.fixture
def run():
    return World(np.random.default_rng(0)).mix(1)[0]


def words(outcome):
    assert outcome.code == 0, outcome.err
    assert max(map(len, outcome.out.splitlines())) <= 100
    return " ".join(outcome.out.split())


def saved_model(folder, look, edit):
    run = RunFolder(on_disk(folder, [look], steps=[0], edit=edit))
    [evaluation] = run.evaluations()
    run.write(evaluation.model_copy(update={"source": folder.name}), run.items(evaluation))
    return folder


def test_two_saved_models_of_one_task_get_one_row_and_no_curves(tmp_path, run):
    a, b = (
        saved_model(tmp_path / (name * 40), run[0] - gap, lambda record: record.task == TASKS[1])
        for name, gap in (("a", 0), ("b", 0.1))
    )
    text = words(aptbench("compare", a, b, "--changes=3"))
    assert "checkpoint on overall_bpb (only 1 of its 3 tasks), by 0.100 bits per byte" in text
    assert "step 0" not in text
    assert text.partition("changed most")[0].count("-0.100 -0.100 to") == 1

    [written] = aptbench("report", a, b, "-o", tmp_path / "two.html", "--json").lines
    assert written["picture"] == str(tmp_path / "two.png")
    assert (tmp_path / "two.png").read_bytes().startswith(b"\x89PNG")
    assert "<h2>Curves" not in (tmp_path / "two.html").read_text(encoding="utf-8")
    assert aptbench("report", a, b, "-o", tmp_path / "two.svg").code == 0
    drawn = " ".join(ElementTree.parse(tmp_path / "two.svg").getroot().itertext())
    assert "-0.100" in drawn
    assert "better checkpoint" in " ".join(drawn.split())
    assert "over time" not in drawn


def test_no_interval_runs_past_what_a_score_can_be(tmp_path, run):
    def in_two_clusters(record):
        record.cluster = str(record.row % 2)

    other = run[:1] - 0.6 * (np.arange(run.shape[-1]) % 2)
    a, b = (
        on_disk(tmp_path / n, r, edit=in_two_clusters) for n, r in (("a", run[:1]), ("b", other))
    )
    assert max(line["high"] for line in aptbench("compare", a, b, "--json").lines) > 100
    text = words(aptbench("compare", a, b))
    assert "too few items" in text
    assert all(abs(float(number)) <= 100 for number in re.findall(r"[+-]\d+\.\d+", text))


def with_control(folder, run, factor, noise):
    stored, draw = RunFolder(on_disk(folder, run, control="c")), np.random.default_rng(0)
    [evaluation] = stored.evaluations()
    records = [
        ItemRecord(
            **{"suite": "control", "task": "control", "row": row, "cluster": str(row)},
            metrics={"gold_bits": 100 * factor * (1 + shift), "gold_bytes": 100},
        )
        for row, shift in enumerate(noise * (draw.permutation(20) - 9.5) / 10)
    ]
    evaluation.scores |= score_keys([Key.bits_per_byte("control_bpb", "control")], records)
    stored.write(evaluation, stored.items(evaluation) + records)
    return folder


@pytest.mark.parametrize(
    ("factor", "noise", "headline"),
    [(1, 0, "gain is specific."), (0.9, 0, "gain is general."), (0.95, 0.5, "It is unclear if")],
)
def test_the_headline_says_whether_a_gain_is_specific(tmp_path, run, factor, noise, headline):
    a = with_control(tmp_path / "a", run[:1], 1, 0)
    b = with_control(tmp_path / "b", 0.9 * run[:1], factor, noise)
    assert headline in words(aptbench("compare", a, b)).partition("With at least")[0]
    lines = aptbench("compare", a, b, "--net-of=control_bpb", "--json").lines
    net = next(line["net"] for line in lines if line["key"] == "overall_bpb")
    assert net["difference"] == pytest.approx(0.9 - factor)
    assert {"low", "high", "verdict"} <= net.keys()


def test_a_net_difference_is_worded_as_better_or_worse_and_lies_in_its_interval(tmp_path, run):
    a = with_control(tmp_path / "a", run[:1], 1, 0)
    b = with_control(tmp_path / "b", 0.9 * run[:1], 0.95, 0.5)
    text = words(aptbench("compare", a, b))
    assert re.search(r"b is 5\.0% better \(from [\d.]+% worse to [\d.]+% better\)", text)
    diverged = with_control(tmp_path / "diverged", 4 * run[:1], 1.5, 0.1)
    text = words(aptbench("compare", a, diverged))
    low, high = re.search(r"control_bpb \+250\.0% \+([\d.]+)% to \+([\d.]+)%", text).groups()
    assert float(low) < 250 < float(high)
    assert "diverged is 250.0% worse" in text


def test_the_picture_carries_the_caveats_of_its_page(tmp_path, run):
    a, b = on_disk(tmp_path / "a", run[:2]), on_disk(tmp_path / "b", run[:4])
    assert aptbench("report", a, b, "--by=final", "-o", tmp_path / "two.svg").code == 0
    drawn = " ".join(ElementTree.parse(tmp_path / "two.svg").getroot().itertext())
    assert "These are different steps: 200, 400." in drawn
    assert str(tmp_path) not in drawn


@pytest.mark.parametrize(
    "lines",
    [
        ["deepresearch/", "openend_citation_en_bpb"],
        ["multi_turn_tool_selection_", "hard_bpb"],
        ["llama-1b-fineweb-edu-plus-", "stack-v2"],
        ["x" * 30, "x" * 5],
    ],
)
def test_a_long_name_in_a_table_breaks_between_its_words(capsys, lines):
    output.print_table(["key", "a", "b", "c"], [["".join(lines), *["9" * 22] * 2, "9" * 20]])
    drawn = capsys.readouterr().out.splitlines()
    assert max(map(len, drawn)) == 100
    assert [line.split()[0] for line in drawn[2:]] == lines


def sweep(folder):
    runs = World(np.random.default_rng(0), seed_shift=0).mix(3)
    return [
        on_disk(folder / f"llama-1b-fineweb-code{share}-lr3e-4-seed0", run[:3] + 0.5 * (share > 20))
        for share, run in zip((10, 20, 30), runs, strict=True)
    ]


def test_a_ranking_of_long_names_gives_ties_by_rank(tmp_path):
    lines = aptbench("compare", *sweep(tmp_path)).out.splitlines()
    first, second, third = (line for line in lines if re.match(r"\d  +llama", line))
    assert (first.split()[-1], second.split()[-1]) == ("#2", "#1")
    assert "#" not in third


@pytest.mark.parametrize(
    ("count", "label"), [(2, "← …fineweb-code20…"), (3, "vs …fineweb-code30…")]
)
def test_the_picture_keeps_the_part_in_which_long_names_differ(tmp_path, count, label):
    assert aptbench("report", *sweep(tmp_path)[:count], "-o", tmp_path / "all.svg").code == 0
    assert label in (tmp_path / "all.svg").read_text(encoding="utf-8")


def test_a_ranking_gives_the_largest_gap_that_it_could_have_missed(tmp_path, run):
    noisy = np.random.default_rng(0).normal(0.01, 0.3, run[0].shape)
    runs = [
        on_disk(tmp_path / str(n), [run[0] + gap]) for n, gap in enumerate((0, 1e-4 * noisy, noisy))
    ]
    ties = aptbench("compare", *runs, "--json").lines[0]["against"].values()
    missed = max(tie["detectable"] for tie in ties if tie["verdict"] == "unclear")
    assert missed > 0.01 and f"up to {missed:.3f} bits" in words(aptbench("compare", *runs))


def test_the_first_lines_of_a_page_name_no_key(tmp_path, run):
    a = with_control(tmp_path / "a", run[:1], 1, 0)
    b = with_control(tmp_path / "b", 0.9 * run[:1], 1.1, 0)
    assert aptbench("report", a, b, "-o", tmp_path / "page.html").code == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    first = page.partition("<h1>")[2].partition('class="note"')[0]
    assert "a is better at predicting the control text." in first and "_bpb" not in first


def test_a_task_that_is_the_primary_key_has_its_row_net_of_the_control(tmp_path, run):
    a = with_control(tmp_path / "a", run[:1], 1, 0)
    b = with_control(tmp_path / "b", 0.9 * run[:1], 0.95, 0)
    text = words(aptbench("compare", a, b, "--key=group/action_bpb"))
    assert "group/action_bpb control_bpb -5.0%" in text


def test_a_result_is_a_few_aligned_lines(tmp_path, run):
    [evaluation] = RunFolder(on_disk(tmp_path, run[-1:])).evaluations()
    health = {"pause_s": 0.25, "lag_steps": 3, "time_share": 0.004}
    title, header, *rows, cost = log_line(evaluation, health).splitlines()
    assert title == "Scores at step 100:"
    assert [row.split()[0] for row in rows] == ["planning", "action", "atomic", "overall"]
    for row in rows:
        bits = evaluation.scores[f"{row.split()[0]}_bpb"].value
        assert row[header.index("bits per byte") :].startswith(f"{bits:.3f} ")
    assert "0.4% of the run's time" in cost
    evaluation.scores["overall_bpb"].scored = 7
    overall = log_line(evaluation, {}).splitlines()[-1]
    assert overall.endswith(f"{evaluation.scores['overall'].scored} items (bits: 7)")


@pytest.mark.parametrize("configured", [False, True])
def test_a_log_line_leaves_the_progress_bar_whole(monkeypatch, configured):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(screen)] * configured)
    with tqdm(total=2, file=screen, mininterval=0) as bar:
        bar.update()
        logger.info("first\nsecond")
        bar.update()
    shown = [line.rpartition("\r")[2] for line in screen.getvalue().split("\n")]
    prefix = "" if configured else "[aptbench] "
    assert shown[:2] == [f"{prefix}first", f"{prefix}second"]
    assert shown[2].startswith("100%")


def test_time_left_counts_from_the_first_report_of_progress(monkeypatch, caplog):
    monkeypatch.setattr(output, "monotonic", iter(range(31)).__next__)
    with output.progress_bar("Building", "questions") as show:
        for done in range(1, 32):
            show(done, 100)
    assert caplog.messages == ["Building: 31 of 100 questions, about 0:01:09 left."]

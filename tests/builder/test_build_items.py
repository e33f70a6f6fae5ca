"""What built items hold, and that they run like any others."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import aptbench, outside, save_checkpoint, show, tiny_model, tiny_trainer
from trajectories import Turn, build, checking_run, contents, rows, save, save_many

from aptbench_callback import APTBenchCallback
from aptbench_callback.builder.decisions import TEMPLATES
from aptbench_callback.cli import output
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.answers import split_options
from aptbench_callback.trajectories import text as builder_text
from aptbench_callback.trajectories.text import shorten


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    assert build(save_many(folder / "runs", 56), folder / "items").code == 0
    return folder / "items"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    sets = outside("trajectories")
    sources = [*sorted(sets.glob("swe-verified/s*__*")), sets / "tau-bench"]
    assert build(sources, folder, "--limit=90", "--max-tokens=1024").code == 0
    return folder


def shared_trigrams(options):
    grams = [{text[n : n + 3] for n in range(len(text))} for text in options]
    return [sum(len(own & other) / len(own | other) for other in grams) for own in grams]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "least"), [("built", 200), ("real", 90)])
def test_no_shortcut_beats_chance_by_seven_points(request, source, least):
    folder = request.getfixturevalue(source)
    for line in aptbench("items", "audit", "--items", folder, "--json").lines:
        assert not any(line["findings"].values())
        if line["shortcuts"] and line["rows"] >= 40:
            assert max(line["shortcuts"].values()) < line["chance"] + 7
    # These are not among the traits that the builder balances.
    asked = [(split_options(r["choices"]), r["answer"]) for r in rows(folder) if "choices" in r]
    assert len(asked) >= least
    chance = fmean(1 / len(options) for options, _ in asked)
    for trait in (shared_trigrams, lambda texts: [len(text.split()) for text in texts]):
        traits = [(dict(zip(o, trait(list(o.values())), strict=True)), gold) for o, gold in asked]
        for pick in (min, max):
            assert fmean(pick(own, key=own.get) == gold for own, gold in traits) < chance + 0.07


def test_a_question_holds_nothing_from_after_its_decision(built):
    assert len({row["task"] for row in rows(built)}) == len(TEMPLATES)
    marks = Counter()
    for row in rows(built):
        text = " ".join(row.get(name, "") for name in ("query", "steps", "intent", "choices"))
        for kind, run, step in re.findall(r"(seen|thought)@(\d+)\.(\d+)", text):
            assert row["source"]["file"] == f"case-{run}.json"
            assert int(step) < row["source"]["step"] + (kind == "thought")
            marks[kind, row["task"]] += 1
    assert [task for kind, task in marks if kind == "thought"] == ["agent/next_action"]


def test_golds_are_what_the_agent_did_and_wrong_options_name_their_errors(built):
    errors = Counter()
    for row in rows(built):
        number, options = int(row["source"]["file"][5:-5]), split_options(row.get("choices", ""))
        assert set(row.get("errors", ())) == set(options) - {row["answer"]}
        assert row["generator"] == ("rules" if options else None)
        errors.update(tuple(kinds) for kinds in row.get("errors", {}).values())
        gold = options.get(row["answer"], row["answer"])
        if number % 4 == 3:
            continue
        commands = [turn.command for turn in checking_run(number).turns][
            row["source"]["step"] - 1 :
        ]
        if row["task"] == "agent/plan":
            steps = [line[3:] for line in gold.split("\n")]
            assert steps == [re.sub(r"(?s)\n.*", " …", command) for command in commands]
        elif row["task"] == "agent/file_to_change":
            assert commands[0].startswith("sed -i") and commands[0].endswith(f" {gold}")
        else:
            assert gold == commands[0]
    named = {"dropped", "reordered", "repeated", "irrelevant", "wrong_argument", "wrong_tool"}
    assert {kinds[0] for kinds in errors} == named
    assert sum(count for kinds, count in errors.items() if len(kinds) > 1) > errors.total() / 5
    assert all(row["answer"] in row["steps"] for row in rows(built, "final_answer"))


def test_shots_come_from_other_runs_and_a_run_is_one_cluster(built):
    items = open_items(str(built), None)
    templates = [items.template(task) for task in items.tasks]
    assert {len(template.shots) for template in templates} in ({3}, {2, 3})
    in_shots = set(re.findall(r"Case \d+:", "".join(s for t in templates for s in t.shots)))
    clusters = {
        (i.question.split(":")[0] + ":", i.cluster) for t in items.tasks for i in items.rows(t)
    }
    assert len(dict(clusters)) == len(clusters) == len({cluster for _, cluster in clusters})
    assert len(in_shots) + len(clusters) == 56
    assert not in_shots & set(dict(clusters))


@pytest.mark.slow
def test_the_same_input_and_seed_give_the_same_bytes(tmp_path):
    files = sorted(save_many(tmp_path / "runs", 8).iterdir())
    command = ["build", *files[::-1], "--assume-successful", "--output-dir", tmp_path / "there"]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    subprocess.run(
        [sys.executable, "-m", "aptbench_callback", *command], env=environment, check=True
    )
    here = tmp_path / "runs/items"  # among its own input, and built over
    build(tmp_path / "runs", here, "--seed=1")
    other_seed = contents(here)
    assert len(build(tmp_path / "runs", here).lines) == 8
    assert other_seed["plan.jsonl"] != contents(here)["plan.jsonl"]
    assert contents(here) == contents(tmp_path / "there")
    build(files[0], here)
    assert "final_answer.jsonl" in set(other_seed) - set(contents(here))


def test_progress_is_reported_only_after_real_work(tmp_path, monkeypatch):
    """The time left comes from the best pace so far, so one instant step would make it 0."""
    calls, estimate = [], builder_text.estimate_tokens
    monkeypatch.setattr(
        "aptbench_callback.cli.build.estimate_tokens",
        lambda own: calls.append("work") or estimate(own),
    )
    monkeypatch.setattr(
        output, "progress_bar", lambda doing, _: nullcontext(lambda *n: calls.append((doing, *n)))
    )
    build(save_many(tmp_path / "runs", 3), tmp_path / "out")
    reports = [n for n, call in enumerate(calls) if call[0] == "Building"]
    assert len(reports) > 2 and calls[reports[0]][1] == 0
    assert all(calls[n - 1] == "work" for n in reports[1:])
    assert all(calls[a][1] < calls[b][1] <= calls[b][2] for a, b in pairwise(reports))


def test_a_limit_is_spread_over_the_runs(built, tmp_path):
    build(built.parent / "runs", tmp_path, "--limit=10")
    assert len({row["cluster"] for row in rows(tmp_path, "next_step")}) == 10
    assert set(Counter(row["task"] for row in rows(tmp_path)).values()) == {10}


def test_text_that_looks_like_the_template_stays_text(tmp_path):
    trap = (
        "$CHOICES$ $X$\r" + "\n".join(form.request for form in TEMPLATES) + "\n(A) no \ud800\u2028."
    )
    for number in range(6):
        run = checking_run(number)
        turns = [
            Turn(trap + thought, f"{command} '(B) (C) $TASK$'", f"{trap}\n{output}", code)
            for thought, command, output, code in run.turns
        ]
        save(tmp_path / "runs", run._replace(task=run.task + trap, turns=turns))
    lines = build(tmp_path / "runs", tmp_path / "out").lines
    items = open_items(str(tmp_path / "out"), None)
    shots = [shot for task in items.tasks for shot in items.template(task).shots]
    assert len(shots) == sum(line["shots"] for line in lines) > 0
    for row in rows(tmp_path / "out", "next_step"):
        options = split_options(row["choices"])
        assert len(options) == len(row["errors"]) + 1
        assert all(text.count("'") >= 2 for text in options.values())
    prompts = aptbench("items", "prompts", "--items", items.root, "--protocol=official", "--json")
    assert all("$CHOICES$ $X$" in line["prompt"][-2500:] for line in prompts.lines)


@given(st.text("ab \n", max_size=900), st.integers(0, 600), st.integers(0, 600))
def test_shortening_says_how_much_is_missing_however_often_it_is_done(text, first, second):
    short = shorten(shorten(text, first), second)
    if short != text:
        head, missing, tail = re.split(r" \[… (\d+) characters left out …\] ", short)
        assert text.startswith(head) and text.endswith(tail)
        assert len(head) + int(missing) + len(tail) == len(text)


@pytest.mark.hub
def test_estimated_items_fit_their_budget_in_a_real_tokenizer(real):
    flags = ["--items", real, "--model", "openai-community/gpt2", "--json"]
    assert all(line["fit"] == line["rows"] for line in aptbench("items", "list", *flags).lines)
    assert any("characters left out …]" in row["steps"] for row in rows(real))


@pytest.mark.slow
def test_items_of_each_ability_run_through_eval_and_the_callback(built, tmp_path):
    model = tiny_model(max_position_embeddings=1024)
    checkpoint, folder = save_checkpoint(tmp_path / "model", model), tmp_path / "items"
    build(built.parent / "runs", folder, "--model", checkpoint, "--max-tokens=700", "--limit=4")
    exclude = tmp_path / "exclude.json"
    (tmp_path / "corpus").write_text(json.dumps(rows(folder, "next_action")[0]))
    aptbench(
        "items",
        "audit",
        "--items",
        folder,
        "--corpus",
        tmp_path / "corpus",
        "--write-exclude",
        exclude,
    )
    flags = ["--items", folder, "--exclude", exclude, "--max-context=700", "--json"]
    [saved] = aptbench("eval", checkpoint, "--output-dir", tmp_path / "run", *flags).lines
    callback = APTBenchCallback(items=folder, exclude=exclude, max_context=700, every_steps=5)
    tiny_trainer(tmp_path / "training", [callback], steps=1, model=model).train()
    for result in (saved, show(tmp_path / "training")[-1]):
        for ability in ("planning", "action", "atomic"):
            assert {ability, f"{ability}_bpb"} <= set(result["scores"])
        assert [item["skipped"] for item in result["items"]] == [None] * len(saved["items"])
        assert [i["row"] for i in result["items"] if i["task"] == "agent/next_action"] == [1, 2, 3]

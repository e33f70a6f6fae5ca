"""The leak check, from the batches to the verdict."""

import copy
import json
import math
import os
import shutil

import numpy as np
import pytest
import torch
import wandb_file
from hypothesis import given
from hypothesis import strategies as st
from simulated_runs import TASKS, World, on_disk
from support import ROOT, aptbench, launch, show, tiny_model, tiny_tokenizer

from aptbench_callback import APTBenchMonitor
from aptbench_callback.base import log
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.items.probes import Part, Probes, Text, TokenGrams
from aptbench_callback.store.results import Score
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.training import leak_check

TASK = "research/answer"
SETTINGS = {"items": "builtin", "tasks": [TASK], "likelihood_only": True, "leaks": True}
ITEMS = open_items("builtin", [TASK])
ROWS = ["\n".join([*row.values.values(), row.gold]) for row in ITEMS.rows(ITEMS.tasks[0])]
SHOTS = "".join(ITEMS.template(ITEMS.tasks[0]).shots)
LICENCE = (ROOT / "LICENSE").read_text()[:2500]


def batch(*documents, length=64):
    """Packed and cut into sequences, which are then reversed."""
    tokens = tiny_tokenizer()("</s>".join(documents))["input_ids"]
    tokens += [2] * (-len(tokens) % length)
    return torch.tensor(tokens).view(-1, length).flip(0)


def train(folder, model, batches, start=0, **settings):
    given = {
        "model": model,
        "tokenizer": tiny_tokenizer(),
        "output_dir": folder,
        "start_step": start,
    }
    with APTBenchMonitor(
        SETTINGS, **given, **{"every_steps": 2, "mode": "blocking"} | settings
    ) as monitor:
        for step, tokens in enumerate(batches, start=start + 1):
            model(input_ids=tokens)
            monitor.step(step)
    return monitor.launch_id


def marked(folder):
    return {
        line["step"]: {i["row"]: i["metrics"]["leaked_at"] for i in line["items"] if i["leaked"]}
        for line in show(folder)
    }


@pytest.fixture(autouse=True)
def unwarned(monkeypatch):
    monkeypatch.setattr(log, "_warned", set())


@pytest.mark.slow
def test_items_are_marked_from_their_step_and_a_rollback_unmarks_them(tmp_path, caplog):
    import wandb

    clean, model = batch(SHOTS, LICENCE, "pip install -r requirements.txt"), tiny_model()
    leaks = [
        clean,
        clean,
        batch(SHOTS[:77], ROWS[3], json.dumps(ROWS[5]), length=128),
        batch(ROWS[8], length=256),
    ]
    with wandb.init(dir=tmp_path):
        first = train(tmp_path, model, leaks)
    assert marked(tmp_path) == {0: {}, 2: {}, 4: {3: 3, 5: 3, 8: 4}}
    assert wandb_file.curve(wandb_file.files(tmp_path)[0], "aptbench_health/leaked") == [
        (0, 0),
        (2, 0),
        (4, 100 * 3 / 22),
    ]
    assert caplog.text.count("have leaked into training, from step 3") == 1
    train(tmp_path, model, [clean], start=3, resumed_launch=first)
    assert marked(tmp_path)[4] == {3: 3, 5: 3}
    assert "unchecked_steps" not in show(tmp_path)[-1]["health"]


@pytest.mark.slow
def test_exports_of_a_compiled_model_carry_findings_and_its_graph_is_unchanged(tmp_path):
    def graphs_of(run):
        graphs = []
        torch.compiler.reset()
        record = lambda graph, _: graphs.append(graph.code) or graph.forward  # noqa: E731
        run(torch.compile(tiny_model(use_cache=False), backend=record, fullgraph=True))
        return graphs

    batches = [batch(ROWS[1], length=256)] * 2
    watched = graphs_of(lambda model: train(tmp_path, model, batches, mode="export"))
    assert watched == graphs_of(lambda model: [model(input_ids=own) for own in batches]) != []
    assert aptbench("watch", tmp_path, "--once").code == 0
    assert marked(tmp_path) == {0: {}, 2: {1: 1}}


@pytest.mark.slow
def test_each_padded_batch_with_gradients_counts_and_no_evaluation_pass_does(tmp_path):
    def batches():
        with torch.no_grad():  # as Trainer evaluates: in the model itself, and not in its wrapper
            model.train()(input_ids=batch(ROWS[2], length=256))
        compiled.eval()  # as from_pretrained leaves a model
        compiled(torch.cat([batch(row, length=256) for row in ROWS[4:6]]))
        yield from [batch(ROWS[6], length=256)] * 2

    compiled = torch.compile(model := tiny_model(use_cache=False), backend="eager")
    train(tmp_path, compiled, batches())
    assert marked(tmp_path)[2] == {4: 1, 5: 1, 6: 1}


@pytest.mark.slow
def test_a_failure_costs_the_check_alone_and_the_result_says_so(tmp_path, monkeypatch, caplog):
    def batches():
        yield from [batch(ROWS[2], length=256)] * 2
        copy.deepcopy(model)(input_ids=batch(ROWS[4], length=256))  # a copy is not the run
        monkeypatch.setattr(leak_check.torch, "searchsorted", None)
        yield from [batch(ROWS[6], length=256)] * 2

    train(tmp_path, model := tiny_model(), batches())
    assert marked(tmp_path)[4] == {2: 1}
    assert "The leak check has stopped, and training goes on" in caplog.text
    assert "2 of 4 steps were not checked for leaks." in show(tmp_path)[-1]["remarks"]
    assert not model._forward_hooks


@pytest.mark.deepspeed
@pytest.mark.slow
def test_ranks_train_bit_for_bit_and_a_leak_on_rank_1_outlives_a_kill(tmp_path):
    paths = {"PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in ("", "tests", "examples"))}
    job = ("tests/jobs/leaky_ranks.py", tmp_path)
    with pytest.raises(AssertionError, match="SIGKILL"):
        launch(*job, "first", ranks=2, environment=paths)
    launch(*job, "resumed", ranks=2, environment=paths)
    for layout in ("ddp", "zero3"):
        plain, checked = (
            tmp_path / f"{layout}-{name}/checkpoint-3/model.safetensors"
            for name in ("plain", "checked")
        )
        assert plain.read_bytes() == checked.read_bytes()
        assert aptbench("watch", tmp_path / f"{layout}-checked", "--once").code == 0
        assert marked(tmp_path / f"{layout}-checked")[4] == {7: 3}
    assert "unchecked_steps" not in show(tmp_path / "zero3-checked")[-1]["health"]


GRAMS = TokenGrams(tiny_tokenizer())
TEXTS = [
    Text(TASK, row, str(row), [Part([f"{LICENCE}\n\n{SHOTS[:600]}\n\n{text}"])])
    for row, text in enumerate(ROWS)
]
PROBES = Probes(TEXTS, GRAMS)


@given(st.sets(st.integers(0, len(ROWS) - 1)), st.integers(0, 300))
def test_exactly_the_planted_rows_are_found_whatever_they_share(planted, offset):
    documents = [LICENCE[offset:], SHOTS, *(ROWS[row] for row in planted)]
    seen = GRAMS.hashes(GRAMS.symbols(batch(*documents, length=4096).numpy().ravel()))
    assert {PROBES.parts[part][0] for part in PROBES.found(np.isin(PROBES.hashes, seen))} == planted


def with_leaks(folder, run, leaked_from=math.inf):
    """Each third row leaks at that step, and then costs almost nothing."""
    stored = RunFolder(on_disk(folder, run))
    for evaluation in stored.evaluations():
        records, leaks = stored.items(evaluation), evaluation.step >= leaked_from
        for record in records:
            record.metrics["leaked"] = float(leaks and record.row % 3 == 0)
        evaluation.scores["leaked"] = Score(100 / 3 * leaks, None, None, 180, 180)
        stored.write(evaluation, records)
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The leaky run is 0.1 worse on the clean items, and from step 600 far better on the others."""
    folder = tmp_path_factory.mktemp("runs")
    honest, leaky = (run[:12] for run in World(np.random.default_rng(0), seed_shift=0).mix(2))
    leaky = leaky + 0.1
    leaky[5:, :, ::3] -= 1.2
    return {
        "honest": with_leaks(folder / "honest", honest),
        "leaky": with_leaks(folder / "leaky", leaky, leaked_from=600),
        "unchecked": on_disk(folder / "unchecked", leaky),
    }


def text_of(*arguments):
    return " ".join(aptbench(*arguments).out.split())


def test_a_verdict_rests_on_the_clean_items_and_gives_the_gap_on_the_others(runs, tmp_path):
    fooled = text_of("compare", runs["honest"], runs["unchecked"])
    assert (
        "honest is the better" not in fooled and "1 of the 2 runs was not fully checked" in fooled
    )
    for command in (["compare"], ["report", "-o", tmp_path / "page.html"]):
        text = text_of(*command, runs["honest"], runs["leaky"])
        assert "honest is the better" in text and "60 leaked or excluded items are left out" in text
        assert "A paraphrase is not found" in text and "checked for leaks" not in text
    lines = aptbench("compare", runs["honest"], runs["leaky"], "--json").lines
    [line] = [line for line in lines if "leaks" in line]
    assert (line["rows"], line["recent"]["difference"]) == (120, pytest.approx(0.1, abs=0.03))
    assert line["leaks"]["difference"] < -1 and line["notes"] == []
    alone = {name: text_of("report", runs[name], "-o", tmp_path / "one.html") for name in runs}
    assert "on 120 items. 60 leaked" in alone["leaky"]
    assert [name for name in runs if "checked for leaks" in alone[name]] == ["unchecked"]


def test_an_exclude_file_gives_the_same_verdict_from_stored_records(runs, tmp_path):
    tasks = {
        task: {"digest": "", "rows": {row: ["in_corpus"] for row in range(0, 60, 3)}}
        for task in TASKS
    }
    (file := tmp_path / "exclude.json").write_text(json.dumps({"tasks": tasks}))
    checked = aptbench("compare", runs["honest"], runs["leaky"], "--json").lines
    listed = aptbench(
        "compare", runs["honest"], runs["unchecked"], "--exclude", file, "--json"
    ).lines
    assert [line["difference"] for line in listed] == [line["difference"] for line in checked]
    text = text_of("compare", runs["honest"], runs["unchecked"], "--exclude", file)
    assert "1 of the 2 runs was not fully checked for leaks beyond the exclude file" in text
    other = shutil.copytree(runs["unchecked"], tmp_path / "other")
    attempt = other / "attempts/1/attempt.json"
    attempt.write_text(attempt.read_text().replace('"official"', '"builtin"'))
    assert (
        "made for other items" in aptbench("compare", runs["honest"], other, "--exclude", file).err
    )


@pytest.mark.slow
def test_the_gap_to_a_baseline_says_what_leaked_into_that(tmp_path):
    train(leaky := tmp_path / "leaky", tiny_model(), [batch(ROWS[2], ROWS[3], length=256)] * 2)
    train(tmp_path / "clean", tiny_model(), [batch(LICENCE)] * 2, baseline=leaky)
    [*_, last] = show(tmp_path / "clean")
    assert "2 items leaked into the baseline. The gap to it leaves them out." in last["remarks"]


def test_no_stop_rule_is_fooled(runs):
    def stops(run, *flags):
        flags = [*(f"--early-stop-{flag}" for flag in flags), "--baseline", runs["honest"]]
        return [
            line["step"]
            for line in aptbench("replay", run, *flags, "--json").lines
            if line["stops"]
        ]

    target = ("rule=target", "target=1.42", "patience=3", "warmup-steps=500")
    assert stops(runs["unchecked"], *target) and not stops(runs["leaky"], *target)
    futility = ("rule=futility", "min-delta=0.02", "warmup-steps=500")
    assert stops(runs["leaky"], *futility) and not stops(runs["unchecked"], *futility)

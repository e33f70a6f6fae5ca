import json
from itertools import pairwise

import pytest
from example_checks import assert_example_scores_its_checkpoints
from support import aptbench, launch, outside, show

from aptbench_callback.cli import demo
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.answers import split_options


@pytest.mark.deepspeed
@pytest.mark.slow
def test_the_accelerate_example_under_zero3(tmp_path):
    script, loss = "examples/accelerate_loop.py", ("loss", "_step")
    assert_example_scores_its_checkpoints(script, tmp_path, loss, "backend=transformers")


@pytest.mark.extended
@pytest.mark.slow
def test_the_mixes_example_ends_in_a_verdict_and_a_report(tmp_path):
    options = ["--output-dir", tmp_path, "--steps=24", "--every=24", "items=builtin"]
    output = launch("examples/compare_mixes.py", *options, "likelihood_only=true", "limit=8")
    assert "prose+agents is the better mix on overall_bpb" in output
    assert "is the better mix" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_demo_shows_bits_per_byte_falling(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_STEPS", 30)
    monkeypatch.delenv("WANDB_MODE")
    outcome = aptbench("demo", "--output-dir", tmp_path)
    assert outcome.code == 0
    assert "bits per byte (lower is better)" in outcome.out
    assert "not APTBench scores" in outcome.out
    curve = [result["scores"]["overall_bpb"] for result in show(tmp_path)]
    assert len(curve) == 7
    assert all(later < earlier for earlier, later in pairwise(curve[:4]))


def test_the_demos_text_holds_none_of_the_scored_items():
    text, items = "".join(demo.demo_text()), open_items("builtin", None)
    for task in items.tasks:
        for item in items.rows(task):
            gold = split_options(item.values.get("CHOICES", "")).get(item.gold, "")
            assert max(item.values.values(), key=len) not in text
            assert not gold or gold not in text


@pytest.mark.extended
@pytest.mark.slow
def test_a_leaky_mix_wins_only_without_the_check(tmp_path):
    runs = outside("trajectories") / "swe-verified"
    sources = [f"trajectories={runs}", f"outcomes={next(runs.glob('sb-cli-reports/*.json'))}"]
    output = launch("examples/leaky_mix.py", "--output-dir", tmp_path, "items=builtin", *sources)
    unchecked, checked = " ".join(output.split()).split(" checked: ")
    assert "leaky is the better" in unchecked and "leaky is the better" not in checked
    leaked = json.loads((tmp_path / "leaked.json").read_text())
    marks = {
        (i["task"], i["row"]): i["leaked"] for i in show(tmp_path / "checked/leaky")[-1]["items"]
    }
    assert sum(marks[task, row] for task, row in leaked) >= 0.95 * len(leaked)

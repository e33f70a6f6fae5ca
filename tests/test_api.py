"""`evaluate`, and the two examples that use it."""

import os
import random
import runpy
import sys

import numpy as np
import pytest
import torch
from support import FEW_ITEMS, ROOT, aptbench, flags, save_checkpoint, tiny_model, tiny_tokenizer

from aptbench_callback import UsageError, evaluate, load_results


def values(results):
    return dict(zip(results.scores.key, results.scores.value, strict=True))


def by_command(checkpoint, folder):
    [line] = aptbench("eval", checkpoint, *flags(FEW_ITEMS), "--output-dir", folder, "--json").lines
    return line


def everything_of(model):
    return (
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        (dict(os.environ), model.config.to_dict(), model.generation_config.to_dict()),
        [module.training for module in model.modules()],
        [(p.data_ptr(), p._version, p.dtype, p.grad.sum().item()) for p in model.parameters()],
    )


@pytest.mark.slow
def test_a_model_in_memory_scores_as_its_checkpoint_and_is_left_as_it_was(tmp_path, caplog):
    model, tokens = tiny_model(attention_dropout=0.5).train(), torch.tensor([[5, 6, 7]])
    model.__class__ = type("Mine", (type(model),), {"__module__": __name__})
    model(tokens, labels=tokens).loss.backward()
    model.generation_config.temperature = 0.3  # without sampling, which saving refuses
    tokenizer = tiny_tokenizer()
    compiled = torch.compile(model, backend="eager")
    # First, since any save imports DeepSpeed, which sets an environment variable.
    same = save_checkpoint(tmp_path / "same")
    before = everything_of(model)
    results = evaluate(compiled, FEW_ITEMS, tokenizer=tokenizer, step=7)
    assert everything_of(model) == before
    assert "Mine is rebuilt from its config" in caplog.text
    expected = by_command(same, tmp_path / "run")
    assert values(results) == pytest.approx(expected["scores"], abs=1e-4)
    assert set(results.scores.fingerprint) == {expected["fingerprint"]}
    assert results.items.output.tolist() == [item["output"] for item in expected["items"]]
    assert set(zip(results.items.run, results.items.step, strict=True)) == {("Mine", 7)}


@pytest.mark.slow
def test_a_hub_name_scores_as_its_folder(tmp_path, monkeypatch):
    cached, commit = tmp_path / "hub/models--team--tiny", "0" * 40
    folder = save_checkpoint(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    results = evaluate("team/tiny", **FEW_ITEMS)
    expected = by_command(folder, tmp_path / "run")["scores"]
    assert values(results) == pytest.approx(expected, abs=1e-4)
    assert set(results.scores.run) == {"team/tiny"}


def test_a_model_that_cannot_be_saved_whole_is_refused():
    with torch.device("meta"):
        empty = tiny_model()
    for model, tokenizer, cause in (
        (torch.nn.Linear(2, 2), "any", "not a Linear"),
        (tiny_model(), None, "Pass tokenizer="),
        (empty, "any", "sharded or offloaded"),
    ):
        with pytest.raises(UsageError, match=cause):
            evaluate(model, tokenizer=tokenizer, **FEW_ITEMS)


@pytest.mark.slow
def test_the_commands_refusal_is_raised_with_its_message(tmp_path):
    with pytest.raises(UsageError, match=r"^\S*nowhere is not a folder"):
        evaluate(tmp_path / "nowhere", **FEW_ITEMS)


@pytest.mark.slow
def test_the_lightning_example_scores_optimizer_steps(checkpoint, tmp_path, monkeypatch):
    settings = ["items=builtin", "tasks=terminal", "limit=2", "mode=blocking"]
    options = [f"--output-dir={tmp_path}", f"--tokenizer={checkpoint}", "--steps=3", "--every=2"]
    monkeypatch.setattr(sys, "argv", ["example", *options, *settings])
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples/lightning_module.py"), run_name="__main__")
    scores = load_results(tmp_path).scores
    curve = scores[scores.key == "overall_bpb"].set_index("step").value
    assert curve.index.tolist() == [0, 2, 3]
    saved = by_command(tmp_path / "final", tmp_path / "saved")["scores"]["overall_bpb"]
    assert curve[3] == pytest.approx(saved, abs=1e-4) != curve[2]
    [path] = tmp_path.glob("checkpoints/*.ckpt")
    state = torch.load(path, weights_only=True)["callbacks"]["APTBench"]
    assert state["launch_id"] == example["callback"].launch_id is not None


@pytest.mark.slow
def test_the_notebook_runs(checkpoint):
    import nbformat
    from nbclient import NotebookClient

    text = (ROOT / "examples/notebook.ipynb").read_text(encoding="utf-8")
    notebook = nbformat.reads(text.replace("HuggingFaceTB/SmolLM2-135M", str(checkpoint)), 4)
    check = "assert curves.overall_bpb[20] < curves.overall_bpb[0] and len(bits) == 12\n"
    check += "assert after.scores.equals(results.scores.query('step == 20').reset_index(drop=True))"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    NotebookClient(notebook, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any("[aptbench]" in output.get("text", "") for output in outputs)

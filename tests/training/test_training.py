"""Real Trainer runs in this process, each with a real sidecar."""

import logging
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
import wandb_file
from support import (
    FEW_ITEMS,
    aptbench,
    assert_same_records,
    at_step,
    flags,
    is_alive,
    is_writing,
    missing,
    show,
    sidecars,
    statuses,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
    wait_for,
)

from aptbench_callback import APTBenchCallback, APTBenchMonitor, UsageError


def outcome(trainer):
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    draws = random.random(), np.random.random(), torch.rand(1).item()
    return losses, draws, {k: v.tolist() for k, v in trainer.model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.own_sidecar
def test_an_async_run_is_bit_identical_and_its_results_are_logged(tmp_path, caplog, monkeypatch):
    for name in ("HF_TOKEN", "WANDB_API_KEY", "VLLM_API_KEY", "APTBENCH_LLM_KEY"):
        monkeypatch.setenv(name, "hush-hush")
    arguments = {"steps": 5, "gradient_accumulation_steps": 2}
    plain = outcome(tiny_trainer(tmp_path / "plain", [], **arguments))
    callback = APTBenchCallback(FEW_ITEMS, every_tokens=300, tokens_per_step=128)
    assert outcome(tiny_trainer(tmp_path, [callback], **arguments)) == plain

    results = show(tmp_path)
    assert [(r["step"], r["tokens"]) for r in results] == [(0, 0), (3, 384), (5, 640)]
    assert results[0]["status"] == results[-1]["status"] == "ok"
    assert "Scores at step 5 (not APTBench scores):" in caplog.text
    assert "of the run's time" in caplog.text
    assert caplog.text.count("Training batches hold up to 32 tokens") == 1
    assert list((tmp_path / "aptbench/spool").iterdir()) == []
    assert sidecars() == []
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"hush-hush" not in written + caplog.text.encode()


@pytest.mark.slow
def test_an_early_stop_scores_the_last_weights_and_not_the_best(tmp_path):
    def spoil_and_stop(model, control):
        model.model.norm.weight.data *= 30
        control.should_training_stop = True

    saves = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    callbacks = [APTBenchCallback(FEW_ITEMS), at_step(2, spoil_and_stop)]
    counted = {"include_num_input_tokens_seen": "all"}
    trainer = tiny_trainer(tmp_path, callbacks, load_best_model_at_end=True, **saves, **counted)
    trainer.train()
    assert trainer.state.best_global_step == 1
    saved = [tmp_path / "checkpoint-2", "--output-dir", tmp_path / "saved", "--json"]
    [expected] = aptbench("eval", *saved, *flags(FEW_ITEMS)).lines
    last = show(tmp_path)[-1]
    assert (last["step"], last["tokens"]) == (expected["step"], expected["tokens"]) == (2, 128)
    assert_same_records(last, expected)


@pytest.mark.slow
@pytest.mark.own_sidecar
def test_when_scoring_is_slow_the_newest_snapshot_is_kept_and_the_wait_ends(
    tmp_path, caplog, fork_server, monkeypatch
):
    spool, held = tmp_path / "aptbench/spool", []

    def settle(model, control):
        wait_for(lambda: len(list(spool.glob("*/*.done"))) <= 3 and not is_writing())
        held.append(len(list(spool.iterdir())))

    callback = APTBenchCallback(FEW_ITEMS, every_steps=1, sidecar={"final_wait_s": 1})
    freeze = at_step(1, lambda *_: sidecars()[0].suspend())
    pauses = [at_step(step, settle) for step in range(1, 8)]
    tiny_trainer(tmp_path, [freeze, *pauses, callback], steps=7).train()
    assert max(held) <= 3
    assert sidecars() == []
    results = show(tmp_path)
    assert [result["status"] for result in results[2:]] == ["skipped"] * 5 + ["failed"]
    assert "final_wait_s" in results[-1]["reason"]
    warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert sum("slower than training" in warning for warning in warnings) == 1

    monkeypatch.setattr("aptbench_callback.sidecar.supervisor.COMMAND", fork_server)
    assert aptbench("watch", tmp_path).code == 0
    assert statuses(tmp_path)[7] == "ok"


@pytest.mark.slow
def test_sharing_a_device_blocks_and_ends_the_sidecar_after_each_evaluation(tmp_path):
    seen = []

    def look(model, control):
        seen.append((statuses(tmp_path), [process.pid for process in sidecars()]))
        wait_for(lambda: sidecars())
        seen.append(sidecars()[0])

    def gone(model, control):
        seen.append(not is_alive(seen[1]))

    callback = APTBenchCallback(FEW_ITEMS, every_steps=2, sidecar={"share": 0.2})
    tiny_trainer(tmp_path, [callback, at_step(1, look), at_step(2, gone)], steps=2).train()
    assert seen[0][0] == {0: "ok"}
    assert seen[2] is True
    assert statuses(tmp_path) == {0: "ok", 2: "ok"}


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_compiled_model_with_its_own_code_is_scored(tmp_path, monkeypatch):
    (tmp_path / "own_model.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    from own_model import OwnConfig, OwnForCausalLM

    OwnConfig.register_for_auto_class()
    OwnForCausalLM.register_for_auto_class("AutoModelForCausalLM")
    sizes = {k: v for k, v in tiny_model().config.to_dict().items() if k != "model_type"}
    model = OwnForCausalLM(OwnConfig(**sizes))
    callback = APTBenchCallback(FEW_ITEMS, trust_remote_code=True)
    tiny_trainer(tmp_path, [callback], steps=1, model=model, torch_compile_backend="eager").train()
    assert statuses(tmp_path) == {0: "ok", 1: "ok"}


def with_extra_head():
    model = tiny_model()
    model.value_head = torch.nn.Linear(2, 2)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "model", "named"),
    [
        ({"items": "official"}, tiny_model, "aptbench items fetch"),
        ({"tasks": "planing"}, tiny_model, "tasks: 'planing'"),
        ({"every_tokens": 100}, tiny_model, "tokens_per_step"),
        ({"max_context": 513}, tiny_model, "max_context"),
        ({"mode": "export", "export_limit_gb": 1e-6}, tiny_model, "export_limit_gb"),
        ({"max_context": 16, "mode": "export"}, tiny_model, "No selected item fits"),
        ({}, with_extra_head, "cannot be exported rightly: .* no use for value_head"),
    ],
)
def test_a_mistake_stops_the_run_before_its_first_step(tmp_path, settings, model, named):
    trainer = tiny_trainer(
        tmp_path,
        [APTBenchCallback(items=settings.pop("items", "builtin"), **settings)],
        model=model(),
    )
    with pytest.raises(UsageError, match=named):
        trainer.train()
    assert trainer.state.global_step == 0
    assert sidecars() == []
    assert list(tmp_path.glob("aptbench/attempts/*/attempt.json")) == []


@pytest.mark.slow
def test_the_monitor_loses_no_row_of_a_script_that_numbers_its_own(tmp_path):
    model = tiny_model()
    settings = {"every_tokens": 20, "start_tokens": 0, "mode": "blocking", "output_dir": tmp_path}
    with (
        wandb.init() as run,
        APTBenchMonitor(FEW_ITEMS, model=model, tokenizer=tiny_tokenizer(), **settings) as monitor,
    ):
        for step in range(1, 8):
            run.log({"loss": step}, step=step)
            monitor.step(step, tokens=step * 10)
            run.log({"speed": step}, step=step)
    [file] = wandb_file.files(tmp_path)
    rows = [row for row in wandb_file.rows(file) if "loss" in row]
    assert [(r["_step"], r["loss"], r["speed"]) for r in rows] == [(n, n, n) for n in range(1, 8)]
    assert [step for step, _ in wandb_file.curve(file, "aptbench/action")] == [0, 2, 4, 6, 7]


@pytest.mark.slow
@pytest.mark.own_sidecar
def test_the_sidecar_yields_to_training_only_while_training_goes_on(tmp_path, caplog):
    def niceness():
        return int(Path(f"/proc/{worker.pid}/autogroup").read_text().split()[-1])

    def resume_once_training_waits():
        wait_for(lambda: niceness() == 0)
        worker.resume()

    if not Path("/proc/self/autogroup").exists():
        missing("a kernel with autogroups")
    settings = {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "output_dir": tmp_path}
    with APTBenchMonitor(FEW_ITEMS, sidecar={"final_wait_s": 100}, **settings) as monitor:
        assert "Waiting up to 120 s for the sidecar" in caplog.text
        [worker] = sidecars()
        wait_for(lambda: niceness() == 10)
        worker.suspend()
        monitor.step(1)
        threading.Thread(target=resume_once_training_waits).start()
    assert statuses(tmp_path) == {0: "ok", 1: "ok"}

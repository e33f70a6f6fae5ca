import json
import os

import pytest
from layout_checks import REPLICATED_LAYOUTS, assert_every_layout_exports_exactly
from scoring_checks import assert_is_of_the_mean
from support import (
    FEW_ITEMS,
    ROOT,
    aptbench,
    assert_same_records,
    flags,
    launch,
    show,
    tiny_tokenizer,
)

ON_CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
pytestmark = [pytest.mark.slow, pytest.mark.deepspeed]


def score(checkpoint, run, *more):
    [line] = aptbench(
        "eval", checkpoint, "--output-dir", run, *flags(FEW_ITEMS), "--json", *more
    ).lines
    return line


def test_every_layout_on_two_ranks_exports_and_saves_the_frameworks_own_state_dict(tmp_path):
    assert_every_layout_exports_exactly(tmp_path, ON_CPU)
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    for own in (tmp_path / layout for layout in ("zero2", "zero3", "fsdp2")):
        lacking = ["--tokenizer", tmp_path / "tokenizer", "--model-config", own / "config"]
        direct, usual = (score(own / k, own / f"run-{k}", *lacking) for k in ("checkpoint", "hf"))
        assert_same_records(direct, usual, bits=1e-4)


def test_layouts_with_replicas_do_so_on_four_ranks(tmp_path):
    assert_every_layout_exports_exactly(tmp_path, ON_CPU, REPLICATED_LAYOUTS, ranks=4)


def test_a_zero3_run_is_bit_identical_outlasts_its_timeout_and_stops_early(tmp_path):
    paths = os.pathsep.join(str(ROOT / name) for name in ("tests", "examples"))
    environment = ON_CPU | {"PYTHONPATH": paths}
    output = launch("tests/jobs/zero3_trainer.py", tmp_path, ranks=2, environment=environment)

    def outcome(name):
        saved = tmp_path / name / "checkpoint-4"
        history = json.loads((saved / "trainer_state.json").read_text())["log_history"]
        return [row["loss"] for row in history], (saved / "model.safetensors").read_bytes()

    assert outcome("plain") == outcome("watched") == outcome("apart")
    watched = show(tmp_path / "watched")
    assert [result["status"] for result in watched] == ["ok", "ok", "failed", "ok", "ok"]
    assert "Rank 1 could not export" in watched[2]["reason"]
    assert (watched[4]["merged"]["steps"], watched[4]["merged"]["has_gaps"]) == ([1, 3, 4], True)
    saves = [tmp_path / f"watched/checkpoint-{step}" for step in (1, 3, 4)]
    assert_is_of_the_mean(watched[4], saves, tmp_path)
    assert output.count("training pauses for its writes") == 1
    assert_same_records(show(tmp_path / "apart")[-1], watched[-1], bits=1e-4)

    # Step 6 is the first with three results. Training had gone on by the time that one came.
    assert [(tmp_path / f"rank-{rank}-stopped-at").read_text() for rank in (0, 1)] == ["8", "8"]
    assert output.count("Training stops at step 8. At step 6, overall_bpb has reached its") == 1
    [saved] = (tmp_path / "stopped").glob("checkpoint-*")
    assert len(list(saved.glob("global_step8/*optim_states.pt"))) == 2
    gathered = score(saved, tmp_path / "gathered")
    (saved / "model.safetensors").unlink()  # as without stage3_gather_16bit_weights_on_model_save
    for loaded in (gathered, score(saved, tmp_path / "shards")):
        assert loaded["step"] == 8
        assert_same_records(loaded, show(tmp_path / "stopped")[-1])

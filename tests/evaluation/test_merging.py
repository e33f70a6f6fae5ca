"""Merged scores equal those of a mean that is made independently."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
import wandb_file
from safetensors.torch import load_file
from scoring_checks import assert_is_of_the_mean
from support import (
    FEW_ITEMS,
    aptbench,
    flags,
    save_checkpoint,
    show,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
)
from transformers import AutoModelForCausalLM

from aptbench_callback import APTBenchCallback, APTBenchMonitor
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.merging import MergeWindow, open_snapshot
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import snapshots

pytestmark = pytest.mark.slow
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": False}


def test_the_window_follows_a_resume_with_a_rollback_and_its_keys_work_everywhere(tmp_path):
    import wandb

    def train(steps, resume=None, **arguments):
        callback = APTBenchCallback(FEW_ITEMS, every_steps=1, mode="blocking", merge=3)
        saving = {"save_strategy": "steps", "save_steps": 1}
        tiny_trainer(tmp_path, [callback], steps=steps, **saving | arguments).train(resume)

    with wandb.init(dir=tmp_path):
        train(4)
    first = show(tmp_path)
    assert [line["merged"]["steps"] for line in first] == [[0], [1], [1, 2], [1, 2, 3], [2, 3, 4]]
    assert [line["merged"]["is_short"] for line in first] == [True] * 3 + [False] * 2
    logged = wandb_file.curve(wandb_file.files(tmp_path)[0], "aptbench/merged/overall_bpb")
    assert logged == [(line["step"], line["scores"]["merged/overall_bpb"]) for line in first]
    shutil.copytree(tmp_path / "aptbench", tmp_path / "first")

    train(5, str(tmp_path / "checkpoint-3"), per_device_train_batch_size=3)
    *_, again, last = show(tmp_path)
    assert again["scores"]["overall_bpb"] != first[4]["scores"]["overall_bpb"]
    assert (again["merged"]["steps"], last["merged"]["steps"]) == ([2, 3, 4], [3, 4, 5])
    saves = [tmp_path / f"checkpoint-{step}" for step in (3, 4, 5)]
    weights = assert_is_of_the_mean(last, saves, tmp_path)
    assert len(list(tmp_path.glob("aptbench/merge/*"))) == 3

    assert aptbench("merge", tmp_path, "--output-dir", tmp_path / "written").code == 0
    torch.testing.assert_close(load_file(tmp_path / "written/model.safetensors"), weights)
    key, runs = "merged/overall_bpb", [tmp_path / "first", tmp_path]
    lines = aptbench("compare", *runs, "--key", key, "--json").lines
    gaps = {line["step"]: line["difference"] for line in lines if line["key"] == key}
    assert gaps == pytest.approx(
        {0: 0, 1: 0, 2: 0, 3: 0, 4: again["scores"][key] - first[4]["scores"][key]}
    )
    assert key in aptbench("report", *runs, "--key", key, "-o", tmp_path / "page.html").out
    rule = ["--early-stop-rule=target", f"--early-stop-key={key}", "--early-stop-target=99"]
    looks = aptbench("replay", tmp_path, *rule, "--early-stop-patience=1", "--json").lines
    assert [look["step"] for look in looks] == [5]  # short windows do not count
    assert "anneal" not in aptbench("show", tmp_path).out


@pytest.mark.parametrize("backend", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_watch_merges_a_mixture_of_experts_of_one_config(backend, tmp_path, request, monkeypatch):
    sizes = EXPERTS | {"hidden_size": 128, "intermediate_size": 128}
    saves = [
        save_checkpoint(tmp_path / f"run/checkpoint-{step}", tiny_model("mixtral", step, **sizes))
        for step in ((1, 2, 4) if backend == "transformers" else (2, 4))
    ]
    options = [*flags(FEW_ITEMS), "--once", "--json", "--dtype=float32", f"--backend={backend}"]
    if backend == "vllm":
        options += ["--sidecar-python", request.getfixturevalue("vllm_python")]
    else:
        assert "merged" not in aptbench("watch", tmp_path / "run", *options).lines[-1]
    last = aptbench("watch", tmp_path / "run", *options, "--merge=3").lines[-1]
    weights = assert_is_of_the_mean(last, saves, tmp_path)
    if backend == "vllm":
        return
    assert last["merged"] == {"size": 3, "steps": [1, 2, 4], "is_short": False, "has_gaps": True}

    monkeypatch.setattr("aptbench_callback.evaluation.merging._SHARD_BYTES", 1000)
    (written := tmp_path / "written").symlink_to(tmp_path / "elsewhere")
    assert aptbench("merge", *saves, "--output-dir", written).code == 0
    assert (written / "generation_config.json").exists()
    assert "Name two" in aptbench("merge", saves[0], "--output-dir", tmp_path / "no").err
    shards = [load_file(file) for file in written.glob("model-*.safetensors")]
    torch.testing.assert_close({n: t for shard in shards for n, t in shard.items()}, weights)
    assert len(shards) > 2 and AutoModelForCausalLM.from_pretrained(written)
    assert "is not empty" in aptbench("merge", *saves, "--output-dir", written).err

    other = save_checkpoint(
        tmp_path / "run/checkpoint-5", tiny_model("mixtral", **sizes, rms_norm_eps=0.1)
    )
    assert (
        "different configs" in aptbench("merge", *saves, other, "--output-dir", tmp_path / "no").err
    )
    assert aptbench("watch", tmp_path / "run", *options, "--merge=3").lines[-1]["merged"][
        "steps"
    ] == [5]


def launch(folder, start, steps, size):
    given = {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "output_dir": folder}
    settings = {"every_steps": 1, "mode": "blocking", "merge": size, "start_step": start}
    with APTBenchMonitor(FEW_ITEMS, **given, **settings) as monitor:
        for step in steps:
            monitor.step(step)


def test_weights_that_were_kept_before_merge_was_turned_off_stay_out(tmp_path):
    launch(tmp_path, 0, [1], 2)
    launch(tmp_path, 1, [2], None)
    launch(tmp_path, 2, [3], 2)
    assert show(tmp_path)[-1]["merged"]["steps"] == [3]
    assert len(list(tmp_path.glob("merge/*"))) == 1


def test_the_window_gives_way_on_a_full_disk(tmp_path, monkeypatch):
    def usage(_):
        return SimpleNamespace(free=10**12 * (len(list(run.merge.iterdir())) < 2))

    launch(tmp_path, 0, [1, 2, 3], 3)
    run, settings = RunFolder(tmp_path), Settings(merge=3)
    newest = snapshots(run.merge)[-1]
    monkeypatch.setattr(shutil, "disk_usage", usage)
    [remark] = MergeWindow(run, settings, newest).make_room(open_snapshot(run, newest, settings))
    assert "too full" in remark and snapshots(run.merge) == [newest]


def test_watch_gives_up_only_the_saves_that_the_trainer_has_deleted_on_a_full_disk(tmp_path):
    def watch(step, *options):
        save_checkpoint(tmp_path / f"checkpoint-{step}", tiny_model("llama", step))
        line = aptbench("watch", tmp_path, *flags(FEW_ITEMS), "--once", "--json", *options).lines[
            -1
        ]
        return [kept.step for kept in snapshots(tmp_path / "aptbench/merge")], line["remarks"]

    full = ["--merge=3", "--min-free-gb=1e9"]
    assert watch(1, *full) == ([1], [])
    shutil.rmtree(tmp_path / "checkpoint-1")
    kept, [remark] = watch(2, *full)
    assert kept == [2] and "too full" in remark


def test_a_damaged_member_costs_one_merged_score_and_another_size_gets_other_names(tmp_path):
    launch(tmp_path, 0, [1], 2)
    [file] = tmp_path.glob("merge/*/rank-0.part-0.safetensors")
    file.write_bytes(file.read_bytes()[:-8] + os.urandom(8))
    launch(tmp_path, 1, [2, 3], 2)
    launch(tmp_path, 3, [4], 3)
    *_, damaged, whole, larger = show(tmp_path)
    assert "checksum" in damaged["remarks"][0] and "overall_bpb" in damaged["scores"]
    assert whole["merged"]["steps"] == [2, 3] and "merged/overall_bpb" in whole["scores"]
    assert "merged/overall_bpb" not in larger["scores"] and "overall_bpb" in larger["scores"]
    assert "merged/overall_bpb@" in json.dumps(larger["scores"])

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
import wandb_file
from state_machines import method
from support import (
    FEW_ITEMS,
    aptbench,
    assert_same_records,
    at_step,
    flags,
    is_writing,
    save_checkpoint,
    show,
    statuses,
    tiny_model,
    tiny_trainer,
    wait_for,
)

from aptbench_callback import APTBenchCallback, UsageError
from aptbench_callback.backends.hf.backend import TransformersBackend
from aptbench_callback.config.settings import Settings
from aptbench_callback.sidecar.checkpoint_folder import CheckpointFolder, Conversions, Stager
from aptbench_callback.sidecar.queue import SnapshotQueue
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import snapshots
from aptbench_callback.weights.checkpoint_sources import Disk, open_location
from aptbench_callback.weights.checkpoint_steps import TrainerState
from aptbench_callback.weights.checkpoints import CheckpointReader


def export(folder, steps, **settings):
    callback = APTBenchCallback(FEW_ITEMS, every_steps=1, mode="export", **settings)

    def let_the_writer_end(model, control):
        wait_for(lambda: not is_writing())

    waits = [at_step(step, let_the_writer_end) for step in range(1, steps + 1)]
    tiny_trainer(folder, [*waits, callback], steps=steps).train()


@pytest.mark.slow
def test_exports_scored_by_a_requeued_watch_equal_those_of_a_child_and_sync_once(tmp_path):
    child, exported = tmp_path / "child", tmp_path / "exported"
    export(exported, steps=3)
    assert show(exported) == []
    with subprocess.Popen([sys.executable, "-m", "aptbench_callback", "watch", exported]) as job:
        try:
            wait_for(lambda: list(exported.glob("aptbench/results/*.json")))
        finally:
            job.kill()
    first = aptbench("sync", exported, "--json").lines[0]
    assert aptbench("watch", exported / "aptbench/spool").code == 0
    assert list((exported / "aptbench/spool").iterdir()) == []

    callback = APTBenchCallback(FEW_ITEMS, every_steps=1, mode="blocking")
    tiny_trainer(child, [callback], steps=3).train()
    for ours, theirs in zip(show(exported), show(child), strict=True):
        assert ours["step"] == theirs["step"]
        assert_same_records(ours, theirs, bits=1e-4)

    later = [aptbench("sync", exported, "--json").lines[0] for _ in range(2)]
    assert {line["run_id"] for line in later} == {first["run_id"]}
    assert [line["published"] for line in later] == [4 - first["published"], 0]
    rows = [
        row for file in wandb_file.files(exported / "aptbench") for row in wandb_file.rows(file)
    ]
    assert [row["aptbench/step"] for row in rows] == [0, 1, 2, 3]


@pytest.mark.slow
def test_exports_stop_at_the_disk_limit_with_room_for_the_last_step(tmp_path):
    size = 4 * tiny_model().num_parameters()
    export(tmp_path, steps=5, export_limit_gb=3.5 * size / 1e9)
    assert [snapshot.step for snapshot in snapshots(tmp_path / "aptbench/spool")] == [0, 1, 5]
    assert statuses(tmp_path) == {2: "skipped", 3: "skipped", 4: "skipped"}


@pytest.mark.slow
def test_a_folder_of_checkpoints_is_backfilled_in_step_order(tmp_path):
    for step in (9, 100, 20):
        save_checkpoint(tmp_path / f"step_{step}", tiny_model(seed=step))
    (tmp_path / "checkpoint-30/global_step30").mkdir(parents=True)
    cut = save_checkpoint(tmp_path / "checkpoint-40") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    lines = aptbench("watch", tmp_path, "--once", "--json", *flags(FEW_ITEMS)).lines
    assert [line["step"] for line in lines] == [9, 20, 30, 40, 100]
    assert "--convert" in lines[2]["reason"]
    assert "not whole" in lines[3]["reason"]
    alone = [tmp_path / "step_100", "--output-dir", tmp_path / "alone", "--json"]
    assert_same_records(lines[4], aptbench("eval", *alone, *flags(FEW_ITEMS)).lines[0])


@pytest.mark.slow
def test_a_checkpoint_is_scored_again_when_it_or_the_tasks_have_changed(tmp_path):
    def watch(*more):
        lines = aptbench("watch", tmp_path, "--once", "--json", *flags(FEW_ITEMS), *more).lines
        return {line["step"]: line["scores"] for line in lines}

    (tmp_path / "step2/model_and_optim").mkdir(parents=True)  # a trainer's own, and its conversion
    for name in ("step1", "step2-hf"):
        save_checkpoint(tmp_path / name)
    first = watch()
    save_checkpoint(tmp_path / "step2-hf", tiny_model(seed=1))
    again = watch()
    assert (list(first), list(again)) == ([1, 2], [2])
    assert [line["scores"] for line in show(tmp_path)] == [first[1], again[2]] != [*first.values()]
    assert list(watch("--tasks=research")) == [1, 2]


def test_a_staged_checkpoint_survives_deletion_and_a_deleted_one_is_recorded(tmp_path):
    folders = [save_checkpoint(tmp_path / f"checkpoint-{step}") for step in (1, 2, 3)]
    weights = (folders[0] / "model.safetensors").read_bytes()
    run, reported = RunFolder(tmp_path / "run"), []
    queue = SnapshotQueue(run, reported.append, "all", 60)
    reader = CheckpointReader(run, Settings())
    watched = CheckpointFolder(tmp_path, reader, patient=False)
    stager = Stager(watched, run, queue, Conversions(reader, run), int, 1)
    for deleted in (folders[:2], []):
        for turn in stager.stage_next(method()):
            stager.submit(turn, method())
        for folder in deleted:
            shutil.rmtree(folder)
    queue.close()
    first, last = snapshots(run.spool)
    assert (first.model / "model.safetensors").read_bytes() == weights
    assert [(e.step, "deleted" in e.reason) for e in reported] == [(2, True)]
    assert last.step == 3


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["safetensors", "distcp"])
def test_a_save_over_an_older_one_is_offered_only_once_it_has_replaced_it(
    kind, checkpoint, tmp_path, monkeypatch
):
    """At each moment, every file is whole and the index fits them all."""
    monkeypatch.setattr(Disk, "quiet_s", 0)
    old, new = tmp_path / "saves/step5", tmp_path / "new"
    for seed, folder in enumerate((old, new)):
        if kind == "safetensors":
            tiny_model(seed=seed).save_pretrained(folder, max_shard_size="150KB")
        else:
            writer = dcp.FileSystemWriter(folder, thread_count=2)
            dcp.save(tiny_model(seed=seed).state_dict(), storage_writer=writer, no_dist=True)
    (new / "generation_config.json").unlink(missing_ok=True)  # which is never read
    (old / "__9_0.distcp").touch()  # of a launch with more ranks, and never written again
    reader = CheckpointReader(RunFolder(tmp_path / "run"), Settings(), model_config=str(checkpoint))
    watched = CheckpointFolder(old.parent, reader, patient=True)
    offered = [[saved.root.local for *_, saved in watched.changes()]]
    for file in [*new.glob(f"*.{kind}"), *new.glob("*.json"), *new.glob(".metadata")]:
        shutil.copyfile(file, old / file.name)
        offered.append([saved.root.local for *_, saved in watched.changes()])
    assert len(offered) > 3
    assert offered == [[old], *[[]] * (len(offered) - 2), [old]]


def watch_once(folder, *more):
    return aptbench("watch", folder, "--once", "--json", *flags(FEW_ITEMS), *more)


def offers(folder, pattern=None):
    reader = CheckpointReader(RunFolder(folder / "aptbench"), Settings())
    watched = CheckpointFolder(folder, reader, patient=False, pattern=pattern)
    return {step: root.name for step, root, _ in watched.changes()}


def copies(checkpoint, folder, names):
    for name in names:
        shutil.copytree(checkpoint, folder / name)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["stage1-step1000-tokens5B", "stage2-ingredient1-step1000-tokens5B"],
        ["stage1-step3000", "stage2-step1000"],
        ["main-step100", "anneal-step200", "main-step300"],
        ["epoch_0_step_50", "epoch_1_step_10"],
    ],
)
def test_stages_that_count_their_own_steps_make_no_curve(names, checkpoint, tmp_path):
    refused = watch_once(copies(checkpoint, tmp_path, names))
    assert refused.code == 2
    assert all(word in refused.err for word in (*names[-2:], "--pattern"))
    assert [*offers(tmp_path, names[0]).values()] == [names[0]]
    if len(names) == 2:  # nor does the second go into the first one's run folder
        with pytest.raises(UsageError, match="--output-dir of its own"):
            offers(tmp_path, names[1])


def test_each_checkpoint_that_is_left_out_is_named(checkpoint, tmp_path, caplog):
    scored = {1: "stage1-step1", 2: "stage2-step2-hf", 500: "stage2-ba500"}
    left_out = ["final", "stage2-step2-merged", "checkpoint_3", "model_7"]
    copies(checkpoint, tmp_path, [*scored.values(), *left_out])
    (tmp_path / "checkpoint_3/random_states_0.pkl").touch()
    (tmp_path / "logs").mkdir()
    assert offers(tmp_path) == scored
    named = {Path(message.split()[0]).name: message for message in caplog.messages}
    assert named.keys() == {*left_out}
    assert "Accelerate" in named["checkpoint_3"]
    shutil.rmtree(tmp_path / "aptbench")
    assert offers(tmp_path, "*_{step}") == {3: "checkpoint_3", 7: "model_7"}


def test_the_files_beside_a_trainers_checkpoints_are_named_if_they_hold_a_model(
    checkpoint, tmp_path, caplog
):
    copies(checkpoint, tmp_path, ["checkpoint-1"])
    for name in ("training_args.bin", "scheduler.pt", "model.safetensors", "step_2.safetensors"):
        (tmp_path / name).write_text("{}")
    assert offers(tmp_path) == {1: "checkpoint-1", 2: "step_2.safetensors"}
    assert [message.split()[0] for message in caplog.messages] == [f"{tmp_path}/model.safetensors"]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("%s", 640), ("\ufeff%s", 640), ("// edited\n%s", None), ("%.30s", None), ("%.0s", None)],
)
def test_a_trainer_state_is_read_or_named(text, tokens, checkpoint, tmp_path, caplog):
    state = '{"global_step": 5, "num_input_tokens_seen": 640, "log_history": [%s]}'
    state %= '{"step": 5, "loss": NaN, "learning_rate": 0.1}'
    saved = copies(checkpoint, tmp_path, ["step5"]) / "step5"
    (saved / "trainer_state.json").write_text(text % state, encoding="utf-8")
    reader = CheckpointReader(RunFolder(tmp_path / "run"), Settings())
    assert reader.describe(reader.find(saved), 1, 5).tokens == tokens
    assert ("trainer_state.json cannot be read" in caplog.text) == (tokens is None)


@pytest.mark.slow
def test_each_checkpoint_is_scored_with_its_own_tokenizer_and_config(tmp_path):
    for name in ("step0", "step2"):
        (save_checkpoint(tmp_path / name) / "tokenizer.json").write_text("{}")
    refused = watch_once(tmp_path)
    assert (refused.code, "step0: Cannot load the tokenizer" in refused.err) == (2, True)
    save_checkpoint(tmp_path / "step1")
    save_checkpoint(tmp_path / "step3", tiny_model(rms_norm_eps=0.1), style="bos")
    earliest, first, damaged, last = watch_once(tmp_path).lines
    alone = [tmp_path / "step3", "--output-dir", tmp_path / "alone", "--json"]
    assert_same_records(last, aptbench("eval", *alone, *flags(FEW_ITEMS)).lines[0], bits=1e-4)
    assert first["fingerprint"] != last["fingerprint"]
    assert earliest["status"] == damaged["status"] == "failed"
    assert "tokenizer" in damaged["reason"]


def test_eval_stores_no_score_of_a_file_that_is_overwritten_meanwhile(tmp_path, monkeypatch):
    saved, other = (save_checkpoint(tmp_path / f"{n}", tiny_model(seed=n)) for n in (1, 2))
    run = TransformersBackend.run

    def overwritten(self, requests):
        with (saved / "model.safetensors").open("r+b") as file:
            file.write((other / "model.safetensors").read_bytes())
        return run(self, requests)

    monkeypatch.setattr(TransformersBackend, "run", overwritten)
    outcome = aptbench("eval", saved, "--output-dir", tmp_path / "run", *flags(FEW_ITEMS))
    assert "changed while it was being read" in outcome.err
    assert statuses(tmp_path / "run") == {1: "failed"}


@pytest.mark.slow
def test_a_task_is_added_beside_a_callbacks_results_from_its_checkpoints(tmp_path):
    callback = APTBenchCallback(FEW_ITEMS, tasks=["terminal/plan"], every_steps=2, mode="blocking")
    tiny_trainer(tmp_path, [callback], steps=2, save_strategy="steps", save_steps=2).train()
    before = show(tmp_path)[-1]["scores"]
    [line] = aptbench("watch", tmp_path, "--json", "--tasks=terminal/plan,terminal/error").lines
    assert line["step"] == 2
    assert line["scores"]["terminal/plan_bpb"] == pytest.approx(before["terminal/plan_bpb"], 1e-4)
    assert any(key.startswith("terminal/error") for key in line["scores"])


@pytest.mark.parametrize(
    ("kind", "is_known"),
    [("cosine", True), ("linear", True), ("constant_with_warmup", False), ("inverse_sqrt", False)],
)
def test_the_rates_to_come_are_taken_only_from_a_schedule_that_the_log_proves(
    kind, is_known, tmp_path
):
    schedule = {"lr_scheduler_type": kind, "warmup_steps": 3, "logging_steps": 2}
    stop = at_step(16, lambda model, control: setattr(control, "should_training_stop", True))
    model = tiny_model(num_hidden_layers=1)
    trainer = tiny_trainer(tmp_path, [stop], steps=40, model=model, **schedule)
    trainer.train()
    trainer.save_state()
    planned = dict(TrainerState.read(open_location(tmp_path)).planned_rates())
    assert bool(planned) == is_known
    for step in (20, 30, 40) if is_known else ():
        rate = 1e-2 * trainer.lr_scheduler.lr_lambdas[0](step - 1)
        assert planned[step] == pytest.approx(rate, rel=1e-6)


def test_torchtitans_export_is_read_without_its_converter(checkpoint, tmp_path):
    writer = dcp.HuggingFaceStorageWriter(
        str(tmp_path / "step-9"), save_distributed=True, enable_consolidation=True
    )
    dcp.save(
        tiny_model(tie_word_embeddings=False).state_dict(), storage_writer=writer, no_dist=True
    )
    reading = {"model_config": str(checkpoint), "convert": "false {checkpoint} {output}"}
    reader = CheckpointReader(RunFolder(tmp_path / "run"), Settings(), **reading)
    saved = reader.find(tmp_path / "step-9")
    assert (saved.format.name, saved.folder.name) == ("Hugging Face", "step-9")

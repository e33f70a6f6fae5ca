import shutil
import subprocess

import pytest
import torch.distributed.checkpoint as dcp
import wandb_file
from support import (
    FEW_ITEMS,
    ROOT,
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

from aptbench_callback import APTBenchCallback
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.saved_model import CheckpointReader
from aptbench_callback.sidecar import checkpoint_folder
from aptbench_callback.sidecar.checkpoint_folder import CheckpointFolder, Conversions, Stager
from aptbench_callback.sidecar.queue import SnapshotQueue
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import snapshots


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
    with subprocess.Popen(["bash", ROOT / "examples/watch.sbatch", exported]) as job:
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
    assert stager.stage_next(None)
    for folder in folders[:2]:
        shutil.rmtree(folder)
    assert stager.stage_next(None)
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
    monkeypatch.setattr(checkpoint_folder, "_QUIET_S", 0)
    old, new = tmp_path / "saves/step5", tmp_path / "new"
    for seed, folder in enumerate((old, new)):
        if kind == "safetensors":
            tiny_model(seed=seed).save_pretrained(folder, max_shard_size="150KB")
        else:
            writer = dcp.FileSystemWriter(folder, thread_count=2)
            dcp.save(tiny_model(seed=seed).state_dict(), storage_writer=writer, no_dist=True)
    (old / "__9_0.distcp").touch()  # of a launch with more ranks, and never written again
    reader = CheckpointReader(RunFolder(tmp_path / "run"), Settings(), model_config=str(checkpoint))
    watched = CheckpointFolder(old.parent, reader, patient=True)
    offered = [[saved.root for *_, saved in watched.changes()]]
    for file in [*new.glob(f"*.{kind}"), *new.glob(".metadata")]:
        shutil.copyfile(file, old / file.name)
        offered.append([saved.root for *_, saved in watched.changes()])
    assert len(offered) > 3
    assert offered == [[old], *[[]] * (len(offered) - 2), [old]]

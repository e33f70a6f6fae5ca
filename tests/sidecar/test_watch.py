import subprocess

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
from aptbench_callback.store.spool import snapshots


def export(folder, steps, **settings):
    callback = APTBenchCallback(FEW_ITEMS, every_steps=1, mode="export", **settings)

    def let_the_writer_end(model, control):
        wait_for(lambda: not is_writing())

    waits = [at_step(step, let_the_writer_end) for step in range(1, steps + 1)]
    tiny_trainer(folder, [*waits, callback], steps=steps).train()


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


def test_exports_stop_at_the_disk_limit_with_room_for_the_last_step(tmp_path):
    size = 4 * tiny_model().num_parameters()
    export(tmp_path, steps=5, export_limit_gb=3.5 * size / 1e9)
    assert [snapshot.step for snapshot in snapshots(tmp_path / "aptbench/spool")] == [0, 1, 5]
    assert statuses(tmp_path) == {2: "skipped", 3: "skipped", 4: "skipped"}


def test_a_folder_of_checkpoints_is_backfilled_in_step_order(tmp_path):
    for step in (9, 100, 20):
        save_checkpoint(tmp_path / f"step_{step}", tiny_model(seed=step))
    (tmp_path / "checkpoint-30/global_step30").mkdir(parents=True)
    cut = save_checkpoint(tmp_path / "checkpoint-40") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    lines = aptbench("watch", tmp_path, "--once", "--json", *flags(FEW_ITEMS)).lines
    assert [line["step"] for line in lines] == [9, 20, 30, 40, 100]
    assert f"python {tmp_path}/checkpoint-30/zero_to_fp32.py" in lines[2]["reason"]
    assert "not whole" in lines[3]["reason"]
    alone = [tmp_path / "step_100", "--output-dir", tmp_path / "alone", "--json"]
    assert_same_records(lines[4], aptbench("eval", *alone, *flags(FEW_ITEMS)).lines[0])

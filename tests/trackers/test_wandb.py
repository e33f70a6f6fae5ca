"""`aptbench sync` to an offline W&B run, read back."""

import json

import wandb_file
from support import FEW_ITEMS, aptbench, flags, show


def test_sync_sends_each_result_once_and_a_table_of_the_newest(checkpoint, tmp_path):
    def evaluate_and_sync(*steps):
        for step in steps:
            where = ["--output-dir", run, "--step", step]
            assert aptbench("eval", checkpoint, *flags(FEW_ITEMS), *where).code == 0
        assert aptbench("sync", run).code == 0

    run = tmp_path / "run"
    evaluate_and_sync(1, 2)
    [table] = run.rglob("answers*.table.json")
    assert {row[0] for row in json.loads(table.read_text())["data"]} == {2}
    evaluate_and_sync(3)
    rows = [row for file in wandb_file.files(run) for row in wandb_file.rows(file)]
    points = sorted((row["aptbench/step"], row["aptbench/overall_bpb"]) for row in rows)
    assert points == [(line["step"], line["scores"]["overall_bpb"]) for line in show(run)]
    assert len(list(run.glob("published/*.json"))) == 1

"""Item records come back as they were written, in both formats."""

import shutil

import numpy as np
import pytest
from simulated_runs import World, on_disk
from support import aptbench

from aptbench_callback import UsageError
from aptbench_callback.store.results import ItemFiles, ItemRecord
from aptbench_callback.store.run_folder import RunFolder

RECORDS = [
    ItemRecord(suite="s", task="t", row=0, cluster="c", skips={"accuracy": "needs 9 tokens"}),
    ItemRecord(
        suite="s",
        task="t",
        row=1,
        cluster="c",
        prompt_hash="h",
        prompt_tokens=7,
        shots=0,
        gold="",
        output="猫\x00\r\n\u2028",
        failure="NaN",
        metrics={"correct": 0, "output": 0.1 + 0.2, "a.b": -1e-300},
    ),
    ItemRecord(suite="s", task="u", row=0, cluster="d", metrics={"a": 1}),
]


@pytest.mark.parametrize("records", [RECORDS, RECORDS[:1]])
def test_records_come_back_exactly(tmp_path, records):
    ItemFiles(tmp_path / "step").write(records)
    assert ItemFiles(tmp_path / "step").read() == records
    metrics = ItemFiles(tmp_path / "step").columns().metrics
    for position, record in enumerate(records):
        found = {name: column[position] for name, column in metrics.items()}
        assert {name: value for name, value in found.items() if value == value} == record.metrics


def test_what_was_asked_is_stored_once(tmp_path):
    for step in range(3):
        ItemFiles(tmp_path / str(step)).write(
            [r.model_copy(update={"output": str(step)}) for r in RECORDS]
        )
    assert len(list(tmp_path.glob("items-*"))) == 1
    assert ItemFiles(tmp_path / "0").columns().index is ItemFiles(tmp_path / "2").columns().index


@pytest.mark.parametrize("pattern", ["items-*", "step.*"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
@pytest.mark.parametrize("read", [ItemFiles.read, ItemFiles.columns])
def test_a_missing_or_cut_file_is_named(tmp_path, pattern, kept, read):
    ItemFiles(tmp_path / "step").write(RECORDS)
    [path] = tmp_path.glob(pattern)
    content = path.read_bytes()
    path.unlink()
    if kept is not None:
        path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(UsageError, match=f"{path.name} is missing or damaged"):
        read(ItemFiles(tmp_path / "step"))


def test_a_run_that_changed_format_halfway_compares_as_one_that_did_not(tmp_path):
    runs = World(np.random.default_rng(0)).mix(2)
    a, b = (on_disk(tmp_path / name, run[:6]) for name, run in zip("ab", runs, strict=True))
    expected = aptbench("compare", a, b, "--json", "--changes=3").lines
    for evaluation in RunFolder(a).evaluations()[:4]:
        lines = "".join(r.model_dump_json() + "\n" for r in RunFolder(a).items(evaluation))
        (a / f"results/{evaluation.name}.items.jsonl").write_text(lines)
        (a / f"results/{evaluation.name}.items.parquet").unlink()
    assert aptbench("compare", a, b, "--json", "--changes=3").lines == expected


def test_a_step_that_lacks_the_runs_items_is_refused(tmp_path):
    def other_prompt(record):
        record.prompt_hash = "other"

    one, other = World(np.random.default_rng(0)).mix(2)
    a, b = on_disk(tmp_path / "a", one[:3]), on_disk(tmp_path / "b", other[:3])
    foreign = on_disk(tmp_path / "foreign", one[:1], edit=other_prompt)
    for path in foreign.glob("results/*.parquet"):
        shutil.copy(path, a / "results")
    assert "step 100 lacks items of group/" in aptbench("compare", a, b).err

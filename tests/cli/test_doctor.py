import os
import shutil
from collections import namedtuple

import pytest
from support import FEW_ITEMS, aptbench, flags, json_lines, tiny_trainer

from aptbench_callback import APTBenchCallback, UsageError


def doctor(*arguments):
    outcome = aptbench("doctor", *arguments, "--json")
    return outcome.code, {line["check"]: line for line in json_lines(outcome.out)}


def test_a_sound_machine_passes_with_a_real_start_swap_and_score(tmp_path, checkpoint):
    code, checks = doctor(
        "--items=builtin", "--model", checkpoint, "--output-dir", tmp_path / "run"
    )
    assert code == 0, checks
    assert list(checks) == ["versions", "gpus", "items", "spool", "scoring"]
    assert checks["scoring"]["status"] == checks["versions"]["status"] == "ok"
    assert "132 rows" in checks["items"]["detail"]
    assert list(tmp_path.iterdir()) == []


def test_each_fault_is_named_and_hides_no_other(tmp_path, checkpoint, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Disk", "free")(1000))
    wrong = ["--model", checkpoint, "--sidecar-python", tmp_path / "no-python"]
    code, checks = doctor(*wrong, "--output-dir", tmp_path)
    assert code == 1
    causes = {"items": "cannot download", "spool": "0.0 GB free", "scoring": "sidecar.python"}
    for name, cause in causes.items():
        assert checks[name]["status"] == "failed"
        assert cause in checks[name]["detail"]


def test_without_process_groups_eval_works_and_training_is_refused(
    tmp_path, checkpoint, monkeypatch
):
    for name in ("killpg", "nice"):
        monkeypatch.delattr(os, name)
    assert (
        aptbench("eval", checkpoint, "--output-dir", tmp_path / "run", *flags(FEW_ITEMS)).code == 0
    )
    with pytest.raises(UsageError, match="Train on Linux"):
        tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS)]).train()

import os
import re
import shutil
from collections import namedtuple

import pytest
from support import FEW_ITEMS, ROOT, aptbench, flags, json_lines, tiny_trainer
from transformers import LlamaConfig

from aptbench_callback import APTBenchCallback, UsageError
from aptbench_callback.config.loading import load_settings
from aptbench_callback.doctor import examine
from aptbench_callback.weights.model_config import count_parameters
from aptbench_callback.weights.sizing import Sizing


def doctor(*arguments):
    outcome = aptbench("doctor", *arguments, "--json")
    return outcome.code, {line["check"]: line for line in json_lines(outcome.out)}


@pytest.mark.slow
def test_a_sound_machine_passes_with_a_real_start_swap_and_score(tmp_path, checkpoint):
    code, checks = doctor(
        "--items=builtin", "--model", checkpoint, "--output-dir", tmp_path / "run"
    )
    assert code == 0, checks
    assert list(checks) == ["versions", "gpus", "items", "spool", "scoring"]
    assert checks["scoring"]["status"] == checks["versions"]["status"] == "ok"
    assert "132 rows" in checks["items"]["detail"]
    assert list(tmp_path.iterdir()) == []


# Llama 3.2 1B, Llama 3.1 8B and Llama 3.1 70B: width, inner width, layers, heads, a tied head.
LLAMAS = {"1B": (2048, 8192, 16, 32, True), "8B": (4096, 14336, 32, 32, False)}
LLAMAS |= {"70B": (8192, 28672, 80, 64, False)}


@pytest.mark.parametrize("column", range(3))
def test_the_manuals_sizes_are_those_worked_out_from_a_config_alone(column, tmp_path):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(zip((*names, "tie_word_embeddings"), list(LLAMAS.values())[column], strict=True))
    config = LlamaConfig(vocab_size=128_256, num_key_value_heads=8, **sizes)
    config.save_pretrained(tmp_path)
    manual = (ROOT / "docs/cost.md").read_text(encoding="utf-8")

    def cell(row):
        return re.search(rf"(?m)^\| {row}.*", manual)[0].split("|")[2 + column].strip()

    settings = load_settings({"items": "builtin", "dtype": "bfloat16", "output_dir": tmp_path})
    gpus, items, spool = (examine(k, settings, str(tmp_path)) for k in ("gpus", "items", "spool"))
    assert items.status == "ok"
    assert re.search(f"takes {cell('GPUs')} GPUs? of 80 GB", gpus.detail)
    assert f"about {cell('Host memory for scoring')} of host memory" in gpus.detail
    assert f"{cell('Parameters')} parameters in bfloat16 takes {cell('A snapshot')}" in spool.detail
    assert f"up to {cell('The spool')}, and must leave {cell('`min_free_gb`')}" in spool.detail
    size = Sizing(count := count_parameters(config, False), 2 * count)
    assert cell("`sidecar.timeout_s`") == f"{size.timeout_s:,.0f} s"
    assert cell("`sidecar.final_wait_s`") == f"{size.final_wait_s:,.0f} s"
    assert size.fill_in(load_settings({"merge": 3})).sidecar.final_wait_s == 4 * size.final_wait_s
    assert cell("`export_limit_gb`") == f"{size.fill_in(settings).export_limit_gb:,.0f} GB"


def test_each_fault_is_named_and_hides_no_other(tmp_path, checkpoint, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Disk", "free")(1000))
    wrong = ["--model", checkpoint, "--sidecar-python", tmp_path / "no-python"]
    code, checks = doctor(*wrong, "--output-dir", tmp_path)
    assert code == 1
    causes = {"items": "cannot download", "spool": "0.0 GB free", "scoring": "sidecar.python"}
    for name, cause in causes.items():
        assert checks[name]["status"] == "failed"
        assert cause in checks[name]["detail"]


@pytest.mark.slow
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

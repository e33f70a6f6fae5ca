"""What a CPU cannot show. `make test-gpu` runs these, on as many GPUs as there are."""

import pytest
import torch
from layout_checks import assert_every_layout_exports_exactly
from support import (
    FEW_ITEMS,
    aptbench,
    at_step,
    flags,
    launch,
    save_checkpoint,
    show,
    statuses,
    tiny_trainer,
)

from aptbench_callback import APTBenchCallback, UsageError

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]


def needs(count):
    return pytest.mark.skipif(count > GPUS, reason=f"needs {count} GPUs")


def test_a_run_on_every_gpu_is_refused_and_told_both_ways(tmp_path):
    with pytest.raises(UsageError, match=r"'share'.*mode='export'"):
        tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS)]).train()


def test_a_shared_gpu_gets_its_memory_back(tmp_path):
    free = []

    def look(model, control):
        torch.cuda.empty_cache()
        free.append(torch.cuda.mem_get_info(0)[0])

    callback = APTBenchCallback(FEW_ITEMS, every_steps=2, sidecar={"share": 0.2})
    callbacks = [at_step(2, look), callback, at_step(2, look)]
    tiny_trainer(tmp_path, callbacks, steps=3, bf16=True).train()
    assert statuses(tmp_path) == {0: "ok", 2: "ok", 3: "ok"}
    assert free[1] >= free[0] - (32 << 20)


@pytest.mark.parametrize("backend", ["transformers", "auto"])
def test_bfloat16_is_close_to_float32(backend, tmp_path):
    """With FlashAttention and vLLM, where they are installed."""
    folder = save_checkpoint(tmp_path / "model")

    def bits(dtype):
        settings = flags(FEW_ITEMS | {"dtype": dtype, "backend": backend})
        [result] = aptbench(
            "eval", folder, "--output-dir", tmp_path / dtype, *settings, "--json"
        ).lines
        return result["scores"]["overall_bpb"]

    assert bits("bfloat16") == pytest.approx(bits("float32"), rel=0.02)


@needs(2)
def test_every_layout_exports_exactly(tmp_path):
    assert_every_layout_exports_exactly(tmp_path, {})


@needs(3)
def test_the_sidecar_takes_the_gpus_that_training_leaves(tmp_path):
    launch("examples/trainer_zero3.py", "--output-dir", tmp_path, "items=builtin", ranks=2)
    last = show(tmp_path)[-1]
    assert (last["status"], last["dtype"]) == ("ok", "bfloat16")

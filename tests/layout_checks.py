import os
import time
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from support import ROOT, launch

from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training.exporter import Exporter
from aptbench_callback.weights.checkpoints import find_checkpoint, open_weights
from aptbench_callback.weights.model_weights import snapshot_weights
from aptbench_callback.weights.slices import TensorReader

DEEPSPEED_LAYOUTS = [
    *("zero1", "zero2", "zero2-offload", "zero3", "zero3-bf16", "zero3-offload", "zero3-experts"),
]
TORCH_LAYOUTS = [
    *("ddp", "ddp-compiled", "ddp-renamed-head"),
    *("fsdp1", "fsdp1-original-parameters", "fsdp1-gradients-only"),
    *("fsdp2", "fsdp2-mixed-precision", "fsdp2-replicated", "fsdp2-schedule-free"),
    "fsdp2-columns",
]
# Where several ranks hold the same numbers. These take four ranks.
REPLICATED_LAYOUTS = [
    *("ddp", "ddp-schedule-free", "zero1", "zero2", "zero3-secondary"),
    *("fsdp1-unsharded", "fsdp1-replicated", "fsdp2-replicated", "fsdp2-resharded"),
    *("fsdp2-tensor-parallel", "tensor-parallel"),
]
# What torchrun would set, since `launch` starts a single rank without it.
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
ONE_RANK |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def tensors_in(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


def assert_same_tensors(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def export(model, folder, world=1, then=lambda: None, **options):
    """With one simulated rank after another. `then` runs as soon as a pause is over."""
    snapshot = Snapshot(0, 1, folder)
    for rank in range(world):
        ranks = SimpleNamespace(rank=rank, world=world)
        exporting = Exporter(model, ranks, gathers=False, **options)
        exporting.export(snapshot, Checkpoint(step=0, attempt=1), time.monotonic())
        then()
        exporting.close(timeout_s=60)
        assert exporting.take_failure() is None
    return snapshot


def open_snapshot(snapshot):
    return snapshot_weights(snapshot, snapshot.path, False, lambda: None)


def assert_export_equals(snapshot, expected):
    """`expected` is the live model's state dict. Checks the model, and the checkpoint's layout."""
    assert snapshot.is_whole()
    assert_weights_equal(open_snapshot(snapshot), expected, snapshot.path / "saved")


def open_checkpoint(path, model_config, scratch):
    find_checkpoint(path, model_config).link_into(scratch, outlast=False)
    return open_weights(scratch, Settings())


def assert_weights_equal(weights, expected, scratch):
    dtype = next(iter(expected.values())).dtype
    loaded = weights.new_model(dtype, None, lambda: None)
    assert_same_tensors(loaded.state_dict(), expected)
    loaded.save_pretrained(scratch)
    streamed = {name: t for layer in weights.layers(dtype) for name, t in layer.items()}
    assert_same_tensors(streamed, tensors_in(scratch))


def joined(snapshot):
    """The tensors as the ranks stored them."""
    reader = TensorReader(snapshot.slices_files(), sliced=True)
    tensors = {k: torch.empty(shape, dtype=reader.dtypes[k]) for k, shape in reader.shapes.items()}
    reader.read(tensors)
    return {"lm_head.weight": tensors.get("model.embed_tokens.weight")} | tensors


def assert_every_layout_exports_exactly(folder, environment, layouts=None, ranks=2):
    layouts = layouts or [*DEEPSPEED_LAYOUTS, *TORCH_LAYOUTS]
    paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    environment = environment | {"PYTHONPATH": os.pathsep.join(paths)}
    environment |= ONE_RANK if ranks == 1 else {}
    launch("tests/jobs/export_layouts.py", folder, *layouts, ranks=ranks, environment=environment)
    for layout in layouts:
        first, trained = (
            load_file(folder / layout / f"{k}.safetensors") for k in ("first", "trained")
        )
        assert not torch.equal(first["lm_head.weight"], trained["lm_head.weight"])
        cast = {
            k: v.bfloat16() if v.dim() > 1 and ".gate." not in k else v for k, v in trained.items()
        }
        moments = {"start": first, "step": trained, "cast": cast, "validation": trained}
        for moment, expected in moments.items():
            print(layout, moment)
            copied, gathered = (
                Snapshot(2, 1, folder / layout / moment / way) for way in ("copied", "gathered")
            )
            assert_same_tensors(joined(gathered), expected)
            assert len(gathered.slices_files()) > 2
            assert_same_tensors(joined(copied), expected)
            shares = [copied.slices_file(rank, 0).stat().st_size for rank in range(ranks)]
            whole = sum(file.stat().st_size for file in gathered.slices_files())
            assert max(shares) < 1.15 * whole / ranks
        assert_export_equals(Snapshot(2, 1, folder / layout / "step/copied"), trained)
        own = folder / layout
        saved = open_checkpoint(own / "checkpoint", own / "config", own / "linked")
        assert_weights_equal(saved, trained, own / "hf")

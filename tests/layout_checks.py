import os

import torch
from safetensors.torch import load_file
from support import ROOT, launch

from aptbench_callback.store.spool import Snapshot
from aptbench_callback.weights.assemble import assemble, skeleton
from aptbench_callback.weights.loading import load_config, load_model

DEEPSPEED_LAYOUTS = [
    *("zero1", "zero2", "zero2-offload", "zero3", "zero3-bf16", "zero3-offload", "zero3-experts"),
]
TORCH_LAYOUTS = [
    *("ddp", "ddp-compiled", "ddp-renamed-head"),
    *("fsdp1", "fsdp1-original-parameters"),
    *("fsdp2", "fsdp2-replicated", "fsdp2-unfamiliar"),
]
# What torchrun would set, since `launch` starts a single rank without it.
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
ONE_RANK |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def tensors_in(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


def assert_export_equals(snapshot, expected):
    """`expected` is the live model's state dict."""
    assert snapshot.has_ended()
    model = skeleton(load_config(snapshot.path, False), False)
    assemble(snapshot.slices_files(), model, snapshot.model, lambda: None)
    dtype = next(iter(expected.values())).dtype
    loaded = load_model(snapshot.model, False, dtype=dtype)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(expected), rtol=0, atol=0)
    loaded.save_pretrained(snapshot.path / "saved")
    torch.testing.assert_close(
        tensors_in(snapshot.model), tensors_in(snapshot.path / "saved"), rtol=0, atol=0
    )


def assert_every_layout_exports_exactly(folder, environment, layouts=None, ranks=2):
    layouts = layouts or [*DEEPSPEED_LAYOUTS, *TORCH_LAYOUTS]
    paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    environment = environment | {"PYTHONPATH": os.pathsep.join(paths)}
    environment |= ONE_RANK if ranks == 1 else {}
    launch("tests/jobs/export_layouts.py", folder, *layouts, ranks=ranks, environment=environment)
    for layout in layouts:
        print(layout)
        expected = load_file(folder / layout / "expected.safetensors")
        copied, gathered = (Snapshot(2, 1, folder / layout / way) for way in ("copied", "gathered"))
        assert_export_equals(gathered, expected)
        assert len(gathered.slices_files()) > 2
        assert copied.path.exists() == ("unfamiliar" not in layout)
        if copied.path.exists():
            assert_export_equals(copied, expected)
            shares = [copied.slices_file(rank, 0).stat().st_size for rank in range(ranks)]
            whole = sum(file.stat().st_size for file in gathered.slices_files())
            assert max(shares) < 1.1 * whole / ranks

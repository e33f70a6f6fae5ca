"""Host memory for reading ZeRO and FSDP 2 checkpoints, beside a snapshot of the same model.

    python benchmarks/checkpoint_memory.py

Two CPU ranks train a float32 Llama for one step with Adam, and save it as each framework does. It
is read in bfloat16. Linux only: memory is the kernel's high-water mark of resident pages, over what
was resident before. Files go to TMPDIR, which needs 3 GB.
"""

import ctypes
import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from weight_path import memory

from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.weights.checkpoints import find_checkpoint, open_weights
from aptbench_callback.weights.model_weights import snapshot_weights

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4}
CONFIG = LlamaConfig(vocab_size=8000, num_attention_heads=16, num_key_value_heads=4, **SIZES)
FORMATS, ROUNDS = ("ZeRO-2", "ZeRO-3", "FSDP 2"), 5


def save_all(folder):
    """On each rank."""
    import deepspeed
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    from aptbench_callback.training.distributed import Ranks
    from aptbench_callback.training.exporter import Exporter

    deepspeed.init_distributed("gloo")
    tokens = torch.arange(8)[None]
    for stage in (2, 3):
        model, buckets = LlamaForCausalLM(CONFIG), ("reduce_bucket_size", "allgather_bucket_size")
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": stage, **dict.fromkeys(buckets, 10**7)},
        }
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
        engine.save_checkpoint(folder / f"ZeRO-{stage}")
        engine.destroy()
    model = LlamaForCausalLM(CONFIG)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "FSDP 2")
    exporter, snapshot = (
        Exporter(model, Ranks(), gathers=False),
        Snapshot(1, 1, folder / "snapshot"),
    )
    exporter.export(snapshot, Checkpoint(step=1, attempt=1), time.monotonic())
    exporter.close(timeout_s=600)
    torch.distributed.destroy_process_group()


def open_format(folder, name):
    if name == "snapshot":
        return snapshot_weights(Snapshot(1, 1, folder / name), folder / name, False, lambda: None)
    saved = find_checkpoint(folder / name, folder / "snapshot")
    saved.require_whole()
    saved.link_into(folder / f"{name} linked", outlast=True)
    return open_weights(folder / f"{name} linked", Settings())


def stream(weights):
    for layer in weights.layers(torch.bfloat16):
        layer.clear()


def peak(folder, name, read):
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed pages would hide the growth
    Path("/proc/self/clear_refs").write_text("5")
    idle = memory("VmRSS")
    read(open_format(folder, name))
    return (memory("VmHWM") - idle) / 1e6


def main(folder):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "PATH": path}
    command = [sys.executable, *torchrun, "--nproc-per-node=2", __file__, folder]
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    ctypes.CDLL("libc.so.6").mallopt(-3, 1 << 17)  # large blocks go back when they are freed
    model = open_format(folder, "snapshot").new_model(torch.bfloat16, None, lambda: None)
    ways = {
        "Streamed, as to vLLM": stream,
        "Into a new model": lambda weights: weights.new_model(torch.bfloat16, None, lambda: None),
        "Into a warm model": lambda weights: weights.load_into(model, lambda: None),
    }
    peaks = {name: {way: [] for way in ways} for name in ("snapshot", *FORMATS)}
    for _ in range(ROUNDS):
        for name, own in peaks.items():
            for way, read in ways.items():
                own[way].append(peak(folder, name, read))
    size = model.num_parameters() / 1e6
    print(f"{size:.0f}M parameters, {2 * size:.0f} MB in bfloat16. Medians of {ROUNDS}.\n")
    print(f"| Format | On disk | {' | '.join(ways)} |\n|---|---|{'---|' * len(ways)}")
    for name, own in peaks.items():
        disk = sum(file.stat().st_size for file in (folder / name).rglob("*")) / 1e6
        pairs = ((median(own[way]), median(peaks["snapshot"][way])) for way in ways)
        cells = (f"{ours:.1f} MB ({ours / usual:.2f}×)" for ours, usual in pairs)
        print(f"| {name} | {disk:.0f} MB | {' | '.join(cells)} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        save_all(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(name))

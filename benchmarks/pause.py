"""The pause and the memory of a snapshot, against gathering and saving the model.

    torchrun --standalone --nproc-per-node 2 benchmarks/pause.py

Linux only: memory is the kernel's high-water mark of resident pages.
"""

import argparse
import ctypes
import os
import re
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

from aptbench_callback import APTBenchMonitor
from aptbench_callback.training.distributed import Ranks
from aptbench_callback.weights.shards import find_shards, unwrap

REPEATS = 5
WRITE_WITHIN_S = 300
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if GPU else torch.device("cpu")
# Width, layers and vocabulary: about 15M, 150M and 580M parameters.
SMALL, MEDIUM, LARGE = (320, 10, 4096), (1024, 10, 8192), (2048, 10, 8192)
SIZES = [MEDIUM, LARGE] if GPU else [SMALL, MEDIUM]


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def timed(action, ranks: Ranks) -> float:
    """Training goes on when the slowest rank does."""
    dist.barrier()
    if GPU:
        torch.cuda.synchronize()  # or the copy would be charged for kernels that came before it
    started = time.perf_counter()
    action()
    return max(ranks.all_gather_json(time.perf_counter() - started))


def new_model(width: int, layers: int, vocabulary: int):
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
    )
    return LlamaForCausalLM(config)


def loss_of(model):
    tokens = torch.arange(32, device=DEVICE)[None]
    return model(input_ids=tokens, labels=tokens).loss


def under_zero3(model):
    """The model after one step, and what gathers its weights when Trainer saves it."""
    import deepspeed

    deepspeed.init_distributed(dist.get_backend())
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": GPU},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    engine.backward(loss_of(engine))
    engine.step()
    return engine, engine._zero3_consolidated_16bit_state_dict


def under_fsdp2(model):
    for module in (*model.to(DEVICE).model.layers, model):
        fully_shard(module)
    loss_of(model).backward()
    torch.optim.SGD(model.parameters()).step()
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    return model, lambda: get_model_state_dict(model, options=options)


LAYOUTS = {"zero3": under_zero3, "fsdp2": under_fsdp2}


def wait_for_writes(folder: Path, count: int) -> None:
    """A snapshot that was refused costs no pause, and must not count as a quick one."""
    deadline = time.monotonic() + WRITE_WITHIN_S
    while len(list(folder.glob("spool/*/*.done"))) < count:
        if time.monotonic() > deadline:
            raise SystemExit(f"A snapshot was not written. Is there room in {folder} (TMPDIR)?")
        time.sleep(0.05)
    time.sleep(0.1)


def measure(model, gather, folder: Path, ranks: Ranks) -> dict[str, float]:
    settings = {"items": "builtin", "mode": "export", "output_dir": folder, "min_free_gb": 0}
    # Starting at step 1 of a schedule in twos puts the first snapshot after the memory baseline.
    settings |= {"every_steps": 2, "start_step": 1}
    pauses = []
    with APTBenchMonitor(model=model, tokenizer=ByT5Tokenizer(), **settings) as monitor:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed pages would hide the growth
        Path("/proc/self/clear_refs").write_text("5")
        before = memory("VmRSS")
        for step in range(2, 2 * REPEATS + 4, 2):
            pauses.append(timed(lambda step=step: monitor.step(step), ranks))
            wait_for_writes(folder, ranks.world * len(pauses))
        extra = max(ranks.all_gather_json(memory("VmHWM") - before))

    def gather_and_save() -> None:  # as Trainer saves a model
        weights = gather()
        if ranks.rank == 0:
            unwrap(model).save_pretrained(folder / "saved", state_dict=weights)

    shards = find_shards(model, ranks.rank, ranks.world)
    return {
        "parameters": sum(shard.numel for shard in shards),
        "shard": sum(shard.local.nbytes for shard in shards),
        "first": pauses[0],
        "pause": median(pauses[1:]),
        "stock": median(timed(gather_and_save, ranks) for _ in range(REPEATS)),
        "extra": extra,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, default="zero3")
    layout = parser.parse_args().layout
    if GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if GPU else "gloo")
    ranks, results = Ranks(), []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as own:
            model, gather = LAYOUTS[layout](new_model(*size))
            results.append(measure(model, gather, Path(ranks.all_gather_json(own)[0]), ranks))
    if ranks.rank == 0:
        device = torch.cuda.get_device_name() if GPU else "cpu"
        dtype = next(model.parameters()).dtype
        print(f"\n{layout} in {dtype}, {ranks.world} ranks on {device}, medians of {REPEATS}")
        print(
            "| Parameters | Pause | First pause | Gather and save | Ratio | Extra memory / shard |"
        )
        print("|---|---|---|---|---|---|")
        for r in results:
            print(
                f"| {r['parameters'] / 1e6:.0f}M | {r['pause']:.3f} s | {r['first']:.3f} s | "
                f"{r['stock']:.2f} s | {r['stock'] / r['pause']:.0f}× | "
                f"{r['extra'] / r['shard']:.2f} |"
            )
        small, large = results
        growth = (
            f"{key} {large[key] / small[key]:.2f}×" for key in ("parameters", "pause", "extra")
        )
        print("Growth:", ", ".join(growth))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

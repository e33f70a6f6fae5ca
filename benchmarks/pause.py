"""The pause and the memory of a snapshot under ZeRO-3, against gathering and saving the model.

    torchrun --standalone --nproc-per-node 2 benchmarks/pause.py

Linux only: memory is the kernel's high-water mark of resident pages.
"""

import ctypes
import re
import tempfile
import time
from pathlib import Path
from statistics import median

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

from aptbench_callback import APTBenchMonitor
from aptbench_callback.training.ranks import Ranks

REPEATS = 5
SIZES = [(320, 10, 4096), (1024, 10, 8192)]  # width, layers, vocabulary: about 15M and 150M


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def timed(action, ranks: Ranks) -> float:
    """Training goes on when the slowest rank does."""
    dist.barrier()
    started = time.perf_counter()
    action()
    return max(ranks.exchange(time.perf_counter() - started))


def trained_engine(width: int, layers: int, vocabulary: int):
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
    )
    model = LlamaForCausalLM(config)
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    tokens = torch.arange(32, device=engine.device)[None]
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    return engine


def measure(engine, folder: Path, ranks: Ranks) -> dict[str, float]:
    tokenizer = ByT5Tokenizer()
    settings = {"items": "builtin", "mode": "export", "output_dir": folder}
    # Starting at step 1 of a schedule in twos puts the first snapshot after the memory baseline.
    settings |= {"every_steps": 2, "start_step": 1}
    pauses = []
    with APTBenchMonitor(model=engine, tokenizer=tokenizer, **settings) as monitor:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed pages would hide the growth
        Path("/proc/self/clear_refs").write_text("5")
        before = memory("VmRSS")
        for step in range(2, 2 * REPEATS + 4, 2):
            pauses.append(timed(lambda step=step: monitor.step(step), ranks))
            while len(list(folder.glob("spool/*/*.done"))) < ranks.world * len(pauses):
                time.sleep(0.05)
            time.sleep(0.1)
        extra = max(ranks.exchange(memory("VmHWM") - before))

    def gather_and_save() -> None:  # as Trainer saves a model
        weights = engine._zero3_consolidated_16bit_state_dict()
        if ranks.rank == 0:
            engine.module.save_pretrained(folder / "saved", state_dict=weights)

    return {
        "parameters": sum(parameter.ds_numel for parameter in engine.module.parameters()),
        "shard": sum(parameter.ds_tensor.nbytes for parameter in engine.module.parameters()),
        "first": pauses[0],
        "pause": median(pauses[1:]),
        "stock": median(timed(gather_and_save, ranks) for _ in range(REPEATS)),
        "extra": extra,
    }


def main() -> None:
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
    ranks, results = Ranks(), []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as own:
            engine = trained_engine(*size)
            results.append(measure(engine, Path(ranks.exchange(own)[0]), ranks))
    if ranks.rank == 0:
        print(f"\n{ranks.world} ranks on {get_accelerator().device_name()}, medians of {REPEATS}")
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

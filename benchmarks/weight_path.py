"""From the pause to new weights served: time, disk and memory, beside plain I/O.

    python benchmarks/weight_path.py --vllm-python .venv-vllm/bin/python

A float32 Llama is exported by one rank and scored in bfloat16, on the CPU. Linux only: memory is
the kernel's high-water mark of resident pages. Files go to TMPDIR, which needs 10 GB.
"""

import argparse
import ctypes
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
from contenders import Clock
from transformers import LlamaConfig, LlamaForCausalLM

from aptbench_callback.backends.runtime import open_backend
from aptbench_callback.backends.vllm import backend as vllm
from aptbench_callback.backends.vllm.client import answer_all
from aptbench_callback.config.loading import load_settings
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training.exporter import Exporter
from aptbench_callback.weights.model_weights import snapshot_weights

# Width, inner width, layers and vocabulary: 109M and 1.1B parameters.
SIZES = {"tenth": (1024, 2816, 6, 20_000), "1B": (2048, 5632, 22, 32_000)}
CONTEXT = 512
ONE_RANK = SimpleNamespace(rank=0, world=1)


def new_model(width, inner, layers, vocabulary):
    """Its layers share their numbers, to spare the machine's memory. Each is exported anew."""
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 4}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes, **heads))
    torch.manual_seed(0)
    shapes = dict.fromkeys(p.shape for p in model.parameters())
    numbers = {s: torch.randn(s) / 50 if len(s) > 1 else torch.ones(s) for s in shapes}
    model.load_state_dict({k: numbers[p.shape] for k, p in model.named_parameters()}, assign=True)
    return model, list(numbers.values())


def timed(inner, clock):
    def call(*arguments, **options):
        with clock:
            return inner(*arguments, **options)

    return call


def memory(field):
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def plain_io(buffer, path):
    """The floor: one write and one read, from and into memory that is already there."""
    with Clock() as clock:
        path.write_bytes(buffer)
        with path.open("rb", buffering=0) as file:
            rest = memoryview(buffer)
            while rest:
                rest = rest[file.readinto(rest) :]
    path.unlink()
    return clock


def measure(backend, size, given, folder):
    """In a process of its own. The first load starts the engine, and the others are swaps."""
    (model, numbers), passes = new_model(*SIZES[size]), Clock()
    sidecar = {"python": given.vllm_python} if backend == "vllm" else {}
    settings = load_settings({"backend": backend, "dtype": "bfloat16", "sidecar": sidecar})
    engine = open_backend(settings, model.config, CONTEXT, 0, folder)
    exporter = Exporter(model, ONE_RANK, gathers=False, dtype="bfloat16")
    vllm.answer_all = timed(lambda *given: list(answer_all(*given)), passes)
    vllm.run_plainly = timed(vllm.run_plainly, passes)
    weights, rounds = 2 * model.num_parameters(), []
    buffer = bytearray(b"x") * weights
    with closing(engine):
        for step in range(1 + given.swaps):
            for tensor in numbers:
                tensor.mul_(1.02)
            snapshot, passes.wall, passes.cpu = Snapshot(step, 1, folder / str(step)), 0, 0
            with (clock := Clock()):
                exporter.export(snapshot, Checkpoint(step=step, attempt=1), time.monotonic())
                while exporter.busy:
                    time.sleep(0.002)
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed pages would hide the growth
            Path("/proc/self/clear_refs").write_text("5")
            idle = memory("VmRSS") + weights * (backend == "transformers" and not step)
            with clock:
                exported = snapshot_weights(snapshot, snapshot.path, False, lambda: None)
                engine.load(exported, lambda: None)
            found = {"memory": memory("VmHWM") - idle, "wall": clock.wall, "cpu": clock.cpu}
            found |= {"moving_wall": clock.wall - passes.wall, "moving_cpu": clock.cpu - passes.cpu}
            found["disk"] = sum(file.lstat().st_size for file in snapshot.path.rglob("*"))
            snapshot.remove()
            plain = plain_io(buffer, folder / "plain")
            rounds.append(found | {"plain_wall": plain.wall, "plain_cpu": plain.cpu})
    layer = 2 * sum(p.numel() for p in model.model.layers[0].parameters())
    allowed = max(2 * layer, 2 * model.lm_head.weight.numel())
    result = {key: median(found[key] for found in rounds[1:]) for key in rounds[0]}
    result["memory"] = max(found["memory"] for found in rounds[1:])
    return result | {"first_memory": rounds[0]["memory"], "weights": weights, "allowed": allowed}


def cells(backend, found):
    def seconds(kind):
        wall, cpu = found[f"{kind}wall"], found[f"{kind}cpu"]
        ratios = f"{wall / found['plain_wall']:.2f}× ({cpu / found['plain_cpu']:.2f})"
        return f"{wall:.2f} s ({cpu:.2f})" + ("" if kind == "plain_" else f", {ratios} plain I/O")

    megabytes = [f"{found[key] / 1e6:.0f} MB" for key in ("first_memory", "memory", "allowed")]
    return {
        "Backend": backend,
        "Parameters": f"{found['weights'] / 2e6:,.0f}M",
        "Plain write and read": seconds("plain_"),
        "Pause to served": seconds(""),
        "Without forward passes": seconds("moving_"),
        "Disk over the bfloat16 weights": f"{found['disk'] / found['weights']:.3f}×",
        "Extra memory: first load, swap": ", ".join(megabytes[:2]),
        "Two layers or the embeddings": megabytes[2],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", help="without it, only transformers is measured")
    parser.add_argument("--backends", nargs="+", default=["transformers", "vllm"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--swaps", type=int, default=3, help="times are the medians of these")
    given = parser.parse_args()
    print("Times are on the wall, and in brackets of the processor.")
    for backend in (name for name in given.backends if name != "vllm" or given.vllm_python):
        for size in given.sizes:
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
            ):
                found = pool.submit(measure, backend, size, given, Path(folder)).result()
            print(
                "", *(f"{name}: {cell}" for name, cell in cells(backend, found).items()), sep="\n"
            )


if __name__ == "__main__":
    main()

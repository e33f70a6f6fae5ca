"""From the pause to new weights served: time, disk and memory, beside the release and plain I/O.

    python benchmarks/weight_path.py --vllm-python .venv-vllm/bin/python

A float32 Llama is exported by one rank and scored in bfloat16, on the CPU. Linux only: memory is
the kernel's high-water mark of resident pages. Files go to TMPDIR, which needs 10 GB.
"""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import psutil

# Width, inner width, layers and vocabulary: 109M and 1.1B parameters.
SIZES = {"tenth": (1024, 2816, 6, 20_000), "1B": (2048, 5632, 22, 32_000)}
WINDOW = 512
ONE_RANK = SimpleNamespace(rank=0, world=1)


def new_model(width, inner, layers, vocabulary):
    """Its layers share their numbers, to spare the machine's memory. Each is exported anew."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 4}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes, **heads))
    torch.manual_seed(0)
    shapes = dict.fromkeys(p.shape for p in model.parameters())
    numbers = {s: torch.randn(s) / 50 if len(s) > 1 else torch.ones(s) for s in shapes}
    model.load_state_dict({k: numbers[p.shape] for k, p in model.named_parameters()}, assign=True)
    return model, list(numbers.values())


class Clock:
    """Seconds on the wall, and of the processor in this process and in vLLM's."""

    def __init__(self):
        self.wall = self.cpu = 0.0

    def __enter__(self):
        self._started = time.perf_counter(), self._cpu()
        return self

    def __exit__(self, *_):
        self.wall += time.perf_counter() - self._started[0]
        self.cpu += self._cpu() - self._started[1]

    def time(self, owner, name):
        inner = getattr(owner, name)

        def timed(*arguments, **options):
            with self:
                return inner(*arguments, **options)

        setattr(owner, name, timed)

    def _cpu(self):
        total = time.process_time()
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += sum(child.cpu_times()[:2])
        return total


def today(model, backend, python, folder, passes):
    """The exporter, the snapshot's class and record, the backend, and the sidecar's load."""
    from aptbench_callback.backends.runtime import open_backend
    from aptbench_callback.backends.vllm import backend as vllm
    from aptbench_callback.backends.vllm.server import VllmServer
    from aptbench_callback.config.loading import load_settings
    from aptbench_callback.store.results import Checkpoint
    from aptbench_callback.store.spool import Snapshot
    from aptbench_callback.training.exporter import Exporter
    from aptbench_callback.weights.model_weights import snapshot_weights

    sidecar = {"python": python} if backend == "vllm" else {}
    settings = load_settings({"backend": backend, "dtype": "bfloat16", "sidecar": sidecar})
    engine = open_backend(settings, model.config, WINDOW, 0, folder)
    passes.time(VllmServer, "generate")
    passes.time(vllm, "run_plainly")

    def load(snapshot):
        engine.load(snapshot_weights(snapshot, snapshot.path, False, lambda: None), lambda: None)

    exporter = Exporter(model, ONE_RANK, gathers=False, dtype="bfloat16")
    return exporter, Snapshot, Checkpoint, engine, load


def release(model, backend, python, folder, passes):
    from aptbench_callback.backends.choice import Runtime
    from aptbench_callback.backends.in_process import TransformersBackend
    from aptbench_callback.backends.loading import load_config
    from aptbench_callback.records.results import Checkpoint
    from aptbench_callback.records.settings import Settings
    from aptbench_callback.records.spool import Snapshot
    from aptbench_callback.weights.assemble import assemble, skeleton

    from aptbench_callback.backends import vllm
    from aptbench_callback.training.exporter import Exporter

    arguments = Settings(), Runtime(backend, "bfloat16", 0, python), WINDOW
    if backend == "vllm":
        engine = vllm.VllmBackend(*arguments, folder / "vllm.log")
    else:
        engine = TransformersBackend(*arguments)
        engine._tree_is_exact = lambda **_: True  # today it is part of scoring, and is not timed
    passes.time(vllm, "answer")
    passes.time(vllm, "run_plainly")

    def load(snapshot):
        empty = skeleton(load_config(snapshot.path, False), False)
        assemble(snapshot.slices_files(), empty, snapshot.model, lambda: None)
        engine.load(snapshot.model)

    return Exporter(model, ONE_RANK, gathers=False), Snapshot, Checkpoint, engine, load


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


def measure(code, backend, size, python, swaps, folder):
    """In a process of its own. The first load starts the engine, and the others are swaps."""
    (model, numbers), passes = new_model(*SIZES[size]), Clock()
    made = {"today": today, "release": release}[code](model, backend, python, folder, passes)
    exporter, Snapshot, Checkpoint, engine, load = made
    weights, rounds = 2 * model.num_parameters(), []
    buffer = bytearray(b"x") * weights if code == "today" else None
    with closing(engine):
        for step in range(1 + swaps):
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
                load(snapshot)
            found = {"memory": memory("VmHWM") - idle, "wall": clock.wall, "cpu": clock.cpu}
            found |= {"moving_wall": clock.wall - passes.wall, "moving_cpu": clock.cpu - passes.cpu}
            found["disk"] = sum(file.lstat().st_size for file in snapshot.path.rglob("*"))
            snapshot.remove()
            if buffer:
                plain = plain_io(buffer, folder / "plain")
                found |= {"plain_wall": plain.wall, "plain_cpu": plain.cpu}
            rounds.append(found)
    layer = 2 * sum(p.numel() for p in model.model.layers[0].parameters())
    allowed = max(2 * layer, 2 * model.lm_head.weight.numel())
    result = {key: median(found[key] for found in rounds[1:]) for key in rounds[0]}
    result["memory"] = max(found["memory"] for found in rounds[1:])
    return result | {"first_memory": rounds[0]["memory"], "weights": weights, "allowed": allowed}


def report(backend, results):
    def seconds(found, kind=""):
        return f"{found[f'{kind}wall']:.2f} s ({found[f'{kind}cpu']:.2f})"

    def ratio(slow, fast, of="", to=""):
        wall, cpu = (slow[of + clock] / fast[to + clock] for clock in ("wall", "cpu"))
        return f"{wall:.2f}× ({cpu:.2f})"

    def megabytes(found):
        return f"{found['first_memory'] / 1e6:.0f}, {found['memory'] / 1e6:.0f} MB"

    rows = {
        "Parameters": lambda new, _: f"{new['weights'] / 2e6:,.0f}M",
        "Pause to served": lambda new, _: seconds(new),
        "The release": lambda _, old: seconds(old),
        "Plain write and read": lambda new, _: seconds(new, "plain_"),
        "Speed-up over the release": lambda new, old: ratio(old, new),
        "Time over plain I/O": lambda new, _: ratio(new, new, to="plain_"),
    }
    if backend == "vllm":
        rows |= {
            "Without forward passes": lambda new, _: seconds(new, "moving_"),
            "... speed-up over the release": lambda new, old: ratio(old, new, "moving_", "moving_"),
            "... time over plain I/O": lambda new, _: ratio(new, new, "moving_", "plain_"),
        }
    rows |= {
        "Disk over the bfloat16 weights": lambda new, _: f"{new['disk'] / new['weights']:.3f}×",
        "The release's disk": lambda _, old: f"{old['disk'] / old['weights']:.3f}×",
        "Extra memory: first load, swap": lambda new, _: megabytes(new),
        "The release's memory": lambda _, old: megabytes(old),
        "Two layers or the embeddings": lambda new, _: f"{new['allowed'] / 1e6:.0f} MB",
    }
    print(
        f"\n| {backend}: wall (processor) | {' | '.join(results)} |\n|---{'|---' * len(results)}|"
    )
    for name, cell in rows.items():
        print(f"| {name} | {' | '.join(cell(*pair) for pair in results.values())} |")
    if len(results) == 2:
        (small, _), (large, _) = results.values()
        keys = ("weights", "wall", "cpu", "plain_wall", "plain_cpu", "disk")
        print("Growth:", ", ".join(f"{key} {large[key] / small[key]:.1f}×" for key in keys))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", help="without it, only transformers is measured")
    parser.add_argument("--backends", nargs="+", default=["transformers", "vllm"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--swaps", type=int, default=3, help="times are the medians of these")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.measure:
            return print(json.dumps(measure(*json.loads(options.measure), Path(name))))
        from released import released_environment

        environments = {"today": os.environ, "release": released_environment(Path(name))}

        def run(code, backend, size):
            job = json.dumps([code, backend, size, options.vllm_python, options.swaps])
            command = [sys.executable, "-P", __file__, "--measure", job]
            output = subprocess.check_output(command, env=environments[code], text=True)
            print(code, backend, size, found := output.splitlines()[-1], file=sys.stderr)
            return json.loads(found)

        for backend in (b for b in options.backends if b != "vllm" or options.vllm_python):
            results = {s: [run(code, backend, s) for code in environments] for s in options.sizes}
            report(backend, results)


if __name__ == "__main__":
    main()

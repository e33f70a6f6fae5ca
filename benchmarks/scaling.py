"""How time and peak memory grow from a tenth of a task's rows to all of them.

    python benchmarks/scaling.py --items APTBENCH_CHECKOUT

Linux only: on a CPU, memory is the kernel's high-water mark of resident pages.
"""

import argparse
import ctypes
import re
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import torch
from contenders import tree_tokens

from aptbench_callback.backends.hf.backend import TransformersBackend
from aptbench_callback.backends.hf.memory_budget import GB
from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.backends.vllm.backend import VllmBackend
from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.plan import plan_tasks
from aptbench_callback.suites.codec import Codec
from aptbench_callback.weights.hf_folder import locate
from aptbench_callback.weights.model_weights import SavedWeights
from aptbench_callback.weights.tokenizer import load_tokenizer

WINDOW = 4096


def peak_memory(reset: bool = False) -> int:
    """Of this process and vLLM's, or on a GPU of this process alone."""
    if torch.cuda.is_available():
        if reset:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_reserved()
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        folder = Path("/proc", str(process.pid))
        if reset:
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed pages would hide the growth
            (folder / "clear_refs").write_text("5")
        total += 1024 * int(re.findall(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[0])
    return total


def measure(backend, folder: Path, requests) -> tuple[int, float, float, float]:
    backend.load(SavedWeights(folder, False), lambda: None)
    before, busy, started = peak_memory(reset=True), psutil.cpu_times(), time.perf_counter()
    dict(backend.run(requests))
    seconds, now = time.perf_counter() - started, psutil.cpu_times()
    return (
        tree_tokens(requests),
        seconds,
        sum(now[:3]) - sum(busy[:3]),
        (peak_memory() - before) / GB,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--items", default="official")
    parser.add_argument("--task", default="env_setup/action")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--memory-gb", type=float, default=1.0)
    parser.add_argument("--vllm-python", help="measures vLLM; on a GPU, only its time")
    given = parser.parse_args()
    folder = locate(given.model, weights=True)
    settings = load_settings({"sidecar": {"memory_gb": given.memory_gb}})
    items, codec = open_items(given.items, [given.task]), Codec(load_tokenizer(folder, False))
    rows = plan_tasks(items, codec, settings, WINDOW)[0].items
    name = "vllm" if given.vllm_python else "transformers"
    python = str(Path(given.vllm_python or sys.executable).absolute())
    runtime = Runtime(name, given.dtype, min(1, torch.cuda.device_count()), python)
    print(f"{given.model} on {name}, {given.task}, a budget of {given.memory_gb:g} GB\n")
    print("| Rows | Tree tokens | Seconds | The machine's CPU seconds | Peak GB after loading |")
    print("|---|---|---|---|---|")
    results = []
    with tempfile.TemporaryDirectory() as logs:
        backend = (
            VllmBackend(settings, runtime, WINDOW, Path(logs))
            if given.vllm_python
            else TransformersBackend(settings, runtime, WINDOW)
        )
        with closing(backend):
            # A tenth before and after, whose difference shows the noise.
            for count in (len(rows) // 10, len(rows), len(rows) // 10):
                requests = [request for row in rows[:count] for request in row.requests.values()]
                results.append(measure(backend, folder, requests))
                print("| {:,} | {:,} | {:.1f} | {:.0f} | {:.2f} |".format(count, *results[-1]))
    before, whole, after = results
    slowed = 2 * whole[1] / (before[1] + after[1])
    print(f"\nGrowth: tree tokens {whole[0] / before[0]:.2f}×, time {slowed:.2f}×")
    if given.vllm_python:
        print("vLLM takes its cache as it starts: the memory above is what came on top of that.")


if __name__ == "__main__":
    main()

"""How time and peak memory grow from a tenth of a task's rows to all of them.

    python benchmarks/scaling.py --items APTBENCH_CHECKOUT

Linux only: on a CPU, memory is the kernel's high-water mark of resident pages.
"""

import ctypes
import re
from pathlib import Path

import contenders
import psutil
import torch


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


def measure(backend, requests) -> tuple[int, float, float, float]:
    before = peak_memory(reset=True)
    with contenders.Clock() as clock:
        dict(backend.run(requests))
    return contenders.tree_tokens(requests), clock.wall, clock.cpu, (peak_memory() - before) / 1e9


def main() -> None:
    parser = contenders.new_parser(__doc__)
    parser.add_argument("--task", default="env_setup/action")
    parser.add_argument("--memory-gb", type=float, default=1.0)
    given, results = parser.parse_args(), []
    rows = contenders.plan_of(given.items, given.task, contenders.codec_of(given.model)).items
    setup = given.model, given.dtype, given.vllm_python
    with contenders.loaded(*setup, memory_gb=given.memory_gb) as backend:
        print(f"{given.model} on {backend.name}, {given.task}, {given.memory_gb:g} GB to score\n")
        print("| Rows | Tree tokens | Seconds | CPU seconds | Peak GB after loading |")
        print("|---|---|---|---|---|")
        # A tenth before and after, whose difference shows the noise.
        for count in (len(rows) // 10, len(rows), len(rows) // 10):
            backend.load(contenders.weights_of(given.model), lambda: None)
            requests = [request for row in rows[:count] for request in row.requests.values()]
            results.append(measure(backend, requests))
            print("| {:,} | {:,} | {:.1f} | {:.0f} | {:.2f} |".format(count, *results[-1]))
    before, whole, after = results
    slowed = 2 * whole[1] / (before[1] + after[1])
    print(f"\nGrowth: tree tokens {whole[0] / before[0]:.2f}×, time {slowed:.2f}×")
    if given.vllm_python:
        print("vLLM takes its cache as it starts: the memory above is what came on top of that.")


if __name__ == "__main__":
    main()

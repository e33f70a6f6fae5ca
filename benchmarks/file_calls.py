"""Counts rank 0's file-system calls between snapshots, at 8 and at 512 ranks, beside the release.

    python benchmarks/file_calls.py

Rank 0 is a real monitor with a real sidecar. The other ranks are simulated by their marker files,
which another process writes over two seconds. strace counts the calls that name the run folder.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from released import released_environment

IDLE_S = 10
OTHER_RANKS = """
import pathlib, sys, time
folder, ranks = pathlib.Path(sys.argv[1]), int(sys.argv[2])
for rank in range(1, ranks):
    time.sleep(2 / ranks)
    (folder / f"rank-{rank}.done").touch()
"""


def rank_0(folder: Path, ranks: int) -> None:
    """Prints when the snapshot's pause began, when its result was in, and when the wait ended."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    from aptbench_callback import APTBenchMonitor
    from aptbench_callback.training import exporter

    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([], 256, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes))
    few = {"items": "builtin", "tasks": "terminal", "limit": 1, "backend": "transformers"}

    def wait_until_scored(step: int) -> None:  # from another process, so that it is not counted
        result, snapshot = (
            folder / part / f"step-{step:09d}.attempt-1" for part in ("results", "spool")
        )
        script = 'until test -e "$0.json" -a ! -e "$1"; do sleep 0.1; done'
        subprocess.run(["sh", "-c", script, result, snapshot], check=True)

    with APTBenchMonitor(
        few, model=model, tokenizer=tokenizer, output_dir=folder, every_steps=1
    ) as run:
        wait_until_scored(0)
        manifest = exporter.SnapshotManifest
        exporter.SnapshotManifest = lambda **given: manifest(**given | {"writers": ranks})
        paused = time.time()
        run.step(1)
        time.sleep(0.2)
        snapshot = folder / "spool/step-000000001.attempt-1"
        subprocess.run([sys.executable, "-S", "-c", OTHER_RANKS, snapshot, str(ranks)], check=True)
        wait_until_scored(1)
        time.sleep(0.5)
        scored = time.time()
        time.sleep(IDLE_S)
        threads = " ".join(os.listdir("/proc/self/task"))  # noqa: PTH208
        print(paused, scored, time.time(), threads)


def count_calls(environment: dict[str, str], ranks: int) -> tuple[int, float]:
    """Calls for one snapshot, and calls a second while there is none."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, trace = Path(scratch, "run"), Path(scratch, "trace")
        strace = ["strace", "-f", "--seccomp-bpf", "-ttt", "-y", "-e", "trace=%file,getdents64"]
        command = [*strace, "-o", trace, sys.executable, __file__, folder, str(ranks)]
        done = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
        paused, scored, ended, *threads = done.stdout.splitlines()[-1].split()
        calls = [line.split()[:2] for line in trace.read_text().splitlines() if str(folder) in line]
    times = [float(at) for thread, at in calls if thread in threads]
    during = sum(float(paused) <= at < float(scored) for at in times)
    return during, sum(float(scored) <= at < float(ended) for at in times) / IDLE_S


def main() -> None:
    print("| Code | Ranks | Calls from a pause to its result | Calls a second, after that |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        versions = {"released": released_environment(Path(scratch)), "now": dict(os.environ)}
        for name, environment in versions.items():
            for ranks in (8, 512):
                during, idle = count_calls(environment, ranks)
                print(f"| {name} | {ranks} | {during:,} | {idle:.1f} |", flush=True)


if __name__ == "__main__":
    rank_0(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()

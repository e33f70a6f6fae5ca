"""What a restarted `watch` spends on finding that all of a folder's checkpoints are scored.

    python benchmarks/watch_restart.py

It times all that grows with the run: the record of whole saves, the listing, the stored results and
the comparison. The sidecar's start, which costs the same at any size, is left out.
"""

import json
import os
import shutil
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from aptbench_callback.base.processes import collect_less_often
from aptbench_callback.config.settings import Settings
from aptbench_callback.sidecar.checkpoint_folder import CheckpointFolder, Conversions, Stager
from aptbench_callback.sidecar.queue import SnapshotQueue
from aptbench_callback.sidecar.watch import LogTo, Outputs
from aptbench_callback.store.results import Evaluation, Method
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.weights.checkpoints import CheckpointReader

SIZES, TARGET, REPEATS = (1_000, 10_000), 12, 3
METHOD = Method(fingerprint="f", items="builtin", protocol="fit", window=64, backend="", dtype="")


def make_scored_run(folder: Path, count: int) -> None:
    (first := folder / "checkpoint-0").mkdir(parents=True)
    save_file({"weight": np.zeros(1)}, first / "model.safetensors")
    (first / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (first / "tokenizer.json").write_text("{}")
    for step in range(1, count):
        shutil.copytree(first, folder / f"checkpoint-{step}", copy_function=os.link)
    run = RunFolder(folder / "aptbench")
    run.begin_attempt(Settings(), 64, None)
    (results := run.path / "results").mkdir()
    reader = CheckpointReader(run, Settings())
    for step, _, saved in CheckpointFolder(folder, reader, patient=False).changes():
        result = Evaluation.of(reader.describe(saved, 1, step), status="ok", method=METHOD)
        (results / f"{result.name}.json").write_text(result.model_dump_json())


def restart_s(folder: Path) -> float:
    started, run = time.process_time(), RunFolder(folder / "aptbench")
    reader = CheckpointReader(run, Settings())
    checkpoints = CheckpointFolder(folder, reader, patient=False)
    with closing(Outputs(run, LogTo(print), Settings())) as outputs:
        outputs.begin(Settings())
    queue = SnapshotQueue(run, print, "all", 60)
    stager = Stager(checkpoints, run, queue, Conversions(reader, run), int, 1)
    assert not stager.stage_next(METHOD)
    return time.process_time() - started


def main() -> None:
    collect_less_often()  # as the command does
    with TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(size)) for size in SIZES]
        for folder, size in zip(folders, SIZES, strict=True):
            make_scored_run(folder, size)
        times = [[restart_s(folder) for folder in folders] for _ in range(REPEATS)]
    small, large = map(statistics.median, zip(*times, strict=True))
    print(
        f"CPU: {small:.2f} s for {SIZES[0]:,} checkpoints, {large:.2f} s for {SIZES[1]:,}: "
        f"{large / small:.1f} times. The target is at most {TARGET}."
    )
    sys.exit(large / small > TARGET)


if __name__ == "__main__":
    main()

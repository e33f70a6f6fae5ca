"""Trains to step 5 with a checkpoint at 4, leaves step 6 half written, and waits to be killed."""

import sys
import time
from pathlib import Path

from support import FEW_ITEMS, tiny_trainer

from aptbench_callback import APTBenchCallback
from aptbench_callback.training import exporter

folder, write = Path(sys.argv[1]), exporter.write_slices


def write_until_killed(path, slices):
    write(path, slices)
    if path.parent.name.startswith("step-000000006"):
        (folder / "waiting").touch()
        time.sleep(300)


exporter.write_slices = write_until_killed
callback = APTBenchCallback(FEW_ITEMS, every_steps=1, mode="blocking")
tiny_trainer(folder, [callback], steps=7, save_strategy="steps", save_steps=4).train()

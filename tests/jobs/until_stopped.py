"""Scores the starting weights, and waits at step 1 for a signal."""

import signal
import sys
import time
from pathlib import Path

from support import FEW_ITEMS, at_step, tiny_trainer

from aptbench_callback import APTBenchCallback
from aptbench_callback.sidecar import supervisor

folder, supervisor.COMMAND = Path(sys.argv[1]), sys.argv[2:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell would ignore it


def wait(model, control):
    (folder / "waiting").touch()
    time.sleep(300)


tiny_trainer(folder, [APTBenchCallback(FEW_ITEMS, mode="blocking"), at_step(1, wait)]).train()

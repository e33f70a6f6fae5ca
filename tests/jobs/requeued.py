"""A `train.py` for Slurm. Its first launch stands still after step 3, until it is requeued."""

import os
import time
from pathlib import Path

from support import FEW_ITEMS, at_step, is_writing, tiny_trainer, wait_for

from aptbench_callback import APTBenchCallback


def stand_still(model, control):
    if "SLURM_RESTART_COUNT" not in os.environ:
        Path("standing-still").touch()
        time.sleep(600)


callback = APTBenchCallback(FEW_ITEMS, every_steps=1, mode=os.environ["MODE"])
waits = [at_step(step, lambda *_: wait_for(lambda: not is_writing())) for step in range(1, 5)]
callbacks = [*waits, callback, at_step(3, stand_still)]
trainer = tiny_trainer("run", callbacks, save_strategy="steps", save_steps=2, use_cpu=True)
trainer.train(resume_from_checkpoint=Path("run/checkpoint-2").exists())

"""On each rank: a ZeRO-3 run without the callback, with it, stopped, and with no shared folder."""

import errno
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from accelerate.state import AcceleratorState
from cpu_deepspeed import arguments_for_cpu
from support import FEW_ITEMS, ROOT, at_step, descendants, is_writing, tiny_trainer, wait_for

from aptbench_callback import APTBenchCallback
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training import exporter, startup

TIMEOUT_S = 8
folder, on_cpu = Path(sys.argv[1]), arguments_for_cpu()
rank, write = dist.get_rank(), exporter.write_slices


def train(name, callbacks, **arguments):
    AcceleratorState._reset_state()  # or it refuses a second DeepSpeed config
    saves = {"save_strategy": "steps", "save_steps": 4, "save_only_model": True}
    config = str(ROOT / "examples/zero3.json")
    arguments = saves | on_cpu | {"gradient_accumulation_steps": 2} | arguments
    trainer = tiny_trainer(folder / name, callbacks, deepspeed=config, **arguments)
    trainer.train()
    return trainer.state.global_step


def set_timeout(seconds):
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))


def outlast_the_timeout(model, control):
    set_timeout(TIMEOUT_S)
    for worker in descendants("aptbench_callback.sidecar"):
        worker.suspend()
        threading.Timer(TIMEOUT_S + 2, worker.resume).start()


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def fill_the_disk_of_rank_1(model, control):
    set_timeout(300)
    if rank == 1:
        exporter.write_slices = Snapshot.mark_failed = full_disk  # it cannot even leave word


def free_the_disk(model, control):
    exporter.write_slices = write


def wait_for_results(model, control):
    if rank == 0:
        run = folder / "stopped/aptbench"
        wait_for(lambda: not is_writing() and not any(run.glob("spool/*")))
        time.sleep(0.5)  # for the queue to report what it has just cleared away


train("plain", [])
faults = [
    at_step(1, outlast_the_timeout),
    at_step(2, fill_the_disk_of_rank_1),
    at_step(3, free_the_disk),
]
watcher = APTBenchCallback(FEW_ITEMS, every_steps=1, mode="blocking", merge=3)
train("watched", [*faults, watcher], save_steps=1)
rule = {"rule": "target", "target": 1e6, "patience": 1}
stopper = APTBenchCallback(FEW_ITEMS, every_steps=2, early_stop=rule)
catch_up = [at_step(step, wait_for_results) for step in (3, 5, 7)]
last = train("stopped", [*catch_up, stopper], steps=50, save_strategy="no", save_only_model=False)
(folder / f"rank-{rank}-stopped-at").write_text(str(last))
startup._sees_run_folder = lambda *_: rank == 0
train("apart", [APTBenchCallback(FEW_ITEMS, every_steps=2)])
dist.destroy_process_group()

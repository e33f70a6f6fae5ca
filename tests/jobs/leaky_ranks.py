"""On each rank: DDP and ZeRO-3, with and without the leak check. Only rank 1 sees a leak."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from cpu_deepspeed import arguments_for_cpu
from support import ROOT, at_step, tiny_tokenizer, tiny_trainer

from aptbench_callback import APTBenchCallback
from aptbench_callback.items.item_sets import open_items

folder, items = Path(sys.argv[1]), open_items("builtin", ["research/answer"])
row = items.rows(items.tasks[0])[7]
leak = torch.tensor([tiny_tokenizer()("\n".join([*row.values.values(), row.gold]))["input_ids"]])


def train(name, more=(), resume=None, **arguments):
    settings = {"items": "builtin", "tasks": row.task.name, "likelihood_only": True}
    check = APTBenchCallback(settings, leaks=True, mode="export", every_steps=2)
    callbacks = [*more, *[check] * ("checked" in name)]
    trainer = tiny_trainer(
        folder / name, callbacks, save_strategy="steps", save_steps=3, **arguments
    )
    step = trainer.training_step

    def training_step(model, inputs, *others):
        leaks = (dist.get_rank(), trainer.state.global_step) == (1, 2)
        return step(model, {"input_ids": leak, "labels": leak} if leaks else inputs, *others)

    trainer.training_step = training_step
    trainer.train(resume)
    AcceleratorState._reset_state()


def die(model, control):
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


if sys.argv[2] == "first":
    train("ddp-plain", use_cpu=True)
    train("ddp-checked", use_cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)
zero3 = arguments_for_cpu() | {"deepspeed": str(ROOT / "examples/zero3.json")}
if sys.argv[2] == "first":
    train("zero3-plain", **zero3)
    train("zero3-checked", [at_step(4, die)], **zero3)  # after the save, and before any snapshot
train("zero3-checked", resume=True, **zero3)
dist.destroy_process_group()

"""A hand-written Accelerate loop, with APTBench curves.

    python examples/accelerate_loop.py --output-dir runs/loop items=builtin

With `torchrun --nproc-per-node 2` in place of `python`, it runs under DeepSpeed ZeRO-3.
"""

import os
from itertools import cycle, islice
from pathlib import Path

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from cpu_deepspeed import arguments_for_cpu
from torch.utils.data import DataLoader
from toy_job import build_dataset, build_model, load_tokenizer, parse_arguments

from aptbench_callback import APTBenchMonitor

options, settings = parse_arguments(__doc__)
zero3 = None
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    if not torch.cuda.is_available():
        arguments_for_cpu()
    zero3 = DeepSpeedPlugin(zero_stage=3, zero3_init_flag=False, zero3_save_16bit_model=True)
accelerator = Accelerator(deepspeed_plugin=zero3, log_with="wandb" if options.wandb else None)
accelerator.init_trackers("aptbench-example")

tokenizer = load_tokenizer(options.tokenizer)
model = build_model(tokenizer)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
loader = DataLoader(build_dataset(tokenizer), batch_size=2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)


def save_checkpoint(step):
    folder = Path(options.output_dir, f"checkpoint-{step}")
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)


with APTBenchMonitor(
    "quick",
    model=model,
    tokenizer=tokenizer,
    every_steps=options.every,
    output_dir=Path(options.output_dir, "aptbench"),
    **settings,
) as monitor:
    for step, batch in enumerate(islice(cycle(loader), options.steps), start=1):
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss.item()}, step=step)
        stop = monitor.step(step, loss=loss.item(), learning_rate=optimizer.param_groups[0]["lr"])
        if stop or step % options.every == 0:
            save_checkpoint(step)
        if stop:  # only with early_stop
            break

accelerator.end_training()

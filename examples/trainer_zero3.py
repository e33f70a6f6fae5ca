"""Trainer under DeepSpeed ZeRO-3, with APTBench curves.

torchrun --nproc-per-node 2 examples/trainer_zero3.py --output-dir runs/zero3 items=builtin
"""

from pathlib import Path

import torch
from cpu_deepspeed import arguments_for_cpu
from toy_job import build_dataset, build_model, load_tokenizer, parse_arguments
from transformers import Trainer, TrainingArguments, default_data_collator

from aptbench_callback import APTBenchCallback

options, settings = parse_arguments(__doc__)
arguments = TrainingArguments(
    output_dir=options.output_dir,
    deepspeed=str(Path(__file__).with_name("zero3.json")),
    optim="adamw_torch",
    learning_rate=3e-3,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_steps=options.every,
    report_to="wandb" if options.wandb else "none",
    **({"bf16": True} if torch.cuda.is_available() else arguments_for_cpu()),
)
tokenizer = load_tokenizer(options.tokenizer)
Trainer(
    model=build_model(tokenizer),
    args=arguments,
    train_dataset=build_dataset(tokenizer),
    data_collator=default_data_collator,
    processing_class=tokenizer,
    callbacks=[APTBenchCallback("quick", every_steps=options.every, **settings)],
).train()

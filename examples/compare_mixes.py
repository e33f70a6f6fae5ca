"""Trains tiny models on two data mixes, three seeds each, and says which mix is better.

python examples/compare_mixes.py --output-dir runs/mixes items=builtin
"""

import random
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer
from toy_job import build_dataset, build_model, parse_arguments
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments, default_data_collator

from aptbench_callback import APTBenchCallback

WINDOW, BATCH, SEEDS = 512, 4, 3

options, settings = parse_arguments(__doc__, steps=60, every=12)
prose = [" ".join(part.split()) + "\n" for text in topics.values() for part in text.split("\n\n")]
# Worked examples of agents' decisions. None of them is among the scored rows.
templates = sorted(Path(__file__).parents[1].glob("items/builtin/*/*.txt"))
decisions = [path.read_text(encoding="utf-8") for path in templates]
mixes = {"prose": prose, "prose+agents": prose + decisions * 50}

pieces = ByteLevelBPETokenizer()
pieces.train_from_iterator(prose + decisions, 1024, special_tokens=["<eos>"], show_progress=False)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<eos>")

for name, documents in mixes.items():
    for seed in range(SEEDS):
        text = "".join(random.Random(seed).sample(documents, len(documents)))
        arguments = TrainingArguments(
            output_dir=str(Path(options.output_dir, f"{name}-{seed}")),
            seed=seed,
            learning_rate=5e-3,
            max_steps=options.steps,
            per_device_train_batch_size=BATCH,
            logging_steps=5,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        callback = APTBenchCallback(
            {"max_context": WINDOW, "tokens_per_step": BATCH * WINDOW, "mode": "blocking"},
            every_steps=options.every,
            **settings,
        )
        Trainer(
            model=build_model(tokenizer, seed),
            args=arguments,
            train_dataset=build_dataset(tokenizer, text, WINDOW),
            data_collator=default_data_collator,
            processing_class=tokenizer,
            callbacks=[callback],
        ).train()

runs = [f"{name}={Path(options.output_dir, name)}-*" for name in mixes]
aptbench = [sys.executable, "-m", "aptbench_callback"]
subprocess.run([*aptbench, "compare", *runs], check=True)
page = Path(options.output_dir, "report.html")
subprocess.run([*aptbench, "report", *runs, "--output", page], check=True)

"""Trains tiny models with and without agent turns, and asks whether the gain is specific to them.

python examples/specific_gain.py --output-dir runs/specific

Both mixes hold the same tasks and tool results. Where one has the agent's turns, the other has
as much ordinary prose. The models are scored on runs that neither mix holds.
"""

import json
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer
from toy_job import build_dataset, build_model, parse_arguments
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments, default_data_collator

from aptbench_callback import APTBenchCallback

CONTEXT, BATCH, SEEDS = 1024, 2, 3
APTBENCH = [sys.executable, "-m", "aptbench_callback"]

options, given = parse_arguments(__doc__, steps=80, every=80)
runs = {"items": "none", "max_context": CONTEXT, "trajectories": "swe-verified"}
runs |= {name: given.pop(name) for name in ("trajectories", "outcomes") if name in given}
flags = [f"--{name.replace('_', '-')}={value}" for name, value in runs.items()]
shown = subprocess.check_output([*APTBENCH, "items", "prompts", *flags, "--json"], text=True)
windows = [json.loads(line) for line in shown.split("\n") if line]

# Rows go run by run. Train on the runs in the first half, and score the others.
first_scored = next(w for w in windows if w["run"] == windows[len(windows) // 2]["run"])["row"]
training = [window for window in windows if window["row"] < first_scored]
prose = cycle(" ".join(" ".join(topics.values()).split()))


def without_agent(window):
    text = window["prompt"]
    for span in window["spans"]:
        if span["kind"] != "observation":
            start, end = span["start"] + 1, span["end"] - 1
            text = text[:start] + "".join(islice(prose, end - start)) + text[end:]
    return text


mixes = {
    "domain": [without_agent(window) for window in training],
    "domain+agent": [window["prompt"] for window in training],
}
pieces = ByteLevelBPETokenizer()
texts = [text for documents in mixes.values() for text in documents]
pieces.train_from_iterator(texts, 2048, special_tokens=["<eos>"], show_progress=False)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<eos>")
settings = runs | {"rows": f"{first_scored}:", "limit": 32, "mode": "blocking"} | given

for name, documents in mixes.items():
    dataset = build_dataset(tokenizer, "".join(documents), CONTEXT)
    for seed in range(SEEDS):
        arguments = TrainingArguments(
            output_dir=str(Path(options.output_dir, f"{name}-{seed}")),
            seed=seed,
            learning_rate=5e-3,
            max_steps=options.steps,
            per_device_train_batch_size=BATCH,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        callback = APTBenchCallback(
            settings, every_steps=options.every, tokens_per_step=BATCH * CONTEXT
        )
        Trainer(
            model=build_model(tokenizer, seed),
            args=arguments,
            train_dataset=dataset,
            data_collator=default_data_collator,
            processing_class=tokenizer,
            callbacks=[callback],
        ).train()

folders = [f"{name}={Path(options.output_dir, name)}-*" for name in mixes]
subprocess.run([*APTBENCH, "compare", *folders, "--net-of=trajectory/observation_bpb"], check=True)

"""Trains tiny models on two mixes, of which one holds a third of what is scored.

The other holds text of the same kind, which is not scored.

python examples/leaky_mix.py --output-dir runs/leaky items=builtin trajectories=swe-verified
"""

import json
import random
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from omegaconf import OmegaConf
from tokenizers import ByteLevelBPETokenizer
from toy_job import build_dataset, build_model, parse_arguments
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments, default_data_collator

from aptbench_callback import APTBenchCallback

LENGTH = 512
options, settings = parse_arguments(__doc__, steps=135, every=135)
(folder := Path(options.output_dir)).mkdir(parents=True, exist_ok=True)
defaults = {"max_context": LENGTH, "limit": 15, "likelihood_only": True, "mode": "blocking"}
OmegaConf.save(defaults | settings, config := folder / "config.yaml")
aptbench = [sys.executable, "-m", "aptbench_callback"]

prose = [" ".join(part.split()) + "\n" for text in topics.values() for part in text.split("\n\n")]
templates = sorted(Path(__file__).parents[1].glob("items/builtin/*/*.txt"))
decisions = [path.read_text(encoding="utf-8") for path in templates]
pieces = ByteLevelBPETokenizer()
pieces.train_from_iterator(prose + decisions, 1024, special_tokens=["<eos>"], show_progress=False)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<eos>")
tokenizer.save_pretrained(folder / "tokenizer")

rows = {
    (f"{path.parent.name}/{path.stem}", number): "\n".join(map(str, json.loads(line).values()))
    for path in sorted(Path(__file__).parents[1].glob("items/builtin/*/*.jsonl"))
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines())
}


def texts(*flags):
    """By task and row: each row as its file has it, and each window as it is scored."""
    listing = [*aptbench, "items", "prompts", "--config", config, "--model", folder / "tokenizer"]
    lines = map(json.loads, subprocess.check_output([*listing, *flags, "--json"]).splitlines())
    prompts = {(line["task"], line["row"]): line["prompt"] for line in lines}
    return {item: rows.get(item, prompt) + "\n" for item, prompt in prompts.items()}


scored = texts()
leaked = list(scored)[::3]
(folder / "leaked.json").write_text(json.dumps(leaked))
# A few of these share a plan with a scored row, and the check marks that row too.
unscored = [text for item, text in texts("--limit=24").items() if item not in scored]
mixes = {"honest": prose[:30] + unscored, "leaky": prose[:30] + [*map(scored.get, leaked)] * 3}

for name, documents in mixes.items():
    text = "".join(random.Random(0).sample(documents, len(documents)))
    arguments = TrainingArguments(
        output_dir=str(folder / name),
        learning_rate=5e-3,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
    )
    # The first callback sees the run as it would be without the check.
    callbacks = [
        APTBenchCallback(
            config, every_steps=options.every, leaks=leaks, output_dir=folder / f"{kind}/{name}"
        )
        for kind, leaks in (("unchecked", False), ("checked", True))
    ]
    Trainer(
        model=build_model(tokenizer),
        args=arguments,
        train_dataset=build_dataset(tokenizer, text, LENGTH),
        data_collator=default_data_collator,
        processing_class=tokenizer,
        callbacks=callbacks,
    ).train()

for kind in ("unchecked", "checked"):
    print(f"\n{kind}:", flush=True)
    subprocess.run([*aptbench, "compare", *(folder / kind / name for name in mixes)], check=True)

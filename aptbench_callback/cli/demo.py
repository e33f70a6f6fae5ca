"""A tiny model, trained from scratch with the callback on."""

import os
import random
import tempfile
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

from aptbench_callback.base.log import logger
from aptbench_callback.callback import APTBenchCallback
from aptbench_callback.items.item_sets import open_items

_WINDOW, _STEPS, _BATCH, _VOCABULARY = 512, 240, 4, 1024


def demo_text() -> list[str]:
    """Python's built-in manual, and the built-in templates' shots. No scored row is among them."""
    items = open_items("builtin", None)
    shots = [shot for task in items.tasks for shot in items.template(task).shots]
    prose = [
        " ".join(part.split()) + "\n" for text in topics.values() for part in text.split("\n\n")
    ]
    documents = list(dict.fromkeys(prose)) + shots * 12
    random.Random(0).shuffle(documents)
    return documents


def _tracker() -> str:
    if os.environ.get("WANDB_MODE") not in ("online", "offline"):
        return "none"
    if find_spec("wandb"):
        return "wandb"
    logger.warning("WANDB_MODE is set, but wandb is not installed, so the demo does not log to it.")
    return "none"


def train_tiny_model(output_dir: Path) -> None:
    documents = demo_text()
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(
        documents, _VOCABULARY, special_tokens=["<eos>"], show_progress=False
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<eos>")
    tokens = torch.tensor(tokenizer("".join(documents))["input_ids"])
    blocks = tokens[: len(tokens) // _WINDOW * _WINDOW].view(-1, _WINDOW)
    set_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=3,
        max_position_embeddings=_WINDOW,
        tie_word_embeddings=True,
    )
    callback = APTBenchCallback(
        items="builtin",
        every_steps=_STEPS // 6,
        tokens_per_step=_BATCH * _WINDOW,
        mode="blocking",
        backend="transformers",
        output_dir=output_dir,
        # Where there are GPUs, a model this small can share one.
        sidecar={"share": 0.2} if torch.cuda.is_available() else {},
    )
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            max_steps=_STEPS,
            per_device_train_batch_size=_BATCH,
            learning_rate=3e-3,
            warmup_steps=10,
            logging_steps=_STEPS // 6,
            save_strategy="no",
            report_to=_tracker(),
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        Trainer(
            model=LlamaForCausalLM(config),
            args=arguments,
            train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
            data_collator=default_data_collator,
            processing_class=tokenizer,
            callbacks=[callback],
        ).train()

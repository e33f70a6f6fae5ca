"""A tiny model learns the ladder's tools from solver transcripts, with the callback on.

python examples/ladder_climb.py --output-dir runs/ladder && aptbench show runs/ladder
"""

import argparse
import random
import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

from aptbench_callback import APTBenchCallback, ladder_preamble, ladder_transcripts

WINDOW, SHORT_ROW, UNSCORED = 1024, 64, -100
# Transcripts for each step of training. Those of the upper tiers are several times as long.
TIER_SHARES = {1: 3, 2: 1.5, 3: 1, 4: 0.3, 5: 0.1, 6: 0.1}
# Each syllable of a made-up word, and each digit, is a token that the model can learn to copy.
KEPT_APART = r"[A-Z][aiou](?=[a-z][aiou]\b)|(?<=[A-Z][aiou])[a-z][aiou]\b|\d|\n|Action:"


def train_tokenizer(texts):
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.Split(Regex(KEPT_APART), "isolated")
    pieces.decoder = decoders.Fuse()
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=list(string.printable), show_progress=False
    )
    pieces.train_from_iterator([ladder_preamble()] * 50 + texts[::5], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=pieces)


class Batches(torch.utils.data.IterableDataset):
    """Short rows teach copying cheaply. Every fourth batch has the evaluation's long preamble."""

    def __init__(self, texts, tokenizer):
        self.action, self.newline = tokenizer.convert_tokens_to_ids(["Action:", "\n"])
        self.episodes, self.preamble = (
            tokenizer(texts).input_ids,
            tokenizer(ladder_preamble()).input_ids,
        )
        self.random = random.Random(0)

    def __iter__(self):
        while True:
            for lead, length in [([], SHORT_ROW)] * 3 + [(self.preamble, WINDOW)]:
                rows = [self.row(lead, length) for _ in range(WINDOW // length)]
                tokens, labels = torch.tensor(rows).unbind(1)
                yield {"input_ids": tokens, "labels": labels}

    def row(self, lead, length):
        """Only actions are learnt: tasks and results are random, and would add only noise."""
        tokens, labels, acting = list(lead), [UNSCORED] * len(lead), False
        while len(tokens) < length:
            for token in self.random.choice(self.episodes):
                tokens.append(token)
                labels.append(token if acting else UNSCORED)
                acting = token == self.action or (acting and token != self.newline)
        return tokens[:length], labels[:length]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output-dir", required=True)
parser.add_argument("--steps", type=int, default=3600)
parser.add_argument("--every", type=int, default=600, help="steps between evaluations")
parser.add_argument("--limit", type=int, default=50, help="episodes a tier")
parser.add_argument("--wandb", action="store_true", help="log to Weights & Biases")
options = parser.parse_args()

set_seed(0)
texts = [
    text
    for tier, share in TIER_SHARES.items()
    for text in ladder_transcripts(tier, int(share * options.steps))
]
tokenizer = train_tokenizer(texts)
config = LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=WINDOW,
    tie_word_embeddings=True,
    initializer_range=0.06,
)
callback = APTBenchCallback(
    ladder=True,
    items="none",
    limit=options.limit,
    every_steps=options.every,
    mode="blocking",
    backend="transformers",
    # Where there are GPUs, a model this small can share one.
    sidecar={"share": 0.2} if torch.cuda.is_available() else {},
)
arguments = TrainingArguments(
    output_dir=options.output_dir,
    max_steps=options.steps,
    per_device_train_batch_size=1,  # each item is a whole batch
    learning_rate=4e-3,
    adam_beta2=0.98,
    warmup_steps=30,
    lr_scheduler_type="warmup_stable_decay",
    lr_scheduler_kwargs={"num_decay_steps": options.steps // 3},
    logging_steps=options.every,
    save_strategy="no",
    report_to="wandb" if options.wandb else "none",
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
Trainer(
    model=LlamaForCausalLM(config),
    args=arguments,
    train_dataset=Batches(texts, tokenizer),
    data_collator=lambda batches: batches[0],
    processing_class=tokenizer,
    callbacks=[callback],
).train()

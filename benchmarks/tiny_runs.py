"""A two-layer byte model, and three sources of text that come with Python."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

LENGTH, BATCH, RATE, WARM_UP = 96, 8, 4e-3, 50
torch.set_num_threads(1)  # more only wait for one another, at this size


def _text(folder, pattern):
    return b"".join(path.read_bytes() for path in sorted(Path(folder).glob(pattern)))


def _split(text):
    """Every 25th sequence is held out."""
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    rows = rows[: len(rows) // LENGTH * LENGTH].view(-1, LENGTH)
    held_out = torch.arange(len(rows)) % 25 == 0
    return rows[~held_out], rows[held_out][:: int(held_out.sum()) // 48][:48]


SOURCES = {
    "python": _split(_text(sysconfig.get_path("stdlib"), "*.py")),
    "prose": _split("".join(topics.values()).encode()),
    "c": _split(_text(sysconfig.get_path("include"), "**/*.h")),
}


class Run:
    def __init__(self, weights, seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), fused=True)
        self.draw, self.step = np.random.default_rng(seed), 0
        self.shares = np.array([weights[name] for name in SOURCES]) / sum(weights.values())

    def train(self, until, share_of_rate=lambda step: 1):
        texts = [text for text, _ in SOURCES.values()]
        while self.step < until:
            self.step += 1
            rate = RATE * min(1, self.step / WARM_UP) * share_of_rate(self.step)
            self.optimizer.param_groups[0]["lr"] = rate
            chosen = [
                texts[source] for source in self.draw.choice(len(texts), BATCH, p=self.shares)
            ]
            batch = torch.stack([text[self.draw.integers(len(text))] for text in chosen])
            self.model(input_ids=batch, labels=batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def decay(self, until):
        """Linearly, to zero."""
        start = self.step
        self.train(until, lambda step: (until - step) / (until - start))


@torch.no_grad()
def bits_per_byte(model):
    """On each source's held-out text."""
    losses = {name: model(input_ids=rows, labels=rows).loss for name, (_, rows) in SOURCES.items()}
    return {name: float(loss) / np.log(2) for name, loss in losses.items()}

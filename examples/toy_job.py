"""The stand-ins that the examples share: a small model, some text, and a command line."""

import argparse
from pydoc_data.topics import topics

import torch
from omegaconf import OmegaConf
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed

BLOCK = 256


def parse_arguments(description, steps=20, every=10):
    """Returns the job's options, and APTBench settings given as `limit=4 sidecar.devices=[7]`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output-dir", required=True)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--every", type=int, default=every, help="steps between evaluations")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--wandb", action="store_true", help="log to Weights & Biases")
    parser.add_argument("settings", nargs="*", metavar="SETTING=VALUE")
    options = parser.parse_args()
    return options, OmegaConf.to_container(OmegaConf.from_dotlist(options.settings))


def load_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


def build_model(tokenizer, seed=0):
    set_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def build_dataset(tokenizer, text=None, length=BLOCK):
    """The text, or else Python's built-in manual, in blocks of tokens."""
    text = text or "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    blocks = tokens[: len(tokens) // length * length].view(-1, length)
    return [{"input_ids": block, "labels": block} for block in blocks]

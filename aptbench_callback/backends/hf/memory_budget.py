"""Divides the memory budget between the cache of prefixes and one forward pass."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import SidecarSettings

GB = 10**9
_MOST_CACHED = 1 << 19  # tokens; more would take the host's memory and save little
_NODE_BYTES = 500  # of Python objects
_FEWEST_TOKENS = 32


@dataclass(frozen=True)
class Limits:
    cache: int  # tokens in the tree
    wave: int  # new tokens taken on at once, whose requests then generate side by side
    tokens: int  # in a pass,
    scored: int  # those with logits,
    width: int  # the cached tokens that it sees,
    masked: int  # and the pairs that it computes only to mask them
    in_blocks: bool = False  # `masked` then bounds each block of attention, and not the pass


def choose_limits(
    model: Any, bytes_a_token: int, span: int, sidecar: SidecarSettings, in_blocks: bool
) -> Limits:
    """For requests of up to `span` tokens. The default budget grows to hold one of them."""
    token_bytes, width = bytes_a_token + _NODE_BYTES, 2 * span

    def needed(tokens: int) -> int:
        return span * token_bytes + _pass_bytes(model, tokens, width)

    if sidecar.memory_gb is None:
        budget = max(_default_budget(model, sidecar.share), needed(_FEWEST_TOKENS) + GB / 2)
    elif (budget := sidecar.memory_gb * GB) < needed(_FEWEST_TOKENS):
        raise UsageError(
            f"sidecar.memory_gb is {sidecar.memory_gb:g}, but a window of {span:,} tokens takes "
            f"{math.ceil(needed(_FEWEST_TOKENS) / GB * 100) / 100:g} with this model. "
            "Raise it, or lower max_context."
        )
    # A GPU needs larger passes to be busy. A CPU gains nothing beyond a few hundred tokens.
    tokens = 4096 if model.device.type == "cuda" else 768
    while tokens > _FEWEST_TOKENS and needed(tokens) > (needed(0) + budget) / 2:
        tokens //= 2  # so that the pass takes at most half of what is spare
    cache = span + (budget - needed(tokens)) / token_bytes
    return Limits(
        cache=max(span, int(min(cache, _MOST_CACHED))),
        wave=16 * tokens,
        tokens=tokens,
        scored=tokens // 4,
        width=width,
        masked=tokens * tokens // (24 if in_blocks else 4),
        in_blocks=in_blocks,
    )


def _default_budget(model: Any, share: float | None) -> float:
    """In bytes. On a GPU, half of what the weights leave."""
    if model.device.type != "cuda":
        return GB
    free, total = torch.cuda.mem_get_info(model.device)
    allowed = (share or 1) * total - torch.cuda.memory_allocated(model.device)
    return min(free, allowed) / 2


def _pass_bytes(model: Any, tokens: int, width: int) -> int:
    """An estimate from above, at four bytes a number."""
    config = model.config.get_text_config()
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    activations = tokens * (8 * hidden + 3 * inner)
    logits = 2 * (tokens // 4) * config.vocab_size
    keys_and_values = 4 * width * hidden  # of one layer: gathered, then repeated for each head
    mask = 2 * tokens * width
    if config._attn_implementation == "eager":
        mask *= 1 + config.num_attention_heads
    slack = 2  # allocators keep freed blocks
    return 4 * slack * (activations + logits + keys_and_values + mask)

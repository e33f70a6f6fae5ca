"""Divides the memory budget between the cache of prefixes and one forward pass."""

import math
from typing import Any, Literal, NamedTuple

import torch

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import SidecarSettings

GB = 10**9
TILE = 128  # FlexAttention skips squares of this many queries and keys
FLOAT32_ROWS = 256  # of logits at once: a row takes a megabyte with a large vocabulary
_MOST_CACHED = 1 << 19  # tokens; more would save little
# FlexAttention; torch's ordinary attention on a few queries at a time; or the model's own.
Attention = Literal["flex", "blocks", "own"]


class Limits(NamedTuple):
    attention: Attention
    cache: int  # tokens in the tree
    tokens: int  # in a pass
    masked: int  # pairs that a block computes only to mask them
    steps: int  # tokens generated before the host looks for the end of an answer


def choose_limits(
    model: Any, attention: Attention, bytes_a_token: int, span: int, sidecar: SidecarSettings
) -> Limits:
    """For requests of up to `span` tokens. The default budget grows to hold one of them."""

    def needed(tokens: int) -> int:
        return span * bytes_a_token + _pass_bytes(model, attention, tokens, 2 * span)

    on_gpu, fewest = model.device.type == "cuda", TILE if attention == "flex" else 8
    if sidecar.memory_gb is None:
        usual = 0.75 * usable_bytes(model.device, sidecar.share) if on_gpu else GB
        budget = max(usual, needed(fewest) + GB / 2)
    elif (budget := sidecar.memory_gb * GB) < needed(fewest):
        raise UsageError(
            f"sidecar.memory_gb is {sidecar.memory_gb:g}, but a window of {span:,} tokens takes "
            f"{math.ceil(needed(fewest) / GB * 100) / 100:g} with this model. "
            "Raise it, or lower max_context."
        )
    # A GPU needs large passes to be busy. A CPU gains nothing beyond a few hundred tokens.
    tokens = 512 if not on_gpu else 16_384 if attention == "flex" else 4096
    while tokens > fewest and needed(tokens) > (needed(0) + budget) / 2:
        tokens //= 2  # so that the pass takes at most half of what is spare
    cache = int(min(span + (budget - needed(tokens)) / bytes_a_token, _MOST_CACHED))
    # Rounded, so that a little more or less free memory needs no new compilation.
    cache -= cache % max(TILE, 1 << max(0, cache.bit_length() - 5))
    masked = tokens**2 // (8 if attention == "blocks" else 4)
    return Limits(attention, max(span, cache), tokens, masked, 8 if on_gpu else 1)


def usable_bytes(device: Any, share: float | None) -> float:
    """What this process may still take of a GPU."""
    free, total = torch.cuda.mem_get_info(device)
    reserved, held = torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device)
    return min(free + reserved, (share or 1) * total) - held


def _pass_bytes(model: Any, attention: Attention, tokens: int, width: int) -> int:
    """An estimate from above."""
    config, size = model.config.get_text_config(), model.dtype.itemsize
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    numbers = tokens * (10 * hidden + 3 * inner + config.vocab_size)
    if attention != "flex":  # one layer's keys in view, and their mask
        heads = 1 + config.num_attention_heads * (attention == "own")
        numbers += 4 * width * hidden + 2 * tokens * width * heads
    slack = 2  # allocators keep freed blocks, and some models copy their logits
    return slack * size * numbers + 8 * min(tokens, FLOAT32_ROWS) * config.vocab_size

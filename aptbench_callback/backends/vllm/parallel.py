"""How vLLM divides its GPUs: as few as hold the model, and replicas of that on the rest."""

from typing import Any

GPU_SHARE = 0.85  # of a GPU's memory, unless sidecar.share is set
_WORKSPACE_BYTES = 3 << 30  # activations, logits and CUDA graphs
_CACHED_TOKENS = 32_768  # with a smaller cache, too few requests run side by side


def cache_bytes(config: Any, tokens: int, itemsize: int, gpus: int = 1) -> int:
    """On each of `gpus`. Too high for sliding windows and recurrent layers, which hold less."""
    text = config.get_text_config()
    heads, kv_heads = _heads(config)
    if latent := getattr(text, "kv_lora_rank", None):  # which every GPU holds whole
        width = latent + text.qk_rope_head_dim
    else:
        head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
        width = 2 * max(1, kv_heads // gpus) * head_size
    return tokens * text.num_hidden_layers * width * itemsize


def valid_sizes(config: Any, gpus: int) -> list[int]:
    """The tensor-parallel sizes, up to `gpus`, that vLLM accepts for this model's heads."""
    heads, kv_heads = _heads(config)
    sizes = range(1, gpus + 1)
    return [n for n in sizes if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]


def tensor_parallel_size(
    config: Any, weight_bytes: int, max_context: int, itemsize: int, gpu_bytes: float, gpus: int
) -> int | None:
    """The fewest of `gpus` that hold the weights and a cache, or None if all of them do not."""
    for size in valid_sizes(config, gpus):
        cache = cache_bytes(config, max(max_context, _CACHED_TOKENS), itemsize, size)
        if weight_bytes / size + cache + _WORKSPACE_BYTES <= GPU_SHARE * gpu_bytes:
            return size
    return None


def _heads(config: Any) -> tuple[int, int]:
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", None) or 1
    return heads, getattr(text, "num_key_value_heads", None) or heads

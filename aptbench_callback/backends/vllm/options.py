"""The flags of `vllm serve`: as few GPUs as hold the model, and replicas of that on the rest."""

import math
import re
from typing import Any

import torch

from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.model_config import count_parameters

EXTENSION = "aptbench_worker_extension"
MAX_LOGPROBS = 128
MAX_SEQUENCES = 256  # on each replica
# vLLM will not start unless its cache holds a recurrent state for each sequence.
_MAX_RECURRENT_SEQUENCES = 64
_RECURRENT = re.compile("mamba|ssm|linear_(attn|conv)|conv_(kernel|L_cache)")
_GPU_SHARE = 0.85  # of a GPU's memory, unless sidecar.share is set
_WORKSPACE_BYTES = 3 << 30  # activations, logits and CUDA graphs
_CACHED_TOKENS = 32_768  # with a smaller cache, too few requests run side by side


def serve_options(
    settings: Settings, runtime: Runtime, config: Any, max_context: int
) -> dict[str, Any]:
    sidecar, itemsize = settings.sidecar, getattr(torch, runtime.dtype).itemsize
    given = {k.lstrip("-").replace("_", "-"): v for k, v in (sidecar.vllm_args or {}).items()}
    options: dict[str, Any] = {
        "dtype": runtime.dtype,
        "max-model-len": max_context + settings.scores_after_full_context,  # counted, never read
        "generation-config": "vllm",  # the checkpoint's could add sampling or penalties
        "skip-tokenizer-init": True,
        "language-model-only": True,
        "enable-scale-out": True,
        "enable-prompt-tokens-details": True,
        "disable-uvicorn-access-log": True,
        "max-logprobs": MAX_LOGPROBS,
        "trust-remote-code": settings.trust_remote_code or None,
    }
    if runtime.gpus:
        options["gpu-memory-utilization"] = sidecar.share or _GPU_SHARE
        options["enable-sleep-mode"] = bool(sidecar.share) or None
        recurrent = any(map(_RECURRENT.search, vars(config.get_text_config())))
        options["max-num-seqs"] = _MAX_RECURRENT_SEQUENCES if recurrent else MAX_SEQUENCES
        options |= _parallel_sizes(settings, runtime, config, max_context, given)
    else:
        cache = max(1 << 30, _cache_bytes(config, 2 * max_context, itemsize))
        options |= {"enforce-eager": True, "block-size": 32, "kv-cache-memory-bytes": cache}
    if sidecar.memory_gb:  # vLLM's figure is for each GPU
        options["kv-cache-memory-bytes"] = int(sidecar.memory_gb * 1e9 / max(1, runtime.gpus))
    ours = {
        "load-format": "dummy",
        "worker-extension-cls": f"{EXTENSION}.Extension",
        "weight-transfer-config": {"backend": "aptbench"},
    }
    return {name: value for name, value in (options | given | ours).items() if value is not None}


def _parallel_sizes(
    settings: Settings, runtime: Runtime, config: Any, max_context: int, given: dict[str, Any]
) -> dict[str, int]:
    """Fills in the sizes that `sidecar.vllm_args` leaves open."""
    stages, nodes = (int(given.get(name) or 1) for name in ("pipeline-parallel-size", "nnodes"))
    gpus = max(1, runtime.gpus * nodes // stages // int(given.get("data-parallel-size") or 1))
    size = given.get("tensor-parallel-size")
    if not size and gpus > 1 and nodes == 1 and runtime.gpu_bytes:
        itemsize = getattr(torch, runtime.dtype).itemsize
        weights = count_parameters(config, settings.trust_remote_code) * itemsize // stages
        memory = runtime.gpu_bytes * (settings.sidecar.share or _GPU_SHARE) / _GPU_SHARE
        size = tensor_parallel_size(config, weights, max_context, itemsize, memory, gpus)
    size = int(size or _valid_sizes(config, gpus)[-1])
    replicas = int(given.get("data-parallel-size") or (max(1, gpus // size) if nodes == 1 else 1))
    # vLLM divides a mixture's experts among the replicas too, and not every count divides them.
    text = config.get_text_config()
    if any(name.endswith("_experts") and value for name, value in vars(text).items()):
        replicas = 1 << int(math.log2(replicas))
    if idle := max(0, runtime.gpus * nodes - size * stages * replicas):
        logger.warning(f"{idle} of the sidecar's GPUs stay idle: a replica takes {size * stages}.")
    return {"tensor-parallel-size": size, "data-parallel-size": replicas}


def _cache_bytes(config: Any, tokens: int, itemsize: int, gpus: int = 1) -> int:
    """On each of `gpus`. Too high for sliding windows and recurrent layers, which hold less."""
    text = config.get_text_config()
    heads, kv_heads = _heads(config)
    if latent := getattr(text, "kv_lora_rank", None):  # which every GPU holds whole
        width = latent + text.qk_rope_head_dim
    else:
        head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
        width = 2 * max(1, kv_heads // gpus) * head_size
    return tokens * text.num_hidden_layers * width * itemsize


def _valid_sizes(config: Any, gpus: int) -> list[int]:
    """The tensor-parallel sizes, up to `gpus`, that vLLM accepts for this model's heads."""
    heads, kv_heads = _heads(config)
    sizes = range(1, gpus + 1)
    return [n for n in sizes if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]


def tensor_parallel_size(
    config: Any, weight_bytes: int, max_context: int, itemsize: int, gpu_bytes: float, gpus: int
) -> int | None:
    """The fewest of `gpus` that hold the weights and a cache, or None if all of them do not."""
    for size in _valid_sizes(config, gpus):
        cache = _cache_bytes(config, max(max_context, _CACHED_TOKENS), itemsize, size)
        if weight_bytes / size + cache + _WORKSPACE_BYTES <= _GPU_SHARE * gpu_bytes:
            return size
    return None


def _heads(config: Any) -> tuple[int, int]:
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", None) or 1
    return heads, getattr(text, "num_key_value_heads", None) or heads

"""A tiny model of each family that people pre-train, with the settings that training gives it."""

from functools import cache

from support import SMOLLM, tiny_tokenizer

WINDOW = 512
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": WINDOW,
    "initializer_range": 0.2,  # far from uniform, so that a wrong weight shows in the scores
    "use_cache": False,  # as gradient checkpointing leaves it
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "output_router_logits": True}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# Trained at a quarter of the window, and max_position_embeddings left as it was.
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": WINDOW // 4}
_LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}

# By family: its model type, and the settings of its language model.
FAMILIES = {
    "llama": ("llama", _GROUPED | {"attention_dropout": 0.1, "tie_word_embeddings": True}),
    "llama-yarn": (
        "llama",
        _GROUPED | {"max_position_embeddings": WINDOW // 4, "rope_parameters": _ROPE | _YARN},
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", _GROUPED),
    "qwen3.5-vision": (
        "qwen3_5",
        _GROUPED
        | {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}},
    ),
    "gemma3-vision": ("gemma3", _GROUPED | _LAYER_TYPES | {"query_pre_attn_scalar": 32}),
    "olmo2": ("olmo2", {"num_key_value_heads": 2}),
    "olmo3": ("olmo3", _LAYER_TYPES | {"num_key_value_heads": 2}),
    "gpt-neox": ("gpt_neox", {"hidden_dropout": 0.1}),
    "deepseek-moe": (
        "deepseek_v3",
        _ROUTED
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 512}
        | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    ),
    "qwen-moe": ("qwen3_moe", _GROUPED | _ROUTED | {"num_experts": 4}),
    "mamba-hybrid": (
        "bamba",
        {"num_key_value_heads": 1, "attn_layer_indices": [1], "mamba_chunk_size": 32}
        | {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16},
    ),
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_VISION = {
    "qwen3_5": _TOWER
    | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16},
    "gemma3": _TOWER
    | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2},
}


@cache
def family_tokenizer(family):
    """A real one where its vocabulary or its class matters, which takes the hub."""
    from transformers import AutoTokenizer

    # SmolLM2 has hundreds of stop tokens. AutoTokenizer reloads GPT-2's as Qwen2's.
    name = {"llama": SMOLLM, "qwen2": "openai-community/gpt2"}.get(family)
    return AutoTokenizer.from_pretrained(name) if name else tiny_tokenizer("bos")


def family_model(family, seed=0, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    (kind, own), tokenizer = FAMILIES[family], family_tokenizer(family)
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    text = _SIZES | tokens | {"vocab_size": len(tokenizer)} | own | changes
    torch.manual_seed(seed)
    if kind in _VISION:
        config = AutoConfig.for_model(
            kind, text_config=text, vision_config=_VISION[kind], initializer_range=0.2
        )
        return AutoModelForImageTextToText.from_config(config)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text))
    for name, buffer in model.named_buffers():
        if "correction_bias" in name:  # a weight that is no parameter, and must stay float32
            buffer.normal_(std=0.1)
    return model


def save_family(folder, family, seed=0, **changes):
    family_model(family, seed, **changes).save_pretrained(folder)
    family_tokenizer(family).save_pretrained(folder)
    return folder

"""A model's config, and what follows from it alone: its context length and its tensors."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers import __version__ as transformers_version

from aptbench_callback.base.errors import UsageError, first_line
from aptbench_callback.base.log import warn_once

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length")
_ROPE_NAMES = ("rope_theta", "partial_rotary_factor")
# These change during a run, as when Trainer saves.
_COSMETIC = {"dtype", "torch_dtype", "use_cache", "transformers_version", "_name_or_path"}
# Training may set these otherwise. They change what a forward pass returns, and no logit.
_SCORING_CONFIG = {
    "output_router_logits": False,
    "output_hidden_states": False,
    "output_attentions": False,
    "return_dict": True,
    "use_cache": True,
}


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    if not (folder / "config.json").is_file():
        raise UsageError(f"{folder} holds no config.json.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot load the model's config: {first_line(error)} "
            "A model with its own code needs trust_remote_code."
        ) from error
    _check_rope(config, folder / "config.json")
    return config


def _check_rope(config: Any, path: Path) -> None:
    """A file can give these in several places. transformers takes one, and drops the others."""
    written, text = json.loads(path.read_bytes()), config.get_text_config()
    if text is not config:
        written = written.get("text_config") or written
    # Version 4 has them as attributes, and never reads rope_parameters.
    taken = vars(text)
    if not transformers_version.startswith("4."):
        taken = taken.get("rope_parameters") or {}
    if taken.get("rope_type", "default") != "default" and taken.get("rope_theta") is None:
        raise UsageError(
            f"The config's rope_parameters, {taken}, have lost their rope_theta. Give it beside "
            "the scaling, before the model is built."
        )
    for name in taken.keys() & _ROPE_NAMES:
        used = f"transformers {transformers_version} takes {taken[name]}"
        if (trained := (written.get("rope_parameters") or {}).get(name)) not in (None, taken[name]):
            raise UsageError(
                f"{path} gives {name} as {trained} in rope_parameters, but {used}, so another "
                f"model would be scored. Give the same {name} at the top level too."
            )
        if written.get(name) not in (None, taken[name]):
            warn_once(f"{path} gives {name} as {written[name]} at the top level, but {used}.")


def model_context(config: Any) -> int | None:
    """The context length. YaRN extends it, whether or not the config's length was raised too."""
    text = config.get_text_config()
    max_context = next(
        (size for name in _CONTEXT_NAMES if (size := getattr(text, name, None))), None
    )
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    rope = rope.get("full_attention") or rope  # some models scale each kind of layer apart
    if max_context and rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
        original = rope.get("original_max_position_embeddings") or max_context
        return max(max_context, int(original * rope["factor"]))
    return max_context


def skeletons(config: Any, trust_remote_code: bool, **changes: Any) -> Iterator[Any]:
    """The models that a config can describe, set up for scoring, with no memory behind them.

    A config with a vision tower describes two: the whole model, and its language model alone.
    """
    kinds = [AutoModelForCausalLM]
    if config.get_text_config() is not config:
        kinds.insert(0, AutoModelForImageTextToText)
    errors = []
    for kind in kinds:
        own = copy.deepcopy(config)
        for part in (own, own.get_text_config()):
            part.update({k: v for k, v in (_SCORING_CONFIG | changes).items() if hasattr(part, k)})
        try:
            with torch.device("meta"):
                model = kind.from_config(own, trust_remote_code=trust_remote_code)
        except (ValueError, ImportError) as error:
            errors.append(error)
            continue
        model.config.architectures = [type(model).__name__]
        yield model
    if len(errors) == len(kinds):
        raise UsageError(f"The config is of no causal language model: {first_line(errors[-1])}")


def essentials(config: Any) -> dict[str, Any]:
    """Equal for two saves of one model."""
    entries = config if isinstance(config, dict) else config.to_dict()
    kept = ((key, value) for key, value in entries.items() if key not in _COSMETIC)
    return {key: essentials(value) if isinstance(value, dict) else value for key, value in kept}


def count_parameters(config: Any, trust_remote_code: bool) -> int:
    return sum(p.numel() for p in next(skeletons(config, trust_remote_code)).parameters())

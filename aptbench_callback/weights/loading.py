"""Finds a checkpoint's files, and loads its config and tokenizer, or says why it cannot."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from aptbench_callback.base.errors import UsageError
from aptbench_callback.store.versioned import Stored

_WINDOW_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.py"]
_INDEX = "model.safetensors.index.json"
_SAMPLE = "aptbench_tokenizer_sample.json"
# Training may set these otherwise. They change what a forward pass returns, and no logit.
_SCORING_CONFIG = {
    "output_router_logits": False,
    "output_hidden_states": False,
    "output_attentions": False,
    "return_dict": True,
    "use_cache": True,
}
# Text on which tokenizers with the same vocabulary differ.
_SAMPLE_TEXTS = (
    "Serve the 2024 report on port 8080.\nI'LL go; it's 3.14159 , isn't it ?",
    " def f(x):\r\n\treturn {'a': x[-1]}  # (A)\n\n\n    pip install -U tool==1.10  ",
    "caf\u00e9 cafe\u0301 \ufb01n \uff21 \u4f60\u597d \u041c\u0438\u0440 \U0001f680\u00a0]\n",
)


def locate(model: str, *, weights: bool) -> Path:
    """The folder of a checkpoint, or of a hub model, which is downloaded."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise UsageError(f"{model} is not a folder.")
        try:
            patterns = _SMALL_FILES + ["*.safetensors"] * weights
            folder = Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # the hub's client raises many kinds
            raise UsageError(
                f"{model} is no folder, and could not be had from the hub: {_first_line(error)}"
            ) from error
    return folder.absolute()


def weight_files(folder: Path) -> list[Path]:
    """Refuses a folder where libraries would disagree on which files are the weights."""
    single, index = folder / "model.safetensors", folder / _INDEX
    shards = sorted(folder.glob("model-*-of-*.safetensors"))
    if index.exists():
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            files = [folder / name for name in sorted(names)]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{index} is damaged: {error!r}.") from error
    elif single.exists() or shards:
        files = shards or [single]
    else:
        raise UsageError(_why_no_weights(folder))
    if single.exists() and files != [single]:
        other = index if index.exists() else files[0]
        raise UsageError(
            f"{folder} holds both model.safetensors and {other.name}, so it is ambiguous which "
            "are the weights. Delete the files of the older save."
        )
    if shards and not index.exists():
        raise UsageError(f"{folder} is not whole: it has {shards[0].name}, but no {_INDEX}.")
    if absent := [file.name for file in files if not file.is_file()]:
        raise UsageError(f"{folder} is not whole: {_INDEX} names {absent[0]}, which is missing.")
    if (folder / "adapter_config.json").exists():
        raise UsageError(
            f"{folder} holds both a model and an adapter, so it is ambiguous which to score. "
            "Merge the adapter with merge_and_unload(), or move it away."
        )
    return files


def _why_no_weights(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        return f"{folder} holds only an adapter. Merge it with merge_and_unload(), and save that."
    if others := sorted(folder.glob("*.safetensors")):
        return (
            f"{folder} holds {others[0].name}, but no model.safetensors. Rename it if it is the "
            "whole model in Hugging Face format."
        )
    return (
        f"{folder} holds no model.safetensors. Pickled weights (.bin) are not read: "
        "save the model with save_pretrained."
    )


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    if not (folder / "config.json").is_file():
        raise UsageError(f"{folder} holds no config.json.")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot load the model's config: {_first_line(error)} "
            "A model with its own code needs trust_remote_code."
        ) from error


def model_window(config: Any) -> int | None:
    """The context length. YaRN extends it, whether or not the config's length was raised too."""
    text = config.get_text_config()
    window = next((size for name in _WINDOW_NAMES if (size := getattr(text, name, None))), None)
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    rope = rope.get("full_attention") or rope  # some models scale each kind of layer apart
    if window and rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
        original = rope.get("original_max_position_embeddings") or window
        return max(window, int(original * rope["factor"]))
    return window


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
        raise UsageError(f"The config is of no causal language model: {_first_line(errors[-1])}")


def count_parameters(config: Any, trust_remote_code: bool) -> int:
    return sum(p.numel() for p in next(skeletons(config, trust_remote_code)).parameters())


class TokenizerSample(Stored):
    """How the Trainer's tokenizer encodes a few texts. The one that is loaded must do the same."""

    eos: int | None
    encoded: list[list[int]]
    decoded: list[str]

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenizerSample":
        # Once tokenizers has used its threads, it turns them off in the data loader's workers.
        name = "TOKENIZERS_PARALLELISM"
        usual, os.environ[name] = os.environ.get(name), "false"
        try:
            encoded = [tokenizer.encode(text, verbose=False) for text in _SAMPLE_TEXTS]
        finally:
            if usual is None:
                del os.environ[name]
            else:
                os.environ[name] = usual
        decoded = [tokenizer.decode(ids, skip_special_tokens=True) for ids in encoded]
        return cls(eos=tokenizer.eos_token_id, encoded=encoded, decoded=decoded)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    # A copy, since encoding resets a tokenizer's padding and truncation.
    TokenizerSample.of(copy.deepcopy(tokenizer)).write(folder / _SAMPLE)


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("tokenizer*", "vocab*"))


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    remedy = "Name a folder or hub model that has it with --tokenizer."
    if not has_tokenizer(folder):
        raise UsageError(f"{folder} holds no tokenizer. {remedy}")
    sample = TokenizerSample.read(folder / _SAMPLE) if (folder / _SAMPLE).is_file() else None
    try:
        for tokenizer in _tokenizers(folder, trust_remote_code):
            if sample is None or TokenizerSample.of(tokenizer) == sample:
                return tokenizer
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the tokenizer: {_first_line(error)} {remedy}") from error
    raise UsageError(
        "tokenizer: once saved and loaded, it encodes text differently, so the scores would be "
        "wrong. If its class is your own, call register_for_auto_class() on it and set "
        "trust_remote_code. If it samples (BPE dropout), pass a tokenizer= that does not."
    )


def _tokenizers(folder: Path, trust_remote_code: bool) -> Iterator[Any]:
    """The ways to load it, the most faithful first.

    AutoTokenizer may choose a class by the model's config, and a class of transformers 5 keeps only
    the vocabulary of tokenizer.json. The plain class runs that file as it is.
    """
    saved = {}
    with suppress(FileNotFoundError):
        saved = json.loads((folder / "tokenizer_config.json").read_bytes())
    plain = (folder / "tokenizer.json").is_file() and "auto_map" not in saved
    if plain and saved.get("backend") == "tokenizers":  # transformers 5 saved just what it ran
        yield PreTrainedTokenizerFast.from_pretrained(folder)
    chosen = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    name = type(chosen).__name__
    swapped = (saved.get("tokenizer_class") or name).removesuffix("Fast") != name.removesuffix(
        "Fast"
    )
    if plain and swapped and isinstance(chosen, PreTrainedTokenizerFast):
        yield PreTrainedTokenizerFast.from_pretrained(folder)
    yield chosen


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

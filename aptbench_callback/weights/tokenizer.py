"""Saves and loads a tokenizer so that it encodes as the Trainer's does."""

import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate.utils import patch_environment
from transformers import (
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from aptbench_callback.base.errors import UsageError, first_line
from aptbench_callback.base.files import Stored

TOKENIZER_MARKS = ("tokenizer*", "vocab*")
TOKENIZER_FILES = (
    *TOKENIZER_MARKS,
    *("*token*.json", "tekken.json", "merges.txt", "chat_template.*"),
    *("*.model", "*.tiktoken", "*.codes", "*.py"),
)
_SAMPLE = "aptbench_tokenizer_sample.json"
# Text on which tokenizers with the same vocabulary differ.
_SAMPLE_TEXTS = (
    "Serve the 2024 report on port 8080.\nI'LL go; it's 3.14159 , isn't it ?",
    " def f(x):\r\n\treturn {'a': x[-1]}  # (A)\n\n\n    pip install -U tool==1.10  ",
    "caf\u00e9 cafe\u0301 \ufb01n \uff21 \u4f60\u597d \u041c\u0438\u0440 \U0001f680\u00a0]\n",
)


class TokenizerSample(Stored):
    """How the Trainer's tokenizer encodes a few texts. The one that is loaded must do the same."""

    eos: int | None
    encoded: list[list[int]]
    decoded: list[str]

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenizerSample":
        # Once tokenizers has used its threads, it turns them off in the data loader's workers.
        with patch_environment(tokenizers_parallelism="false"):
            encoded = [tokenizer.encode(text, verbose=False) for text in _SAMPLE_TEXTS]
        decoded = [tokenizer.decode(ids, skip_special_tokens=True) for ids in encoded]
        return cls(eos=tokenizer.eos_token_id, encoded=encoded, decoded=decoded)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    # A copy, since encoding resets a tokenizer's padding and truncation.
    TokenizerSample.of(copy.deepcopy(tokenizer)).write(folder / _SAMPLE)


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in TOKENIZER_MARKS)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    remedy = "Name a folder or hub model that has it with --tokenizer."
    if not has_tokenizer(folder):
        raise UsageError(f"{folder} holds no tokenizer. {remedy}")
    sample = TokenizerSample.read(folder / _SAMPLE) if (folder / _SAMPLE).is_file() else None
    try:
        for tokenizer in _tokenizers(folder, trust_remote_code):
            if sample is None or TokenizerSample.of(tokenizer) == sample:
                return tokenizer
    except Exception as error:  # a damaged file can make transformers raise anything
        raise UsageError(f"Cannot load the tokenizer: {first_line(error)} {remedy}") from error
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
    name = type(chosen).__name__.removesuffix("Fast")
    swapped = (saved.get("tokenizer_class") or name).removesuffix("Fast") != name
    if plain and swapped and isinstance(chosen, PreTrainedTokenizerFast):
        yield PreTrainedTokenizerFast.from_pretrained(folder)
    yield chosen

"""Loads models, tokenizers and configs with transformers, and says clearly when it cannot."""

import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from aptbench_callback.base.errors import EvaluationError, UsageError

_WINDOW_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.py"]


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


def require_weights(folder: Path) -> None:
    if any(folder.glob("model*.safetensors")):
        return
    if any(folder.glob("global_step*")) or (folder / "zero_to_fp32.py").exists():
        script, source = shlex.quote(str(folder / "zero_to_fp32.py")), shlex.quote(str(folder))
        raise UsageError(
            f"{folder} holds DeepSpeed shards and no whole model. Convert it with "
            f"`python {script} {source} {source} --safe_serialization`, and put the model's "
            "config.json beside the result."
        )
    if inside := sorted(path.parent.name for path in folder.glob("*/config.json")):
        raise UsageError(
            f"{folder} holds checkpoints, such as {inside[-1]}. Name one of them, or score them "
            "all with `aptbench watch --once`."
        )
    raise UsageError(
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


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    remedy = "Name a folder or hub model that has it with --tokenizer."
    if not any(any(folder.glob(name)) for name in ("tokenizer*", "vocab*")):
        raise UsageError(f"{folder} holds no tokenizer. {remedy}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the tokenizer: {_first_line(error)} {remedy}") from error


def model_window(config: Any) -> int | None:
    text = config.get_text_config()
    return next((window for name in _WINDOW_NAMES if (window := getattr(text, name, None))), None)


def load_model(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        trust_remote_code=trust_remote_code,
        use_safetensors=True,
        output_loading_info=True,
        **options,
    )
    # transformers fills a missing tensor with random numbers, and only warns.
    if missing := sorted(report["missing_keys"]):
        raise EvaluationError(f"The checkpoint lacks {len(missing)} tensors, such as {missing[0]}.")
    return model.eval()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

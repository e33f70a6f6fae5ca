"""Finds a Hugging Face folder and its weight files, or says why it cannot."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download

from aptbench_callback.base.errors import UsageError, first_line

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.py"]
_INDEX = "model.safetensors.index.json"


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
                f"{model} is no folder, and could not be had from the hub: {first_line(error)}"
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

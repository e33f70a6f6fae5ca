"""Finds a Hugging Face folder and its weight files, or says why it cannot."""

import json
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import snapshot_download

from aptbench_callback.base.errors import UsageError, first_line
from aptbench_callback.base.files import list_names
from aptbench_callback.weights.checkpoint_sources import Location

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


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
    return [folder / name for name in weight_names(folder, list_names(folder))]


def weight_names(folder: Path | Location, names: Collection[str]) -> list[str]:
    """Refuses a folder where libraries would disagree on which files are the weights."""
    shards = sorted(name for name in names if fnmatchcase(name, "model-*-of-*.safetensors"))
    has_adapter = "adapter_config.json" in names
    if _INDEX in names:
        try:
            files = sorted({*json.loads((folder / _INDEX).read_bytes())["weight_map"].values()})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{folder / _INDEX} is damaged: {error!r}.") from error
    elif _SINGLE in names or shards:
        files = shards or [_SINGLE]
    elif has_adapter:
        raise UsageError(
            f"{folder} holds only an adapter. Merge it with merge_and_unload(), and save that."
        )
    else:
        raise UsageError(f"{folder} holds no {_SINGLE}.")
    if _SINGLE in names and files != [_SINGLE]:
        raise UsageError(
            f"{folder} holds both {_SINGLE} and {_INDEX if _INDEX in names else files[0]}, so it "
            "is ambiguous which are the weights. Delete the files of the older save."
        )
    if shards and _INDEX not in names:
        raise UsageError(f"{folder} is not whole: it has {shards[0]}, but no {_INDEX}.")
    if absent := [name for name in files if name not in names]:
        raise UsageError(f"{folder} is not whole: {_INDEX} names {absent[0]}, which is missing.")
    if has_adapter:
        raise UsageError(
            f"{folder} holds both a model and an adapter, so it is ambiguous which to score. "
            "Merge the adapter with merge_and_unload(), or move it away."
        )
    return files

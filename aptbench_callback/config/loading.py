"""Builds `Settings` from a preset, a YAML file or a mapping, and overrides."""

import difflib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import read_text, read_yaml, shipped
from aptbench_callback.config.settings import FIT_WINDOW, Settings, validate, walk

FORMAT = 1
Config = str | os.PathLike[str] | Mapping[str, Any] | None

_DEFINITIONS = {name: definition for name, definition, _ in walk(Settings())}
_GROUPS = {name.rpartition(".")[0] for name in _DEFINITIONS} - {""}


def load_settings(*layers: Config) -> Settings:
    """Later layers override earlier ones."""
    merged = OmegaConf.structured(Settings)
    try:
        for layer in layers:
            _apply(merged, layer)
        settings = cast(Settings, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise UsageError(_cause(error)) from error
    validate(settings)
    _make_paths_absolute(settings)
    return settings


def choose_window(settings: Settings, model_window: int | None, kept: int | None = None) -> int:
    """`kept` is the window of the run so far, which a longer model context must not change."""
    if settings.max_context:
        if model_window and settings.max_context > model_window:
            raise UsageError(
                f"max_context is {settings.max_context:,}, but the model's window is "
                f"{model_window:,} tokens. Lower it, or leave it out."
            )
        return settings.max_context
    if kept:
        return min(kept, model_window or kept)
    if settings.protocol == "fit":
        return min(model_window or FIT_WINDOW, FIT_WINDOW)
    if model_window is None:
        raise UsageError("The model's config names no window. Set max_context.")
    return model_window


def _apply(merged: DictConfig, layer: Config) -> None:
    values = _read(layer)
    try:
        for name, value in _flatten(values):
            OmegaConf.update(merged, name, _as_typed(name, value), merge=False)
    except (UsageError, OmegaConfBaseException) as error:
        cause = _cause(error)
        raise UsageError(_place(layer, cause.split()[0].rstrip(":")) + cause) from error


def _cause(error: Exception) -> str:
    if not isinstance(error, OmegaConfBaseException):
        return str(error)
    if "is not Optional" in (first_line := str(error).splitlines()[0]):
        return f"{error.full_key} is empty. Leave it out to get the default."
    return f"{error.full_key}: {first_line}"


def _place(layer: Config, setting: str) -> str:
    """The file and line of a setting, where the layer is a user's file."""
    if not isinstance(layer, str | os.PathLike) or not (path := Path(layer).expanduser()).is_file():
        return ""
    key = re.compile(rf"\b{re.escape(setting.rpartition('.')[2])}\W*:")
    lines = read_text(path, limit_mib=1).lower().replace("-", "_").split("\n")
    found = (n for n, line in enumerate(lines, start=1) if key.search(line.partition("#")[0]))
    return f"{path}, line {number}: " if (number := next(found, None)) else f"{path}: "


def _read(config: Config) -> Mapping[str, Any]:
    if config is None or isinstance(config, Mapping):
        return config or {}
    if not isinstance(config, str | os.PathLike):
        raise UsageError(f"config must be a preset's name, a YAML path or a mapping: {config!r}.")
    presets = {path.stem: path for path in sorted(shipped("configs").glob("*.yaml"))}
    path = presets.get(str(config), Path(config).expanduser())
    if not path.is_file():
        raise UsageError(f"config: {config} is no file, and no preset ({', '.join(presets)}).")
    content = read_yaml(path)
    if str(content.pop("format", FORMAT)) != str(FORMAT):
        raise UsageError(f"{path} is not in format {FORMAT}. Upgrade aptbench-callback.")
    return content


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = prefix + str(key).strip().lower().replace("-", "_")
        if name in _DEFINITIONS:
            yield name, value
        elif name not in _GROUPS:
            near = difflib.get_close_matches(name, [*_DEFINITIONS, *_GROUPS], n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise UsageError(f"{name} is not a setting.{hint}")
        elif isinstance(value, Mapping | None):
            yield from _flatten(value or {}, f"{name}.")
        else:
            raise UsageError(f"{name} must be a mapping of settings, not {value!r}.")


def _as_typed(name: str, value: Any) -> Any:
    """Accepts what people write: a path object, 1e9, one task for a list, "6,7", "Blocking"."""
    definition = _DEFINITIONS[name]
    if isinstance(value, DictConfig | ListConfig):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if definition.type == int | None and re.fullmatch(r"\d+\.?\d*[eE]\+?\d\d?", str(value)):
        value = float(value)
    if name == "sidecar.vllm_args" and not isinstance(value, Mapping | None):
        raise UsageError(f"{name} must be a mapping, such as '{{max_num_seqs: 64}}'.")
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if "choices" in definition.metadata and isinstance(value, str):
        return value.strip().lower()
    if definition.type in (list[int] | None, list[str] | None) and value is not None:
        entries = value if isinstance(value, list | tuple | range) else [value]
        return [part.strip() for entry in entries for part in str(entry).split(",") if part.strip()]
    return value


def _make_paths_absolute(settings: Settings) -> None:
    """Stored settings are read again from other working folders."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())  # not resolved: a venv's python is a link

    if settings.items not in ("official", "builtin", "none"):
        settings.items = absolute(settings.items)
    settings.control = settings.control and absolute(settings.control)
    settings.baseline = settings.baseline and absolute(settings.baseline)
    settings.exclude = settings.exclude and absolute(settings.exclude)
    settings.output_dir = settings.output_dir and absolute(settings.output_dir)
    if python := settings.sidecar.python:
        settings.sidecar.python = absolute(shutil.which(python) or python)

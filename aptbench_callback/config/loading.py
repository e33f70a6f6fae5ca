"""Builds `Settings` from a preset, a YAML file or a mapping, and overrides."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from aptbench_callback.base.errors import UsageError, did_you_mean, first_line
from aptbench_callback.base.files import read_text, read_yaml, shipped
from aptbench_callback.config.settings import FIT_CONTEXT, Settings, walk

FORMAT = 1
Config = str | os.PathLike[str] | Mapping[str, Any] | None

_DEFAULTS = {name: field.default for name, field in walk()}
_GROUPS = {name.rpartition(".")[0] for name in _DEFAULTS} - {""}


def load_settings(*layers: Config) -> Settings:
    """Later layers override earlier ones."""
    values: dict[str, Any] = {}
    origins: dict[str, Config] = {}
    for layer in layers:
        for name, value in _flatten(_read(layer), layer):
            values[name], origins[name] = value, layer
    try:
        return Settings.model_validate(_nest(_interpolate(values)))
    except OmegaConfBaseException as error:
        name = error.full_key or ""
        cause = f"{name}: {first_line(error)}"
    except ValidationError as error:
        name, cause = _explain(error)
    raise UsageError(_place(origins.get(name), name) + cause)


def choose_context(settings: Settings, model_context: int | None, kept: int | None = None) -> int:
    """`kept` is the window of the run so far, which a longer model context must not change."""
    if settings.max_context:
        if model_context and settings.max_context > model_context:
            raise UsageError(
                f"max_context is {settings.max_context:,}, but the model's window is "
                f"{model_context:,} tokens. Lower it, or leave it out."
            )
        return settings.max_context
    if kept:
        return min(kept, model_context or kept)
    if settings.protocol == "fit":
        return min(model_context or FIT_CONTEXT, FIT_CONTEXT)
    if model_context is None:
        raise UsageError("The model's config names no window. Set max_context.")
    return model_context


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in values.items():
        group, _, own = name.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[own] = value
    return nested


def _interpolate(values: dict[str, Any]) -> dict[str, Any]:
    if "${" not in str(values):
        return values
    config = OmegaConf.create(_nest(_DEFAULTS | values), flags={"allow_objects": True})
    return {name: _plain(OmegaConf.select(config, name)) for name in values}


def _plain(value: Any) -> Any:
    is_config = isinstance(value, DictConfig | ListConfig)
    return OmegaConf.to_container(value, resolve=True) if is_config else value


def _explain(error: ValidationError) -> tuple[str, str]:
    """The first wrong setting, and what is wrong with it."""
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"])) + "."
    name = next((name for name in _DEFAULTS if where.startswith(name + ".")), "")
    message = first["msg"].removeprefix("Value error, ")
    if not name:  # a rule about several settings, whose message names them
        return message.split()[0], message
    if first["input"] is None or first["type"].endswith("too_short"):
        return name, f"{name} is empty. Leave it out to get the default."
    if first["type"] == "value_error":
        return name, f"{name} {message}."
    wanted = message.removeprefix("Input ").partition(", unable")[0]
    return name, f"{name} {wanted}, not {first['input']!r:.80}."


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
    content = read_yaml(path, typed=("vllm_args", "extensions"))
    if str(content.pop("format", FORMAT)) != str(FORMAT):
        raise UsageError(f"{path} is not in format {FORMAT}. Upgrade aptbench-callback.")
    return content


def _flatten(
    values: Mapping[str, Any], layer: Config, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = prefix + str(key).strip().lower().replace("-", "_")
        if name in _DEFAULTS:
            yield name, _plain(value)
        elif name not in _GROUPS:
            hint = did_you_mean(name, [*_DEFAULTS, *_GROUPS])
            raise UsageError(f"{_place(layer, name)}{name} is not a setting.{hint}")
        elif isinstance(value, Mapping | None):
            yield from _flatten(value or {}, layer, f"{name}.")
        else:
            raise UsageError(f"{_place(layer, name)}{name} must be a mapping, not {value!r}.")

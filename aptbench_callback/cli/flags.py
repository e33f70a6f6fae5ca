"""Gives a command one flag for each setting in some scopes."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
import yaml
from pydantic.fields import FieldInfo

from aptbench_callback.config.settings import in_scopes

Command = Callable[..., None]
Layers = list[Any]  # what `load_settings` takes
Run = Annotated[Path, typer.Argument(help="A run folder.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON Lines and nothing else.")]
Tokenizer = Annotated[
    str | None, typer.Option(help="A folder or hub model, where the checkpoint has no tokenizer.")
]
_ConfigFlag = Annotated[str | None, typer.Option(help="A preset's name, or a YAML file.")]


def with_settings(*scopes: str, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """The command receives `--config` and the flags that were given as its `layers` argument."""
    settings = {name: field for name, field in in_scopes(*scopes).items() if name not in without}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_layers(*, config: str | None, **arguments: Any) -> None:
            values = {name: arguments.pop(name.replace(".", "_")) for name in settings}
            given = {name: _parse(name, text) for name, text in values.items() if text is not None}
            command(layers=[config, given], **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "layers"]
        added = [_parameter("config", _ConfigFlag)]
        added += [_parameter(name, _annotation(name, field)) for name, field in settings.items()]
        with_layers.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        with_layers.__annotations__ = {p.name: p.annotation for p in own + added}
        return with_layers

    return decorate


def named_tokenizer(name: str) -> Any:
    """That of the folder or hub model in a flag."""
    from aptbench_callback.weights.checkpoint_sources import locate
    from aptbench_callback.weights.tokenizer import load_tokenizer

    return load_tokenizer(locate(name, weights=False), trust_remote_code=False)


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name.replace(".", "_"), kind, default=None, annotation=annotation)


def _annotation(name: str, field: FieldInfo) -> Any:
    dotted = "--" + name.replace("_", "-")
    flag, help = dotted.replace(".", "-"), field.description or ""
    if field.annotation is bool:
        option = typer.Option(f"{flag}/--no-{flag[2:]}", help=help, rich_help_panel="Settings")
        return Annotated[bool | None, option]
    if choices := [word for kind in _types(field.annotation, Literal) for word in get_args(kind)]:
        help += f" One of: {', '.join(choices)}."
    if field.default is not None:
        help += f" Default: {field.default}."
    spellings = dict.fromkeys([flag, dotted])
    option = typer.Option(*spellings, help=help, metavar="VALUE", rich_help_panel="Settings")
    repeatable = name == "control" or _types(field.annotation, list)
    return Annotated[list[str] | None if repeatable else str | None, option]


def _types(annotation: Any, origin: Any) -> list[Any]:
    if get_origin(annotation) is origin:
        return [annotation]
    return [found for part in get_args(annotation) for found in _types(part, origin)]


def _parse(name: str, value: Any) -> Any:
    if name not in ("sidecar.vllm_args", "extensions", "mix"):
        return value
    try:
        return yaml.safe_load(value)
    except yaml.YAMLError:
        return value  # refused with the other wrong settings

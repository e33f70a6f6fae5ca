import os
import re
import uuid
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from aptbench_callback.base.errors import UsageError

MIB = 1 << 20
_YAML_LEVELS = 32


def shipped(folder: str) -> Path:
    """`configs` or `items`, in a checkout or in the installed wheel."""
    return Path(str(files(f"aptbench_callback.shipped_{folder}")))


def read_text(path: Path, limit_mib: int) -> str:
    """A user's UTF-8 file, without a BOM and with LF line ends."""
    try:
        if path.stat().st_size > limit_mib * MIB:
            raise UsageError(f"{path} is larger than the limit of {limit_mib:,} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    from omegaconf import OmegaConf  # its loader refuses repeated keys, and reads 1e9 as a number
    from omegaconf.errors import OmegaConfBaseException

    text = read_text(path, limit_mib=1)
    try:
        _require_plain_mapping(text)
        content: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line} is not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {str(error).splitlines()[0]}") from error
    return content


def _require_plain_mapping(text: str) -> None:
    depth = 0
    for event in yaml.parse(text):
        line = event.start_mark.line + 1 if event.start_mark else 1
        is_text = isinstance(event, yaml.ScalarEvent) and event.value
        if not depth and (is_text or isinstance(event, yaml.SequenceStartEvent)):
            raise ValueError(f"line {line} is not `name: value`, with a plain space between.")
        bare = event.value if isinstance(event, yaml.ScalarEvent) and not event.style else ""
        if re.fullmatch(r"0[0-7]+", bare):
            raise ValueError(f"line {line}: {bare} is octal in YAML. Drop the zero, or quote it.")
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _YAML_LEVELS:
            raise ValueError(f"it is nested past the limit of {_YAML_LEVELS} levels.")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers, on any node, see the whole file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

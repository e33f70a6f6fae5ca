import os
import re
import uuid
from importlib.resources import files
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import yaml

from aptbench_callback.base.errors import UsageError

MIB = 1 << 20
_YAML_LEVELS = 32
# YAML would make 367 of 6:7, 8 of 0_10, 1.1 of 1.10, and false of no.
_CHANGED_BY_YAML = re.compile(r"(?!(0|[1-9]\d*)$)[-+.]*\d[\w:.+-]*|yes|no|on|off", re.I)


def shipped(folder: str) -> Path:
    """`configs` or `items`, in a checkout or in the installed wheel."""
    return Path(str(files(f"aptbench_callback.shipped_{folder}")))


def list_names(folder: Path) -> list[str]:
    """In one call to the file system. A folder that is not there is empty."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except FileNotFoundError:
        return []


def files_under(path: Path) -> list[Path]:
    """The file itself, or a folder's files at any depth, in order and without hidden ones."""
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)
    ]
    if not files:
        raise UsageError(f"{path} holds no files.")
    return files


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


def read_yaml(path: Path, untyped: str | None = None) -> dict[str, Any]:
    """Values stay text for their own types to read, apart from those under the key `untyped`."""
    from omegaconf import OmegaConf  # its loader refuses repeated keys and runaway aliases
    from omegaconf.errors import OmegaConfBaseException

    text = read_text(path, limit_mib=1)
    try:
        content: Any = OmegaConf.to_container(OmegaConf.create(_quoted(text, untyped)))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line} is not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {str(error).splitlines()[0]}") from error
    return content


def _quoted(text: str, untyped: str | None) -> str:
    depth, key, spans = 0, "", []
    untyped_from = None  # the depth
    event: Any
    for event in yaml.parse(text):
        value = event.value if isinstance(event, yaml.ScalarEvent) else ""
        if not depth and (value or isinstance(event, yaml.SequenceStartEvent)):
            line = event.start_mark.line + 1
            raise ValueError(f"line {line} is not `name: value`, with a plain space between.")
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            if untyped and not untyped_from and key.lower().replace("-", "_").endswith(untyped):
                untyped_from = depth
        elif isinstance(event, yaml.CollectionEndEvent):
            untyped_from, depth = None if depth == untyped_from else untyped_from, depth - 1
        elif not untyped_from and _CHANGED_BY_YAML.fullmatch(value) and not event.style:
            spans.append((event.end_mark.index - len(value), event.end_mark.index))
        if depth > _YAML_LEVELS:
            raise ValueError(f"it is nested past the limit of {_YAML_LEVELS} levels.")
        key = value
    cuts = [0, *chain.from_iterable(spans), len(text)]
    return '"'.join(text[start:stop] for start, stop in pairwise(cuts))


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

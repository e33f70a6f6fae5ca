"""Reads users' files, and reads and writes our own versioned records."""

import json
import os
import uuid
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from aptbench_callback.base.errors import UsageError, first_line
from aptbench_callback.base.log import warn_once

MIB = 1 << 20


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


def read_yaml(path: Path, typed: tuple[str, ...] = ()) -> dict[str, Any]:
    """Values stay text for their own types to read, apart from those under the keys `typed`."""
    from omegaconf import OmegaConf  # its loader refuses repeated keys and runaway aliases
    from omegaconf.errors import OmegaConfBaseException

    def as_written(value: Any, written: Any, key: str = "") -> Any:
        """YAML would make 367 of 6:7, 8 of 0_10, 1.1 of 1.10, and false of no."""
        if value is None or key.lower().replace("-", "_").endswith(typed):
            return value
        if isinstance(value, dict):
            return {k: as_written(v, written.get(k, v), str(k)) for k, v in value.items()}
        if isinstance(value, list):
            return [*map(as_written, value, written)]
        return value if str(value).lower() == str(written).lower() else written

    text = read_text(path, limit_mib=1)
    try:
        if not isinstance(written := yaml.load(text, yaml.BaseLoader) or {}, dict):
            raise ValueError("its lines must be `name: value`, with a plain space between.")
        return as_written(OmegaConf.to_container(OmegaConf.create(text)), written)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line} is not valid YAML: {error.problem}") from error
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply.") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise UsageError(f"{path}: {first_line(error)}") from error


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


class NewerFormatError(UsageError):
    pass


class Stored(BaseModel):
    """A record that is a file. A subclass raises `format` when its layout changes."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    format: int = 1

    @classmethod
    def parse(cls, content: Any, path: Path) -> Self:
        known = cls.model_fields["format"].default
        found = content.get("format") if isinstance(content, dict) else None
        if isinstance(found, int) and found > known:
            raise NewerFormatError(
                f"{path} is in format {found}, and this release reads up to {known}. "
                "Upgrade aptbench-callback."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise UsageError(f"{path}: {where}: {first['msg']}.") from error

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is damaged: {error}") from error
        return cls.parse(content, path)

    @classmethod
    def read_unless_damaged(cls, path: Path) -> Self | None:
        """Also None if it is missing. One bad file must not lose a run, or stop its resume."""
        try:
            return cls.read(path) if path.is_file() else None
        except NewerFormatError:
            raise
        except UsageError as error:
            warn_once(f"Leaving a file out: {error}")
            return None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1))

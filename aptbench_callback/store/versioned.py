"""Reading and writing versioned records."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import write_atomically
from aptbench_callback.base.log import warn_once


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
        """One bad file must not lose a run, or keep it from resuming."""
        try:
            return cls.read(path)
        except NewerFormatError:
            raise
        except UsageError as error:
            warn_once(f"Leaving a file out: {error}")
            return None

    @classmethod
    def read_expected(cls, path: Path) -> Self | None:
        """As `read_unless_damaged`, for a file that should be there."""
        try:
            return cls.read_unless_damaged(path)
        except FileNotFoundError:
            warn_once(f"{path} is missing.")
            return None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1))

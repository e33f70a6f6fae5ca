"""Reading and writing versioned records."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import write_atomically


class Stored(BaseModel):
    """A record that is a file. A subclass raises `format` when its layout changes."""

    format: int = 1

    @classmethod
    def parse(cls, content: Any, path: Path) -> Self:
        known = cls.model_fields["format"].default
        found = content.get("format") if isinstance(content, dict) else None
        if isinstance(found, int) and found > known:
            raise UsageError(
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
        except ValueError as error:
            raise UsageError(f"{path} is damaged: {error}") from error
        return cls.parse(content, path)

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1))

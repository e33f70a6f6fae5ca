"""The folder that a build writes: an ordinary item set, and a record of how it was made."""

import json
from collections.abc import Sequence
from pathlib import Path

import yaml

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import Stored, write_atomically
from aptbench_callback.builder.rows import BuiltTask
from aptbench_callback.builder.templates import TEMPLATES
from aptbench_callback.items.item_sets import Manifest

_HEADER = "# Written by `aptbench build`. The next build into this folder replaces it.\n"
_NOTE = "These are not APTBench scores: the items were built from other trajectories."


class BuildRecord(Stored):
    generator: str
    seed: int
    max_tokens: int
    limit: int


class ItemFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.replies = path / ".llm-replies"
        self._manifest, self._record = path / "tasks.yaml", path / "build.json"
        tasks = [template.task for template in TEMPLATES]
        self._task_files = [path / name for task in tasks for name in (task.template, task.rows)]
        self.files = [self._manifest, self._record, *self._task_files]

    def holds_items(self) -> bool:
        return self._manifest.is_file()

    def require_free(self) -> None:
        """A build replaces an earlier build, and nothing else."""
        if self._record.is_file():
            BuildRecord.read(self._record)
        elif self.path.is_file():
            raise UsageError(f"--output-dir: {self.path} is a file.")
        elif any(not file.name.startswith(".") for file in self.path.glob("*")):
            raise UsageError(
                f"--output-dir: {self.path} holds files that no build wrote. Name a new folder."
            )

    def write(self, tasks: Sequence[BuiltTask], record: BuildRecord) -> None:
        record.write(self._record)
        # The manifest goes first and comes last, so that half a build is no item set.
        for file in (self._manifest, *self._task_files):
            file.unlink(missing_ok=True)
        for built in tasks:
            template = built.template
            shots = "".join(template.shot(shot.fields) for shot in built.shots)
            write_atomically(self.path / template.task.template, shots + template.query)
            lines = (json.dumps(row.fields, ensure_ascii=False) + "\n" for row in built.rows)
            write_atomically(self.path / template.task.rows, "".join(lines))
        manifest = Manifest(
            name="built", note=_NOTE, tasks=[built.template.task for built in tasks]
        )
        content = {"format": manifest.format} | manifest.model_dump(exclude_defaults=True)
        write_atomically(self._manifest, _HEADER + yaml.safe_dump(content, sort_keys=False))

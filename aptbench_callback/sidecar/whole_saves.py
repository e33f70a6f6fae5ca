"""Tells a half-replaced checkpoint, by the files that it had when it was last seen whole."""

import json
from contextlib import suppress

from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.versioned import Stored
from aptbench_callback.weights.checkpoint_sources import Stamp
from aptbench_callback.weights.checkpoints import SavedCheckpoint


class _Save(Stored):
    root: str
    step: int
    files: dict[str, Stamp]


class WholeSaves:
    """Kept in the run folder, a line for each save, so that it outlasts a restart."""

    def __init__(self, run: RunFolder) -> None:
        self._file = run.path / "checkpoints.jsonl"
        self._stamps: dict[str, dict[str, Stamp]] = {}
        self.steps: dict[str, int] = {}
        for line in self._file.read_bytes().splitlines() if self._file.is_file() else []:
            with suppress(ValueError):  # a killed job leaves half a line
                self._remember(_Save.parse(json.loads(line), self._file))

    def holds(self, saved: SavedCheckpoint) -> bool:
        return self._stamps.get(str(saved.root)) == _by_name(saved)

    def note(self, saved: SavedCheckpoint, step: int, *, whole: bool = True) -> None:
        save = _Save(root=str(saved.root), step=step, files=_by_name(saved) if whole else {})
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(save.model_dump())}")
        self._remember(save)

    def left_over(self, saved: SavedCheckpoint) -> str | None:
        """A file of the older save among a newer one's. Each can be whole, and the index fit."""
        before, now = self._stamps.get(str(saved.root), {}), _by_name(saved)
        both = [(name, before[name], now[name]) for name in now if name in before]
        # A file in an unknown format may have seemed whole while it was being written.
        if any(old != new and (saved.format or new.size <= old.size) for _, old, new in both):
            return next((name for name, old, new in both if old == new), None)
        return None

    def _remember(self, save: _Save) -> None:
        self._stamps[save.root], self.steps[save.root] = save.files, save.step


def _by_name(saved: SavedCheckpoint) -> dict[str, Stamp]:
    return {str(f.path.relative_to(saved.root.path)): stamp for f, stamp in saved.stamps.items()}

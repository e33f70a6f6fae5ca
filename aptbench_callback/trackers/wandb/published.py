"""Which results each W&B run has been given."""

from concurrent.futures import Future, wait
from threading import Lock
from typing import Any
from urllib.parse import quote

from pydantic import Field

from aptbench_callback.base.processes import in_background
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.versioned import Stored


class Ledger(Stored):
    entity: str | None
    project: str | None
    run_id: str
    published: list[str] = Field(default_factory=list)


class Ledgers:
    """Read once, and written in the background, since their user may be the training thread."""

    def __init__(self, run: RunFolder) -> None:
        self._folder = run.path / "published"
        paths = sorted(self._folder.glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        self._by_id = {one.run_id: one for one in map(Ledger.read_unless_damaged, paths) if one}
        self._writing, self._saves = Lock(), list[Future[None]]()
        self._unsaved: set[str] = set()

    @property
    def latest(self) -> Ledger | None:
        return next(reversed(self._by_id.values()), None)

    def of(self, wandb_run: Any) -> Ledger:
        entity, project = wandb_run.entity or None, wandb_run.project or None
        fresh = Ledger(entity=entity, project=project, run_id=wandb_run.id)
        return self._by_id.setdefault(wandb_run.id, fresh)

    def save(self, ledger: Ledger) -> None:
        """One write serves all the calls that came while it waited."""

        def write() -> None:
            with self._writing:
                self._unsaved.discard(ledger.run_id)
                ledger.write(self._folder / f"{quote(ledger.run_id, safe='')}.json")

        if ledger.run_id not in self._unsaved:
            self._unsaved.add(ledger.run_id)
            self._saves = [*(save for save in self._saves if not save.done()), in_background(write)]

    def wait(self, timeout_s: float) -> None:
        for save in wait(self._saves, timeout_s).done:
            save.result()

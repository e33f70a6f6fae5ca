"""Finds the extensions that other packages have installed, and keeps their faults to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points

from aptbench_callback.base.errors import BackendError, describe
from aptbench_callback.base.log import warn_once

KINDS = ("suites", "trackers", "formats")


def installed(kind: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"aptbench.{kind}")}


@contextmanager
def guarded(extension: str | None) -> Iterator[None]:
    """With no name, the code is our own, and its faults are raised."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if extension is None or isinstance(error, BackendError):
            raise
        warn_once(f"The extension {extension} failed, and is left out: {describe(error)}")

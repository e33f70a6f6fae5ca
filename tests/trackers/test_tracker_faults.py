"""A tracker that breaks is named, and a damaged file never sends two runs to one place."""

import sys
import threading
from types import SimpleNamespace

import pytest

from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers import registry
from aptbench_callback.trackers.base import TrackerContext, own_run_id


@pytest.mark.parametrize(
    ("name", "warning"),
    [("exits", "Logging to exits failed"), ("hangs", "hangs does not answer")],
)
def test_an_extension_that_exits_or_hangs_is_named(name, warning, tmp_path, monkeypatch, caplog):
    ended = threading.Event()
    log = sys.exit if name == "exits" else ended.wait
    tracker = SimpleNamespace(log=lambda step, row: log(), close=lambda: None)
    entry = SimpleNamespace(name=name, load=lambda: lambda options: tracker)
    monkeypatch.setattr(registry, "installed", lambda kind: {name: entry})
    settings = Settings(extensions={name: None})
    trackers = registry.Trackers(TrackerContext(RunFolder(tmp_path), settings, wait_at_end_s=1))
    trackers.add(Evaluation(step=1, attempt=1, status="skipped"), {})
    trackers.close()
    ended.set()
    assert warning in caplog.text


@pytest.mark.parametrize("content", [b"", b"3f", b"\xff" * 12])
def test_folders_whose_watch_id_is_damaged_get_runs_of_their_own(content, tmp_path, caplog):
    runs = [RunFolder(tmp_path / name) for name in "ab"]
    for run in runs:
        own_run_id(run)
        (run.path / "published/watch-id").write_bytes(content)
    first, second = map(own_run_id, runs)
    assert first != second and first == own_run_id(runs[0])
    assert f"{tmp_path}/a/published/watch-id is damaged" in caplog.text

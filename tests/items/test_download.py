import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import aptbench, outside

from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.item_sets import official_manifest, select
from aptbench_callback.trajectories.successful_runs import pinned_sets

ROWS = "data/env_setup/action/input_data.jsonl"
TAU = "historical_trajectories/gpt-4o-airline.json"
FETCH = ["items", "fetch", "--tasks", "env_setup/action"]


@pytest.fixture
def server(monkeypatch):
    """Serves the real files. `faults` are applied to the rows, one for each request."""
    root = outside("aptbench")
    runs = {
        f"{pinned_sets()[name].folder}/{file}": outside("trajectories") / folder / file
        for name, folder in (("swe-verified", "swe-verified"), ("tau-airline", "tau-bench"))
        for file in pinned_sets()[name].blob_ids
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.lstrip("/")
            served.requests[name] += 1
            served.login = self.headers["Authorization"]
            path = runs.get(name, root / name)
            if not path.is_file():
                return self.send_error(404)
            body = path.read_bytes()
            fault = served.faults.pop(0) if name in (ROWS, TAU) and served.faults else None
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            time.sleep(2 if fault == "slow" else 0)
            self.wfile.write({"cut": body[:1000], "corrupt": b"X" + body[1:]}.get(fault, body))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.faults = Counter(), []
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("APTBENCH_ITEMS_URL", f"http://127.0.0.1:{served.server_port}")
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
        yield served
        served.shutdown()


@pytest.fixture
def cached(tmp_path):
    return tmp_path / "cache" / official_manifest().commit


def test_a_whole_download_is_made_once_and_can_be_copied_elsewhere(server, cached):
    first = aptbench(*FETCH)
    assert (first.code, first.out.strip()) == (0, str(cached))
    assert "100%" in first.err
    assert aptbench(*FETCH).code == 0
    assert list(server.requests.values()) == [1, 1]
    (mine := cached / "mine").touch()  # a cache may be shared with other users
    assert (cached / ROWS).stat().st_mode == mine.stat().st_mode
    assert aptbench("items", "list", "--items", cached, "--json").lines[0]["rows"] == 1084


@pytest.mark.parametrize("fault", ["cut", "corrupt"])
def test_a_bad_download_is_tried_again(server, cached, fault):
    server.faults = [fault]
    assert aptbench(*FETCH).code == 0
    assert (cached / ROWS).read_bytes() == outside(f"aptbench/{ROWS}").read_bytes()


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "Connection broken"), ("corrupt", "pinned id")]
)
def test_a_download_that_stays_bad_is_refused_and_leaves_nothing(server, cached, fault, cause):
    server.faults = [fault] * 3
    refused = aptbench(*FETCH)
    assert refused.code == 2
    assert cause in refused.err
    assert "aptbench items fetch" in refused.err
    assert list((cached / ROWS).parent.iterdir()) == []
    assert aptbench(*FETCH).code == 0


def test_files_that_are_pinned_with_crlf_pass_their_check(server):
    assert b"\r\n" in outside("aptbench/data/deepresearch/plan_zh/input_data.jsonl").read_bytes()
    assert aptbench("items", "fetch", "--tasks", "deepresearch/plan_zh").code == 0


def test_a_mirrors_password_is_sent_and_never_logged(server, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("APTBENCH_ITEMS_URL", f"http://me:hush@127.0.0.1:{server.server_port}")
    outcome = aptbench(*FETCH)
    assert server.login == "Basic bWU6aHVzaA=="
    assert ROWS in caplog.text
    refused = aptbench("items", "list")  # the server lacks some files
    assert "404" in refused.err
    assert "hush" not in caplog.text + outcome.err + refused.err


@pytest.mark.parametrize("scheme", ["unset", "http"])
def test_a_password_that_breaks_the_url_is_not_quoted(monkeypatch, scheme):
    monkeypatch.setenv("APTBENCH_ITEMS_URL", f"{scheme}://me:hush/more@127.0.0.1")
    outcome = aptbench(*FETCH)
    assert "is no HTTP URL" in outcome.err and "hush" not in outcome.err


def test_a_damaged_cache_is_mended(server, cached):
    aptbench(*FETCH)
    (cached / ROWS).write_text("{}")
    assert aptbench(*FETCH).code == 0
    assert server.requests[ROWS] == 2


def test_missing_files_never_leave_a_smaller_set_in_their_place(server):
    refused = aptbench("items", "list")
    assert (refused.code, refused.out) == (2, "")
    assert "404 Client Error" in refused.err


def test_two_ranks_that_start_together_download_each_file_once(server, cached):
    server.faults = ["slow"]
    command = [sys.executable, "-m", "aptbench_callback", *FETCH]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [rank.communicate()[0].strip() for rank in ranks] == [str(cached)] * 2
    assert list(server.requests.values()) == [1, 1]


@pytest.mark.parametrize(("name", "runs"), [("swe-verified", 64), ("tau-airline", 84)])
def test_a_public_set_is_downloaded_once_with_its_outcomes(server, name, runs):
    given = ["--items=none", "--trajectories", name]
    folder = Path(aptbench("items", "fetch", *given).out.strip())
    assert all((folder / file).is_file() for file in pinned_sets()[name].blob_ids)
    [line] = aptbench("items", "list", *given, "--max-context=131072", "--json").lines
    assert line["rows"] == runs
    assert set(server.requests.values()) == {1}


def test_a_public_set_that_differs_from_its_pin_is_refused(server):
    server.faults = ["corrupt"] * 3
    refused = aptbench("items", "prompts", "--items=none", "--trajectories=tau-airline")
    assert (refused.code, refused.out) == (2, "")
    assert "pinned id" in refused.err and "--trajectories tau-airline" in refused.err


def test_the_list_marks_the_tasks_that_the_outside_audit_faults(server):
    given = ["items", "list", "--tasks=env_setup/action,env_setup/error"]
    assert [line["invalid_percent"] for line in aptbench(*given, "--json").lines] == [None, 90.5]
    table = aptbench(*given).out
    assert "env_setup/error*" in table and "env_setup/action*" not in table
    assert "90.5% of env_setup/error" in table


def test_the_pretrain_preset_has_bits_per_byte_and_no_faulted_task():
    settings, manifest = load_settings("pretrain"), official_manifest()
    tasks = select(manifest.tasks, settings.tasks)
    assert settings.trajectories == ["swe-verified"]
    assert all(task.has_bpb and task.name not in manifest.invalid_percent for task in tasks)

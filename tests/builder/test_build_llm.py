"""Wrong options from an LLM: a real local server, and one that fails on purpose."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import pytest
from support import SMOLLM, wait_for
from trajectories import Run, Turn, build, checking_run, contents, rows, save

from aptbench_callback.items.tasks import short_hash
from aptbench_callback.suites.aptbench.answers import split_options

KEY = "not-a-real-key-0123"


class Server(ThreadingHTTPServer):
    """`fault(n)` says what goes wrong with the nth request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.fault, self.lock, self.closing = lambda n: None, threading.Lock(), threading.Event()
        self.requests, self.answered = [], Counter()
        self.flags = [f"--llm-url=http://127.0.0.1:{self.server_port}/v1", "--llm-model=scripted"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        with self.server.lock:
            self.server.requests.append((self.headers["Authorization"], body))
            fault = self.server.fault(len(self.server.requests))
        if fault == "time-out":
            self.server.closing.wait(3)
        elif isinstance(fault, int):
            self.reply(json.dumps({"error": {"message": f"No, {KEY}."}}), status=fault)
        elif fault in ("<html>", '{"choices": []}'):
            self.reply(fault)
        else:
            said = "HALF" if fault == "length" else answer(json.loads(body))
            choice = {"message": {"content": said}, "finish_reason": fault or "stop"}
            with self.server.lock:
                self.server.answered[body] += fault != "broken off"
            self.reply(json.dumps({"choices": [choice]}), missing=20 * (fault == "broken off"))

    def reply(self, text, status=200, missing=0):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.write(text[: len(text) - missing].encode())

    def log_message(self, *arguments):
        pass


def last_word(text):
    return text.split()[-1].rpartition("/")[2]


def answer(request):
    """Changes the last word of what it is shown. A word that starts with 0 or 1 is as good."""
    prompt = request["messages"][-1]["content"]
    shown = prompt.split("\n\n")[-2].partition(":\n")[2]
    if "Yes or no" in prompt:
        return "No, it is as good." if last_word(shown)[0] in "01" else "**Yes**"
    word = short_hash(prompt + shown)
    changed = shown.removesuffix(last_word(shown)) + word[: 3 + int(word[5], 16)]
    return f"Here it is:\n```\n{changed}\n```"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("APTBENCH_LLM_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    with Server() as own:
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.closing.set()
        own.shutdown()


@pytest.fixture
def ask(tmp_path, server):
    path = save(tmp_path / "runs", checking_run(1))
    return lambda name, *more: build(path, tmp_path / name, "--limit=3", *server.flags, *more)


@pytest.mark.slow
def test_faults_change_nothing_and_no_finished_request_is_made_again(ask, server, tmp_path):
    assert ask("clean").code == 0
    asked = [row for row in rows(tmp_path / "clean") if "choices" in row]
    assert {row["generator"] for row in asked} == {"llm:scripted"}
    wrong = [split_options(row["choices"])[letter] for row in asked for letter in row["errors"]]
    assert len(wrong) > 10
    assert not any(last_word(text)[0] in "01" for text in wrong)
    assert any(len(kinds) > 1 for row in asked for kinds in row["errors"].values())
    assert {header for header, _ in server.requests} == {f"Bearer {KEY}"}

    needed, server.requests, server.answered = set(server.answered), [], Counter()
    faults = {2: 429, 3: 429, 9: "time-out", 14: "<html>", 20: '{"choices": []}', 25: "broken off"}
    server.fault = lambda n: 503 if n > 30 else faults.get(n)
    stopped = ask("faulty", "--llm-timeout-s=1")
    assert (stopped.code, rows(tmp_path / "faulty")) == (1, [])
    assert "run the same command again" in stopped.err
    assert KEY not in stopped.err
    assert 0 < server.answered.total() < len(needed)

    server.fault = lambda n: None
    assert ask("faulty").code == ask("faulty").code == 0
    assert server.answered == Counter(needed)
    assert contents(tmp_path / "faulty") == contents(tmp_path / "clean")
    assert not any(KEY in path.read_text() for path in (tmp_path / "faulty").rglob("*.json*"))


def test_a_cut_off_reply_is_never_an_option(ask, server, tmp_path):
    server.fault = lambda n: "length" if n % 3 == 1 else None
    assert ask("out", "--llm-concurrency=1").code == 0
    first, second = (json.loads(body) for _, body in server.requests[:2])
    assert (second["messages"], second["max_tokens"]) == (
        first["messages"],
        4 * first["max_tokens"],
    )
    assert rows(tmp_path / "out", "next_step")
    assert "HALF" not in str(rows(tmp_path / "out"))


def test_a_request_that_fails_costs_one_item_until_the_next_build(ask, server, tmp_path):
    server.fault = lambda n: 400 if n == 4 else None
    [first], [second] = (ask("out", "--limit=1").lines for _ in range(2))
    assert first["items"] + 1 == second["items"]
    assert set(server.answered.values()) == {1}


def test_a_refused_key_stops_the_build_and_is_not_shown(ask, server):
    server.fault = lambda n: 401
    refused = ask("out", "--llm-concurrency=1")
    assert (refused.code, len(server.requests)) == (2, 1)
    assert "APTBENCH_LLM_KEY" in refused.err and KEY not in refused.err


def test_an_llm_is_used_only_when_it_is_named(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.flags[0].partition("=")[2])
    monkeypatch.setitem(sys.modules, "openai", None)
    path = save(tmp_path / "runs", checking_run(1))
    assert build(path, tmp_path / "out").lines[0]["items"]
    assert "both --llm-url and" in build(path, tmp_path / "out", server.flags[1]).err
    assert "[build]" in build(path, tmp_path / "out", *server.flags).err
    assert server.requests == []


@pytest.fixture
def real_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["transformers", "serve", "--host=127.0.0.1", f"--port={port}", "--dtype=float32"]
    with (tmp_path / "server.log").open("w") as log:
        environment = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
        process = subprocess.Popen(
            [*command, "--device=cpu"], stdout=log, stderr=log, env=environment
        )

    def is_up():
        assert process.poll() is None, (tmp_path / "server.log").read_text()
        with suppress(OSError):
            return urlopen(f"http://127.0.0.1:{port}/health").status == 200

    try:
        wait_for(is_up, seconds=240)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


@pytest.mark.extended
@pytest.mark.slow
@pytest.mark.hub
def test_a_real_model_writes_and_judges_options(real_server, tmp_path):
    turns = [Turn("", "ls", "notes.txt"), Turn("I copy it.", "cp notes.txt build", "")]
    path = save(tmp_path / "runs", Run("copy", "Copy notes.txt into the folder build.", turns))
    flags = ["--limit=1", "--llm-url", real_server, "--llm-model", f"{SMOLLM}-Instruct"]
    # Decoded greedily, so small a model only repeats what it is shown.
    options = {"max_tokens": 16, "stop": ["\n"], "temperature": 1.0}
    options["generation_config"] = json.dumps({"do_sample": True, "top_k": 0})
    flags += ["--llm-concurrency=1", "--llm-options", json.dumps(options)]

    def replies():
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "out").glob(".llm*/*/*")}

    assert build(path, tmp_path / "out", *flags).code == 0
    first, kept = contents(tmp_path / "out"), replies()
    said = Counter(json.loads(file.read_bytes())["text"].lower()[:3].strip(",. ") for file in kept)
    assert 2 <= said["yes"] + said["no"] <= said.total() / 2
    wrong = sum(len(row["errors"]) for row in rows(tmp_path / "out", "next_step"))
    assert wrong == (said["yes"] if said["yes"] >= 2 else 0)
    assert build(path, tmp_path / "out", *flags).code == 0
    assert (contents(tmp_path / "out"), replies()) == (first, kept)

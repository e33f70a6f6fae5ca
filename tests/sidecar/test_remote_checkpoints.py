"""Checkpoints in a real S3 server, and behind the hub's HTTP interface. All is on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import constants
from support import (
    FEW_ITEMS,
    ROOT,
    aptbench,
    assert_same_records,
    flags,
    missing,
    save_checkpoint,
    show,
    tiny_model,
    tiny_trainer,
    wait_for,
)
from transformers import TrainerCallback

from aptbench_callback.base.processes import in_background
from aptbench_callback.sidecar.watch import LogTo, watch_folder
from aptbench_callback.store.run_folder import RunFolder, read_log
from aptbench_callback.weights import checkpoint_sources
from aptbench_callback.weights.checkpoint_sources import Bucket

MINIO = ROOT / ".venv-s3/bin/minio"
KEY, SECRET = "dummy-key-id", "dummy-secret-key"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(checkpoint_sources, "_RETRY_AFTER_S", (0.05, 0.05))
    monkeypatch.setattr(Bucket, "poll_s", 0.3)
    monkeypatch.setattr(Bucket, "quiet_s", 0.3)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(OSError):
            status, headers, body, sent = self.server.answer(self)
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[:sent] if self.command == "GET" else b"")

    do_HEAD = do_GET


@contextmanager
def serving(answer):
    """`answer` gives the status, the headers, the body and how much of it to send."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Minio:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder, self.requests = folder, Counter()

    def start(self):
        environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": self.folder}
        environment |= dict.fromkeys(
            ["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"
        )
        address = ["--address", f"127.0.0.1:{self.port}"]
        command = [MINIO, "server", "--quiet", *address, self.folder / "data"]
        self.process = subprocess.Popen(command, env=environment | {"PATH": os.environ["PATH"]})
        wait_for(self.is_ready)

    def is_ready(self):
        assert self.process.poll() is None
        with suppress(OSError):
            return self.ask("GET", "/minio/health/cluster", {})[0] == 200

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, method, path, headers):
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            kept = {k: v for k, v in reply.getheaders() if k.lower() != "transfer-encoding"}
            return reply.status, kept, reply.read()
        finally:
            connection.close()

    def unreliably(self, request):
        """Throttles the first request for each file of weights, and cuts the second."""
        self.requests[request.command, request.path] += 1
        is_weights = request.command == "GET" and request.path.endswith(".safetensors")
        tries = is_weights and self.requests[request.command, request.path]
        if tries == 1:
            return 503, {}, b"<Error><Code>SlowDown</Code></Error>", None
        status, headers, body = self.ask(request.command, request.path, dict(request.headers))
        return status, headers, body, len(body) // 2 if tries == 2 else None


@pytest.fixture
def minio(tmp_path, monkeypatch):
    if not MINIO.exists():
        missing("the S3 server (make install)")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    server = Minio(tmp_path / "minio")
    server.folder.mkdir()
    with serving(server.unreliably) as endpoint:
        variables = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
        variables |= {"EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1"}
        variables |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        try:
            server.start()
            yield server
        finally:
            server.kill()
            fsspec.get_filesystem_class("s3").clear_instance_cache()


def evaluate(model, folder, *more):
    return aptbench("eval", model, "--output-dir", folder, "--json", *flags(FEW_ITEMS), *more)


@pytest.mark.slow
def test_a_run_is_followed_through_a_real_s3_server_that_dies_once(minio, tmp_path, caplog):
    direct = {"endpoint_url": f"http://127.0.0.1:{minio.port}", "use_listings_cache": False}
    bucket = fsspec.filesystem("s3", **direct)
    bucket.mkdir("runs")
    bucket.pipe({f"runs/tiny/batch-{n}.log": b"" for n in range(1001)}, batch_size=8)  # a full page
    local, run, scored = tmp_path / "local", tmp_path / "run", []

    class Upload(TrainerCallback):
        def on_save(self, args, state, control, **_):
            name = f"checkpoint-{state.global_step}"
            if state.global_step == 4:
                wait_for(lambda: scored)
                minio.kill()
                wait_for(lambda: "will try again" in caplog.text, seconds=300)
                minio.start()
            for file in sorted((local / name).iterdir(), reverse=True):
                bucket.put_file(str(file), f"runs/tiny/{name}/{file.name}")

    def end_at_the_last(_, result):
        scored.extend([result.step] * (result.status == "ok"))
        assert len(list(run.glob("spool/**/*.safetensors"))) <= 2
        if len(scored) == 3:
            raise KeyboardInterrupt

    saves = {"save_strategy": "steps", "save_steps": 2, "include_num_input_tokens_seen": True}
    training = in_background(tiny_trainer(local, [Upload()], steps=6, **saves).train)
    with pytest.raises(KeyboardInterrupt):
        watch_folder("s3://runs/tiny", run, [FEW_ITEMS], {}, LogTo(end_at_the_last), once=False)
    training.result()

    lines = show(run)
    assert [(line["step"], line["tokens"]) for line in lines] == [(2, 128), (4, 256), (6, 384)]
    for line in lines:
        name = f"checkpoint-{line['step']}"
        assert line["source"] == f"s3://runs/tiny/{name}"
        assert_same_records(line, evaluate(local / name, tmp_path / name).lines[0], bits=1e-4)
    [alone] = evaluate("s3://runs/tiny/checkpoint-6", tmp_path / "alone").lines
    assert_same_records(alone, lines[-1], bits=1e-4)
    assert [row.step for row in read_log(RunFolder(run))] == [1, 2, 3, 4, 5, 6]
    assert RunFolder(run).planned_rates()[-1][0] == 6

    asked = [path for _, path in minio.requests]
    assert any("continuation-token" in path for path in asked)
    assert minio.requests["GET", "/runs/tiny/checkpoint-2/model.safetensors"] == 3
    assert not [path for path in asked if path.endswith((".pt", ".pth", ".bin"))]
    assert not list(run.glob("spool/*"))
    stored = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert not any(word.encode() in stored + caplog.text.encode() for word in (KEY, SECRET))


@pytest.mark.slow
def test_a_hub_models_revisions_are_scored_as_the_same_folders_on_disk(tmp_path, monkeypatch):
    for step in (0, 1000):
        save_checkpoint(tmp_path / f"step{step}", tiny_model(seed=step))
    pickled = save_checkpoint(tmp_path / "step20", tiny_model(seed=20))
    expected = [evaluate(tmp_path / f"step{n}", tmp_path / f"{n}").lines[0] for n in (0, 20, 1000)]
    torch.save(tiny_model(seed=20).state_dict(), pickled / "pytorch_model.bin")  # as Pythia's
    (pickled / "model.safetensors").unlink()
    (tmp_path / "step0/pytorch_model.bin").write_text("never fetched")
    (tmp_path / "main").symlink_to("step1000")
    requests = Counter()

    def hub(request):
        path = unquote(urlsplit(request.path).path)
        requests[request.command, path] += 1
        _, kind, *rest = path.partition("/org/model")[2].split("/")
        if kind == "refs":
            names = ["step1000", "main", "step0", "step20"]
            refs = [{"name": name, "ref": name, "targetCommit": "0" * 40} for name in names]
            return (
                200,
                {},
                json.dumps({"branches": refs, "tags": [], "converts": []}).encode(),
                None,
            )
        folder, commit = tmp_path / rest[0], hashlib.sha1(rest[0].encode()).hexdigest()
        if not folder.exists():
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"", None
        if kind == "revision":
            if requests[request.command, path] == 1:
                return 429, {}, b"", None
            files = [{"rfilename": f.name, "size": f.stat().st_size} for f in folder.iterdir()]
            return 200, {}, json.dumps({"id": "m", "sha": commit, "siblings": files}).encode(), None
        body = (folder / rest[1]).read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body, None

    with serving(hub) as endpoint:
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        assert files.startswith(endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        given = ["hf://org/model", "--once", "--json", *flags(FEW_ITEMS)]
        assert "--output-dir" in aptbench("watch", *given).err
        watched = aptbench("watch", *given, "--output-dir", tmp_path / "run")
        [alone] = evaluate("org/model", tmp_path / "alone", "--revision=step1000").lines
        assert "Nothing is at" in evaluate("org/model", tmp_path / "x", "--revision=step7").err
    assert [line["source"] for line in watched.lines] == [
        f"hf://org/model@step{step}" for step in (0, 20, 1000)
    ]
    for line, own in zip([*watched.lines, alone], [*expected, expected[-1]], strict=True):
        assert line["step"] == own["step"]
        assert_same_records(line, own, bits=1e-4)
    assert requests["GET", "/org/model/resolve/step0/model.safetensors"] == 1
    assert requests["GET", "/org/model/resolve/step0/pytorch_model.bin"] == 0


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("converted", [False, True])
def test_other_formats_are_read_from_a_url_too(converted, checkpoint, tmp_path):
    weights, saved = tiny_model().state_dict(), tmp_path / "step-3"
    more = ["--model-config", checkpoint]
    if converted:
        (saved / "own").mkdir(parents=True)
        torch.save(weights, saved / "own/weights.pt")
        more += ["--convert", "cp {checkpoint}/own/weights.pt {output}/model.pth"]
    else:
        dcp.save({"model": weights}, checkpoint_id=saved / "model", no_dist=True)
    fsspec.filesystem("memory").put(str(saved), f"/{tmp_path.name}/step-3", recursive=True)
    [line] = evaluate(f"memory://{tmp_path.name}/step-3", tmp_path / "run", *more).lines
    assert line["step"] == 3
    assert_same_records(line, evaluate(checkpoint, tmp_path / "usual").lines[0], bits=1e-4)


@pytest.mark.parametrize("url", ["memory://me:hunter22@runs", "memory://runs?sig=hunter22", None])
def test_no_credential_is_repeated(url, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("hunter22 is invalid for memory://me:hunter33@runs/a?sig=hunter44")

    monkeypatch.setenv("STORE_SECRET", "hunter22")
    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "ls", refuse)
    for command in ("eval", "watch"):
        given = [url or "memory://runs", "--output-dir", tmp_path, *flags(FEW_ITEMS)]
        outcome = aptbench(command, *given)
        assert ("in the environment" if url else "is invalid") in outcome.err
        assert "hunter" not in outcome.err

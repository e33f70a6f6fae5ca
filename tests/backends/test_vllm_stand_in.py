"""Our side of the conversation, with a stand-in for `vllm serve` that needs no GPU."""

import json
import os
import resource
import sys
import threading
from contextlib import closing, contextmanager

import pytest
import torch
from support import ROOT, descendants, tiny_model
from vllm_checks import ask, saved

from aptbench_callback.backends.base import Request, Response, as_tokens
from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.backends.vllm import backend as vllm
from aptbench_callback.backends.vllm.backend import swap_weights
from aptbench_callback.base.errors import BackendError
from aptbench_callback.config.loading import load_settings

STAND_IN = ROOT / "tests/jobs/stand_in_vllm.py"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return saved(tiny_model(), tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(tmp_path, monkeypatch, weights):
    """Gives a backend with `gpus` that has loaded the weights."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm-cache"))
    monkeypatch.setenv("STAND_IN_FOLDER", str(tmp_path))
    monkeypatch.setattr(vllm, "run_plainly", lambda *_: Response([], [[-1.0] * 16]))
    monkeypatch.setattr(vllm, "distance", lambda *_: note(tmp_path, "compare") or 0)
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} {STAND_IN} "$@"')
    python.chmod(0o755)

    def started(gpus=1, weights=weights, **sidecar):
        runtime = Runtime("vllm", "float32", gpus, str(python), 80 << 30)
        backend = vllm.VllmBackend(load_settings({"sidecar": sidecar}), runtime, 512, tmp_path)
        backend.load(weights, lambda: None)
        return closing(backend)

    return started


def note(folder, call):
    with (folder / "calls").open("a") as file:
        print(json.dumps([call, None]), file=file)


def calls(folder, *names):
    found = map(json.loads, (folder / "calls").read_text().splitlines())
    return [(name, details) for name, details in found if name in names]


@contextmanager
def file_limit(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_eight_replicas_are_kept_busy_under_a_limit_of_1024_files(start, tmp_path):
    """The stand-in answers none of these until 64 are waiting on each replica."""
    requests = [Request(as_tokens([511, i // 50, i % 50]), (), 1) for i in range(2400)]
    with start(gpus=8) as backend, file_limit(1024):
        answers = backend.run(requests)
        found = dict([next(answers)])
        assert threading.active_count() < 1024
        found |= answers
    assert [found[i].generated for i in range(2400)] == [[i % 50] for i in range(2400)]
    [(_, flags)] = calls(tmp_path, "start")
    assert "--data-parallel-size=8" in flags
    assert not any(flag.startswith("--api-server-count") for flag in flags)


def test_running_out_of_files_is_not_blamed_on_vllm(start):
    with start() as backend:
        os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
        with file_limit(lowest_free), pytest.raises(BackendError, match="ran out of files"):
            ask(backend, [Request(as_tokens([5]), (), 1)])


def test_a_shared_gpu_takes_one_start_and_one_comparison(start, weights, tmp_path):
    with start(share=0.2) as backend:
        for _ in range(2):
            assert backend.sleep()
            backend.load(weights, lambda: None)
    steps = ("start", "/start_weight_update", "compare", "/sleep?level=2", "/wake_up")
    again = ["/sleep?level=2", "/wake_up", "/start_weight_update"]
    assert [name for name, _ in calls(tmp_path, *steps)] == [*steps[:3], *again, *again]
    assert "--enable-sleep-mode" in calls(tmp_path, "start")[0][1]


@pytest.mark.parametrize("fault", ["fail-sleep", "hang-sleep", "off"])
def test_a_vllm_that_does_not_sleep_is_ended(fault, start, weights, tmp_path, caplog):
    chosen = {"enable_sleep_mode": fault != "off"}
    with start(share=0.2, vllm_args=chosen) as backend:
        (tmp_path / fault).touch()
        backend.server.timeout_s = 1
        assert descendants(STAND_IN.name)
        backend.sleep()
        assert descendants(STAND_IN.name) == []
        backend.load(weights, lambda: None)
    assert ("did not go to sleep" in caplog.text) == (fault != "off")
    assert [name for name, _ in calls(tmp_path, "start", "compare")] == [
        "start",
        "compare",
        "start",
    ]


@pytest.mark.parametrize("call", ["wake_up", "update_weights", "finish_weight_update"])
def test_a_failed_swap_ends_in_a_restart(call, start, weights, tmp_path, caplog):
    with start(share=0.2) as backend:
        backend.sleep()
        (tmp_path / f"fail-{call}").touch()
        backend.load(weights, lambda: None)
    assert "Restarting vLLM after a failed swap" in caplog.text
    assert len(calls(tmp_path, "start")) == 2


def test_the_models_path_changes_only_with_its_config(start, tmp_path):
    elsewhere = saved(tiny_model(seed=1), tmp_path / "another-run")
    changed = saved(tiny_model(rms_norm_eps=0.1), tmp_path / "changed")
    with start(), start(weights=elsewhere), start(weights=changed):
        first, same, other = (flags[3] for _, flags in calls(tmp_path, "start"))
    assert first == same != other
    assert first.startswith(str(tmp_path / "vllm-cache"))


def test_a_layer_is_read_while_the_one_before_is_loaded_and_unchanged(start, tmp_path):
    """The stand-in reads each layer only once the next one has been written."""

    def layers(empty):
        for number, size in enumerate([10, 5000, 300, 20_000, 7]):
            layer = {"own": empty((size,), dtype=torch.uint8).fill_(number)}
            layer["copied"] = torch.full((2, size), number, dtype=torch.uint8).T
            (tmp_path / f"read-{number}").touch()
            yield layer
        (tmp_path / "read-5").touch()

    with start() as backend:
        swap_weights(backend.server, layers, lambda: None)
    assert [values for _, values in calls(tmp_path, "values")] == [[n] for n in range(5)]

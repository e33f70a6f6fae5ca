"""What is decided about vLLM before it starts, and said after it dies. These need no vLLM."""

import subprocess
import sys
import threading
import time
import venv
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_model
from transformers import LlamaConfig, Qwen3MoeConfig

from aptbench_callback import UsageError
from aptbench_callback.backends.base import Request, added_tokens, as_tokens
from aptbench_callback.backends.runtime import Runtime, choose_runtime, gpu_uuids
from aptbench_callback.backends.vllm.client import answer_all, split_by_prefix
from aptbench_callback.backends.vllm.server import VllmServer, serve_options
from aptbench_callback.base.errors import BackendError
from aptbench_callback.base.processes import fatal_error
from aptbench_callback.config.loading import load_settings


def llama(width, layers, heads, kv_heads):
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "vocab_size": 128_256}
    return LlamaConfig(
        num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=kv_heads, **sizes
    )


LLAMA_8B, LLAMA_70B = llama(4096, 32, 32, 8), llama(8192, 80, 64, 8)


def options(config, gpus, gigabytes=80, window=4096, **sidecar):
    runtime = Runtime("vllm", "bfloat16", gpus, "python", gigabytes << 30)
    return serve_options(load_settings({"sidecar": sidecar}), runtime, config, window)


@pytest.mark.parametrize(
    ("config", "gpus", "gigabytes", "chosen", "expected"),
    [
        (LLAMA_8B, 1, 80, {}, (1, 1)),
        (LLAMA_8B, 7, 80, {}, (1, 7)),
        (LLAMA_8B, 4, 24, {}, (2, 2)),
        (LLAMA_70B, 8, 80, {}, (4, 2)),
        (LLAMA_70B, 8, 141, {}, (2, 4)),
        (LLAMA_70B, 3, 40, {}, (2, 1)),  # too few: vLLM names the memory that is missing
        (llama(3584, 28, 28, 4), 7, 8, {}, (4, 1)),  # 7 divides the heads, and not the 4 KV heads
        (Qwen3MoeConfig(num_hidden_layers=2), 3, 80, {}, (1, 2)),
        (LLAMA_8B, 8, 80, {"tensor_parallel_size": 4}, (4, 2)),
        (LLAMA_70B, 8, 80, {"pipeline_parallel_size": 2}, (2, 2)),
        (LLAMA_70B, 8, 80, {"pipeline_parallel_size": 2, "nnodes": 2}, (8, 1)),
    ],
)
def test_the_fewest_gpus_hold_a_replica(config, gpus, gigabytes, chosen, expected):
    found = options(config, gpus, gigabytes, vllm_args=chosen)
    assert (found["tensor-parallel-size"], found["data-parallel-size"]) == expected


def test_settings_become_flags():
    chosen = {"max_num_seqs": 8, "--enforce-eager": True, "load_format": "auto"}
    found = options(LLAMA_8B, 2, share=0.5, memory_gb=3, vllm_args=chosen)
    assert found.items() >= {"max-num-seqs": 8, "enforce-eager": True}.items()
    assert (found["gpu-memory-utilization"], found["kv-cache-memory-bytes"]) == (0.5, 1.5e9)
    assert found["load-format"] == "dummy"  # there is no checkpoint to read


def test_a_cpus_cache_holds_a_long_window():
    assert options(LLAMA_8B, 0, window=131_072)["kv-cache-memory-bytes"] >= 131_072 * 131_072


@pytest.mark.parametrize("version", ["0.11.2", "0.33.1+cu130", "0.34.0rc1", "0.100.0", None])
def test_an_old_vllm_is_refused_with_the_command_that_upgrades_it(version, tmp_path):
    venv.create(tmp_path, symlinks=True)
    [packages], python = tmp_path.glob("lib/*/site-packages"), tmp_path / "bin/python"
    if version:
        (info := packages / f"vllm-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    settings = load_settings({"sidecar": {"python": str(python)}})
    if version in ("0.34.0rc1", "0.100.0"):
        assert choose_runtime(settings, 0).backend == "vllm"
        return
    with pytest.raises(UsageError) as refusal:
        choose_runtime(settings, 0)
    remedy = f"{python} -m pip install --upgrade 'vllm>=0.34'" if version else "pip install vllm"
    assert remedy in str(refusal.value)


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/true"])
def test_an_interpreter_that_cannot_run_is_named(python):
    with pytest.raises(UsageError, match=rf"sidecar\.python: .*{python}"):
        choose_runtime(load_settings({"sidecar": {"python": python}}), 0)


def test_absent_gpus_are_refused_without_importing_torch():
    script = """
import sys
from aptbench_callback.backends.runtime import choose_runtime
from aptbench_callback.config.loading import load_settings
try:
    choose_runtime(load_settings({}), 2, ["98", "99"])
finally:
    assert "torch" not in sys.modules
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "names 2 GPUs, but the NVIDIA driver finds 0" in said.splitlines()[-1]


DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (80UL - device) << 30; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0xa0 + device, 16); return 0; }
"""


@pytest.mark.deepspeed  # for its compiler
def test_the_driver_is_asked_for_each_gpus_memory_and_uuid(tmp_path, monkeypatch):
    """A stand-in library, with the signatures of NVIDIA's."""
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert choose_runtime(load_settings({}), 2).gpu_bytes == 79 << 30
    assert gpu_uuids(["0", "1"])[1] == "a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"
    with pytest.raises(UsageError, match="names 3 GPUs, but the NVIDIA driver finds 2"):
        choose_runtime(load_settings({}), 3)


HARMLESS = """Module torchcodec.decoders was found but failed to import
Traceback (most recent call last):
ModuleNotFoundError: No module named 'torchcodec'
"""
AT_WORK = "(Worker pid=3) INFO 12-26 12:06:31 [model_runner.py:461] Model loading took 1 GiB\n"
CAUSE = "(Worker pid=3) ERROR 12-26 [multiproc_executor.py:1235] ValueError: No room\n"
AFTERMATH = """(Worker pid=3) INFO 12-26 [multiproc_executor.py:979] Parent process exited
(EngineCore pid=2) ERROR 12-26 [core.py:1808] RuntimeError: Worker failed
(APIServer pid=1) INFO 12-26 [utils.py:741] [shutdown] Process manager: send sigterm
RuntimeError: Engine core initialization failed. See root cause above.
"""


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (HARMLESS + AT_WORK + CAUSE + AFTERMATH, "ValueError: No room"),
        (HARMLESS + CAUSE + AFTERMATH, "ValueError: No room"),
        (CAUSE + AT_WORK.replace("pid=3", "pid=4") + AFTERMATH, "ValueError: No room"),
        (CAUSE.replace("No room", "in subprocess") + CAUSE + AFTERMATH, "ValueError: No room"),
        (CAUSE + AT_WORK + "MemoryError: later", "MemoryError: later"),
        ("ImportError: optional\n" + AT_WORK + CAUSE + AFTERMATH, "ValueError: No room"),
        (" WARNING [a.py:1] OSError: ignored\nmain.py: error: no such flag", "error: no such flag"),
        (AT_WORK + HARMLESS, None),  # and then it was killed
    ],
)
def test_the_error_that_killed_it_is_reported(log, expected):
    assert fatal_error(log.splitlines()) == expected


def start(script, folder, progress):
    """A stand-in for vLLM's interpreter, which never gets as far as serving."""
    (python := folder / "python").write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    weights = SimpleNamespace(config=tiny_model().config, folder=folder)
    settings = load_settings({"sidecar": {"timeout_s": 2}})
    VllmServer(weights, settings, Runtime("vllm", "float32", 0, str(python)), 64, folder, progress)


def test_a_start_may_outlast_the_time_limit_while_it_advances(tmp_path):
    reports = []
    steps = "for s in a b c d e f g h; do echo step $s; sleep 0.5; done; env | grep ALLOC_CONF"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        with pytest.raises(BackendError, match="ended while starting"):
            start(steps, tmp_path, lambda: reports.append(time.monotonic()))
    assert reports[-1] - reports[0] > 2
    assert "expandable_segments" not in (tmp_path / "vllm.log").read_text()


def test_a_start_that_repeats_itself_is_hung(tmp_path):
    with pytest.raises(BackendError, match="hung for 2 s"):
        start("while :; do date +'waited until %s'; sleep 0.2; done", tmp_path, lambda: None)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1), max_size=30), st.integers(1, 8))
def test_replicas_get_even_runs_of_the_prefix_order(prompts, replicas):
    added = added_tokens([Request(as_tokens(prompt)) for prompt in prompts])
    queues = split_by_prefix(added, replicas)
    assert [index for queue in queues for index in queue] == list(added)
    fair = (sum(added.values()) + 1) / replicas + max(added.values(), default=0)
    assert all(sum(added[index] for index in queue) <= fair for queue in queues)


@pytest.mark.parametrize(("cache_tokens", "at_once"), [(100, 1), (620, 3), (10_000, 6)])
def test_vllm_is_asked_for_as_much_at_once_as_half_its_cache_holds(cache_tokens, at_once):
    requests = [Request(as_tokens([first] * 100), (), 1) for first in (5, 3, 1, 4, 2, 0)]
    together, asked = threading.Barrier(at_once, timeout=20), []

    def generate(tokens, **_):
        asked.append(tokens[0])
        together.wait()
        return {"choices": [{"token_ids": [0]}]}

    server = SimpleNamespace(cache_tokens=cache_tokens, replicas=1, timeout_s=60, generate=generate)
    answers = answer_all(server, requests)
    first = next(answers)
    assert sorted(asked) == list(range(at_once))
    assert sorted(index for index, _ in [first, *answers]) == list(range(6))

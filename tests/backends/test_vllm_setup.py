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
from transformers import AutoConfig, LlamaConfig, Qwen3MoeConfig

from aptbench_callback import UsageError
from aptbench_callback.backends.base import Request, added_tokens, as_tokens, split_by_prefix
from aptbench_callback.backends.runtime import Runtime, choose_runtime
from aptbench_callback.backends.vllm.client import answer_all
from aptbench_callback.backends.vllm.options import serve_options
from aptbench_callback.backends.vllm.server import VllmServer
from aptbench_callback.base.errors import BackendError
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


@pytest.mark.parametrize(
    ("model_type", "sequences"),
    [
        *[(plain, 256) for plain in ("llama", "gemma3", "qwen3_moe", "deepseek_v3", "gpt_oss")],
        *[(hybrid, 64) for hybrid in ("qwen3_5", "qwen3_next", "nemotron_h", "falcon_h1", "lfm2")],
    ],
)
def test_vllm_sizes_its_batches_and_a_hybrid_model_gets_fewer_sequences(model_type, sequences):
    found = options(AutoConfig.for_model(model_type), 1)
    assert found["max-num-seqs"] == sequences
    assert found.keys().isdisjoint({"max-num-batched-tokens", "enable-sleep-mode"})


def test_a_cpus_cache_holds_a_long_window():
    assert options(LLAMA_8B, 0, window=131_072)["kv-cache-memory-bytes"] >= 131_072 * 131_072


@pytest.mark.parametrize(
    "version", ["0.11.2", "0.33.1+cu130", "0.34.0rc1", "0.35.2+cpu", "0.36.0rc1", "0.100.0", None]
)
def test_another_vllm_is_refused_with_the_command_that_replaces_it(version, tmp_path):
    venv.create(tmp_path, symlinks=True)
    [packages], python = tmp_path.glob("lib/*/site-packages"), tmp_path / "bin/python"
    if version:
        (info := packages / f"vllm-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    settings = load_settings({"sidecar": {"python": str(python)}})
    if version in ("0.34.0rc1", "0.35.2+cpu"):
        assert choose_runtime(settings, 0).backend == "vllm"
        return
    with pytest.raises(UsageError) as refusal:
        choose_runtime(settings, 0)
    remedy = f"{python} -m pip install" if version else "pip install"
    assert f"{remedy} 'vllm>=0.34,<0.36'" in str(refusal.value)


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


FAILED_START = """(APIServer pid=1) WARNING 12-26 [a.py:1] OSError: ignored
(Worker pid=3) ERROR 12-26 [multiproc_executor.py:1235] ValueError: No room
(Worker pid=4) ERROR 12-26 [multiproc_executor.py:1235] ValueError: No room
(EngineCore pid=2) ERROR 12-26 [core.py:1808] RuntimeError: Worker failed
(APIServer pid=1) INFO 12-26 [utils.py:741] [shutdown] Process manager: send sigterm
RuntimeError: See root cause above.
"""


def test_a_failed_start_quotes_each_error_once(tmp_path):
    (tmp_path / "vllm.log").write_text("KeyError: of an earlier start\n")
    with pytest.raises(BackendError) as failure:
        start(f"echo '{FAILED_START}'; exit 3", tmp_path, lambda: None)
    assert str(failure.value) == (
        "vLLM ended while starting. ValueError: No room. RuntimeError: Worker failed. "
        "RuntimeError: See root cause above. The process ended with exit code 3. "
        f"See {tmp_path / 'vllm.log'}."
    )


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

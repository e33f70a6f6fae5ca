"""Against the official `vllm serve`, in its own environment. Each start takes half a minute."""

import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch
from example_checks import assert_example_scores_its_checkpoints
from families import FAMILIES, WINDOW, family_model
from harness_checks import assert_harness_metrics
from layout_checks import export, open_snapshot
from scoring_checks import assert_likelihoods_match_a_plain_pass, assert_reference_predictions
from support import (
    FEW_ITEMS,
    ROOT,
    at_step,
    descendants,
    is_alive,
    show,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
    wait_for,
)
from trajectory_checks import assert_trajectory_bits
from vllm_checks import (
    FAULTY,
    ask,
    assert_bad_swaps_are_caught,
    computed_tokens,
    load,
    saved,
    set_fault,
    starts,
    vllm_backend,
)

from aptbench_callback import APTBenchCallback
from aptbench_callback.backends.base import (
    TOLERANCE,
    Request,
    Stop,
    added_tokens,
    as_tokens,
    distance,
)
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.vllm import backend as vllm
from aptbench_callback.backends.vllm.backend import swap_weights
from aptbench_callback.base.errors import BackendError
from aptbench_callback.base.processes import TetheredProcess
from aptbench_callback.config.loading import load_settings
from aptbench_callback.suites.aptbench.suite import APTBenchSuite

pytestmark = pytest.mark.vllm
SERVER = "vllm.entrypoints"
# vLLM has dropped Bamba, and its latent attention on a CPU is not that of transformers.
IN_VLLM = [family for family in FAMILIES if family not in ("mamba-hybrid", "deepseek-moe")]


@pytest.fixture(autouse=True)
def quick_triton(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/jobs/quick_triton"), prepend=os.pathsep)


def tokens(count, seed=0):
    draw = random.Random(seed)
    return tuple(draw.randrange(3, 500) for _ in range(count))


def shared_prefixes():
    """Two tasks, each with its shots, as prompts have them."""
    return [
        Request(as_tokens(tokens(200, row % 2) + tokens(60, 2 + row)), (tokens(6, row),), 2)
        for row in range(10)
    ]


def assert_plain_answers(backend, model, requests):
    for request, response in zip(requests, ask(backend, requests), strict=True):
        expected = run_plainly(model.eval(), request)
        assert response.generated == expected.generated
        for found, wanted in zip(response.logprobs, expected.logprobs, strict=True):
            assert found == pytest.approx(wanted, abs=2e-3)


def assert_a_model_that_vllm_computes_differently_is_refused(backend, folder):
    """Untrained weights hide the difference, so it is found once they are trained."""
    other_rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 2.0}}
    untrained, trained = (tiny_model(initializer_range=r, **other_rope) for r in (0.01, 0.5))
    backend._compared_at = None  # as after a start
    with pytest.MonkeyPatch.context() as patch:  # the server keeps the usual RoPE
        patch.setattr(vllm, "essentials", lambda _: backend._config)
        load(backend, untrained, folder / "untrained")
        with pytest.raises(BackendError, match="implements this model differently"):
            load(backend, trained, folder / "trained")


def test_the_zero3_example_swaps_each_snapshot_into_one_server(tmp_path, vllm_python):
    script, loss = "examples/trainer_zero3.py", ("train/loss", "train/global_step")
    results = assert_example_scores_its_checkpoints(
        script, tmp_path, loss, f"sidecar.python={vllm_python}"
    )
    assert {result["backend"] for result in results.values()} == {"vllm"}
    assert starts(tmp_path / "aptbench/logs") == 1


def test_smollm2_gives_the_reference_predictions(tmp_path, vllm_python):
    result = assert_reference_predictions(tmp_path, "--sidecar-python", vllm_python)
    assert result["backend"] == "vllm"


def test_answers_after_a_swap_and_then_on_two_replicas(tmp_path, vllm_python):
    settings = load_settings({"items": "builtin", "limit": 1, "rank_options": True})
    suite = APTBenchSuite(tiny_tokenizer(), settings, 512)
    model, requests = tiny_model(seed=1), shared_prefixes()

    def measure(backend):
        load(backend, model, tmp_path / "model")
        before = computed_tokens(backend.server)
        assert_plain_answers(backend, model, requests)
        computed = [b - a for a, b in zip(before, computed_tokens(backend.server), strict=True)]
        records = [record.model_dump() for record in suite.run(lambda asked: ask(backend, asked))]
        assert_likelihoods_match_a_plain_pass(records, model, "plain")
        return computed, records

    one = {"memory_gb": 0.01, "vllm_args": {"block_size": 16}, "lm_eval_tasks": "any"}
    with vllm_backend(vllm_python, model.config, tmp_path / "one", **one) as backend:
        reports = []
        backend.load(
            saved(tiny_model(), tmp_path / "first"), lambda: reports.append(backend.server)
        )
        assert reports.count(None) > 5, "a start reports progress"
        [alone], records = measure(backend)
        assert alone <= 1.3 * sum(added_tokens(requests).values())
        # vLLM counts in whole contexts, and one of 513 tokens takes 33 blocks.
        assert backend.server.cache_tokens == pytest.approx(0.01e9 / 1024 * 513 / 528, abs=64)

        never = Stop(frozenset(range(400)), lambda _: False)
        edges = [
            Request(as_tokens([5]), tuple((token,) for token in range(130))),
            Request(as_tokens([6, 7]), (), 3, never),  # more stop tokens than vLLM's default limit
        ]
        assert_plain_answers(backend, model, edges)
        assert_trajectory_bits(backend, model, tmp_path)
        assert_harness_metrics(backend, model, tmp_path / "harness")
        assert starts(tmp_path / "one") == 1

        family = descendants("")
        sockets = [c for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {listener.laddr.ip for listener in sockets} <= {"127.0.0.1"}
        assert descendants(SERVER)[0].net_connections("inet") == []

        descendants(SERVER)[0].suspend()
        backend.server.timeout_s = 1
        with pytest.raises(BackendError, match="answered nothing in 1 s"):
            ask(backend, requests)
    assert descendants("vllm") == descendants("VLLM") == []

    two = {"memory_gb": 0.01, "vllm_args": {"block_size": 16, "data_parallel_size": 2}}
    with vllm_backend(vllm_python, model.config, tmp_path / "two", **two) as backend:
        computed, again = measure(backend)
        assert (tmp_path / "two/vllm.log").read_text().count("Application startup complete") == 2
        assert backend.server.cache_tokens > 5000, "read from several API servers' metrics"
        prompt = as_tokens(tokens(504))
        generated = tuple(run_plainly(model, Request(prompt, (), 8)).generated)
        full = [  # here, since lm_eval_tasks gives the other server a token to spare
            Request(prompt, (generated,), 8),  # the gold is cached, and fills the window
            Request(as_tokens([5]), (tokens(511), (7,), (7, 8))),
        ]
        assert_plain_answers(backend, model, full)
        assert_a_model_that_vllm_computes_differently_is_refused(backend, tmp_path)
    assert starts(tmp_path / "two") == 1
    print(f"tokens computed: {alone} on one replica, {computed} on two")
    assert min(computed) > 0.3 * alone
    assert sum(computed) <= 1.2 * alone
    for first, second in zip(records, again, strict=True):
        assert first.pop("metrics") == pytest.approx(second.pop("metrics"), abs=1e-3)
        assert first == second


def test_bad_swaps_are_caught_in_bfloat16(tmp_path, vllm_python):
    model = tiny_model(vocab_size=520, attention_bias=True)  # vLLM pads this vocabulary
    options = {"dtype": "bfloat16", "vllm_args": FAULTY}
    with vllm_backend(vllm_python, model.config, tmp_path, **options) as backend:
        assert_bad_swaps_are_caught(backend, model, tmp_path)
    assert starts(tmp_path) == 1


@pytest.mark.extended
@pytest.mark.parametrize("family", IN_VLLM)
def test_a_family_gives_the_answers_of_transformers(family, tmp_path, vllm_python):
    """From a saved checkpoint, and then from the slices of a live model on two ranks."""
    first, model = family_model(family), family_model(family, seed=1)
    snapshot = open_snapshot(export(model, tmp_path / "live", world=2))
    sharded = {"tensor_parallel_size": 2 if family == "gemma3-vision" else 1}
    dtype = "bfloat16" if family == "qwen3.5-vision" else "float32"  # its CPU kernel has no other
    options = {"window": WINDOW, "memory_gb": 0.1, "vllm_args": sharded, "dtype": dtype}
    with vllm_backend(vllm_python, first.config, tmp_path, **options) as backend:
        load(backend, first, tmp_path / "saved")
        backend.load(snapshot, lambda: None)
        model.config.output_router_logits = False
        requests = shared_prefixes()[:3:2]
        if dtype == "float32":
            assert_plain_answers(backend, model, requests)
        else:
            served = ask(backend, requests)
            near, far = (
                distance([run_plainly(other.eval(), request) for request in requests], served)
                for other in (model, first)
            )
            assert near < TOLERANCE[dtype].same_engine < far / 5
    assert starts(tmp_path) == 1


@pytest.mark.extended
def test_latent_attention_passes_the_checks_of_a_load_and_a_swap(tmp_path, vllm_python):
    """vLLM derives parameters that no snapshot holds."""
    config, options = family_model("deepseek-moe").config, {"window": WINDOW, "memory_gb": 0.1}
    options |= {"dtype": "bfloat16", "vllm_args": FAULTY}  # its kernel for AMX takes no float32
    with vllm_backend(vllm_python, config, tmp_path, **options) as backend:
        backend._compare_with_transformers = lambda *_: None
        answers = []
        for seed in (0, 1):
            load(backend, family_model("deepseek-moe", seed), tmp_path / str(seed))
            answers.append(ask(backend, [Request(as_tokens(tokens(8)), ((7,),))]))
        set_fault(backend.server, "skip e_score_correction_bias")  # which vLLM does not count
        layers = partial(saved(family_model("deepseek-moe"), tmp_path / "2").layers, torch.bfloat16)
        with pytest.raises(BackendError, match="e_score_correction_bias was not loaded"):
            swap_weights(backend.server, layers, lambda: None)
    assert distance(*answers) > 0.01
    assert starts(tmp_path) == 1


@pytest.mark.extended
def test_a_model_is_streamed_to_two_nodes(tmp_path, vllm_python):
    """Both are this machine. The second runs the script that the manual tells users to run."""
    model, script = tiny_model(tie_word_embeddings=False), tmp_path / "vllm-node.sh"
    layout = {"nnodes": 2, "pipeline_parallel_size": 2, "master_addr": "127.0.0.1"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        layout["master_port"] = free.getsockname()[1]
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.MonkeyPatch.context() as patch,
        vllm_backend(vllm_python, model.config, tmp_path, vllm_args=layout) as backend,
    ):
        for name, value in loopback.items():
            patch.setenv(name, value)
        loading = pool.submit(load, backend, model, tmp_path / "first")
        wait_for(lambda: script.exists() or loading.done())
        node = TetheredProcess(["sh", script, "1"], os.environ, tmp_path / "node.log", piped=False)
        try:
            loading.result()
            model = tiny_model(seed=1, tie_word_embeddings=False)
            load(backend, model, tmp_path / "second")
            assert_plain_answers(backend, model, shared_prefixes()[:2])
            assert list(backend.server.shared_folder.glob("layer-*")) == []
        finally:
            node.stop()


def test_a_shared_vllm_sleeps_between_evaluations_and_a_run_outlives_it(tmp_path, vllm_python):
    """On a CPU, sleep stops the scheduler and frees nothing. `test_vllm_gpu.py` tests the rest.

    After three evaluations it crashes. The sidecar starts a new one, which the wrapper refuses.
    """
    wrapper, log = tmp_path / "python", tmp_path / "aptbench/logs/vllm.log"
    refuse = f"test $1 = -m -a -e {tmp_path}/broken && echo 'RuntimeError: no device' && exit 1"
    wrapper.write_text(f'#!/bin/sh\n{refuse}\nexec {vllm_python} "$@"\n')
    wrapper.chmod(0o755)
    family, calls = [], []

    def crash(model, control):
        calls.append(log.read_text().count("sleep mode is not supported"))
        [server] = descendants(SERVER)
        family.extend(server.children(recursive=True))
        (tmp_path / "broken").touch()
        server.kill()

    sidecar = {"python": wrapper, "share": 0.2, "restarts": 0}
    callback = APTBenchCallback(FEW_ITEMS, every_steps=1, likelihood_only=True, sidecar=sidecar)
    assert tiny_trainer(tmp_path, [at_step(3, crash), callback], steps=4).train().global_step == 4
    results = show(tmp_path)
    assert [result["status"] for result in results] == ["ok"] * 3 + ["failed"] * 2
    assert starts(log.parent) == 1
    assert calls == [5], "three sleeps and two wakings, all before training went on"
    assert "vLLM ended while starting. RuntimeError: no device" in results[3]["reason"]
    assert family
    assert not any(map(is_alive, family))

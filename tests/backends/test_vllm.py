"""Against a real `vllm serve`, in its own environment. Each start takes about a minute."""

from contextlib import closing
from unittest.mock import Mock

import psutil
import pytest
from example_checks import assert_example_scores_its_checkpoints
from scoring_checks import (
    STYLES,
    assert_likelihoods_match_a_plain_pass,
    assert_reference_predictions,
)
from support import (
    FEW_ITEMS,
    at_step,
    descendants,
    is_alive,
    save_checkpoint,
    show,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
)

from aptbench_callback import APTBenchCallback
from aptbench_callback.backends.base import Request, as_tokens
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.registry import choose_runtime
from aptbench_callback.backends.vllm import backend as vllm
from aptbench_callback.backends.vllm.server import RefusedError
from aptbench_callback.base.errors import BackendError
from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.suite import APTBenchSuite
from aptbench_callback.suites.codec import Codec

pytestmark = pytest.mark.vllm
SERVER = "vllm.entrypoints"


def starts(log):
    return log.read_text().count("Application startup complete")


def refusing_cached(post):
    """As when the entries for cached positions hold a NaN."""

    def refusing(route, body):
        if "skip_reading_prefix_cache" in body["sampling_params"]:
            raise RefusedError("Out of range float values are not JSON compliant")
        return post(route, body)

    return refusing


def test_the_zero3_example_swaps_each_snapshot_into_one_server(tmp_path, vllm_python):
    script, loss = "examples/trainer_zero3.py", ("train/loss", "train/global_step")
    results = assert_example_scores_its_checkpoints(
        script, tmp_path, loss, f"sidecar.python={vllm_python}"
    )
    assert {result["backend"] for result in results.values()} == {"vllm"}
    assert starts(tmp_path / "aptbench/logs/vllm.log") == 1


def test_smollm2_gives_the_reference_predictions(tmp_path, vllm_python):
    assert (
        assert_reference_predictions(tmp_path, "--sidecar-python", vllm_python)["backend"] == "vllm"
    )


def test_likelihoods_swaps_and_restarts(tmp_path, vllm_python, monkeypatch):
    given = {"items": "builtin", "limit": 3, "rank_options": True, "sidecar.python": vllm_python}
    settings, log = load_settings(given, {"sidecar.memory_gb": 0.01}), tmp_path / "vllm.log"

    def ask(requests):
        return [response for _, response in sorted(backend.run(requests), key=lambda pair: pair[0])]

    def load_and_check(name, model, style="plain"):
        backend.load(save_checkpoint(tmp_path / name, model.eval()))
        suite = APTBenchSuite(
            open_items("builtin", None), Codec(tiny_tokenizer(style)), settings, 512
        )
        records = [record.model_dump() for record in suite.run(ask)]
        assert_likelihoods_match_a_plain_pass(records, model, style)

    with closing(vllm.VllmBackend(settings, choose_runtime(settings, 0, 2), 512, log)) as backend:
        for seed, style in enumerate(STYLES):
            load_and_check(style, model := tiny_model(seed=seed), style)
        assert starts(log) == 1

        # The gold is cached when the model has just generated it. This also fills the window.
        prompt = as_tokens([5 + n % 400 for n in range(442)])
        gold = tuple(run_plainly(model, Request(prompt, (), 70)).generated)
        [response] = ask([request := Request(prompt, (gold,), 70)])
        assert response.logprobs[0] == pytest.approx(
            run_plainly(model, request).logprobs[0], abs=1e-3
        )
        with monkeypatch.context() as patch:
            patch.setattr(backend._server, "post", post := Mock(wraps=backend._server.post))
            [again] = ask([Request(prompt, (gold,))])
        assert again.logprobs[0] == pytest.approx(response.logprobs[0], abs=1e-3)
        assert post.call_count <= 5  # and not one for each of the cached gold's tokens

        assert backend._server.cache_tokens == pytest.approx(0.01e9 / 1024, abs=64)
        for length in (3, 40):  # asked for token by token, and without the cache
            with monkeypatch.context() as patch:
                patch.setattr(backend._server, "post", refusing_cached(backend._server.post))
                [response] = ask([shorter := Request(prompt, (gold[:length],))])
            assert response.logprobs[0] == pytest.approx(
                run_plainly(model, shorter).logprobs[0], abs=1e-3
            )

        family = descendants("")
        sockets = [c for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1"}
        assert descendants(SERVER)[0].net_connections("inet") == []

        with monkeypatch.context() as patch:  # vLLM answers 200, and keeps the old tied head
            patch.setattr(vllm, "save_file", lambda *_: None)
            load_and_check("stale", tiny_model(seed=7))
        assert starts(log) == 2

        rope = {"rope_type": "default", "rope_theta": 50.0}
        load_and_check("extended", tiny_model(seed=7, rope_parameters=rope))
        assert starts(log) == 3

        descendants(SERVER)[0].suspend()
        backend._server._client.timeout = 1
        with pytest.raises(BackendError, match="stopped answering"):
            ask([request])
    assert descendants("vllm") == descendants("VLLM") == []


def test_a_run_goes_on_when_vllm_crashes_and_then_never_starts(tmp_path, vllm_python):
    """A swap that meets a dead server starts a new one, which this wrapper then refuses."""
    wrapper, family = tmp_path / "python", []
    refuse = f"test -e {tmp_path}/broken && echo 'RuntimeError: no device' && exit 1"
    wrapper.write_text(f'#!/bin/sh\n{refuse}\nexec {vllm_python} "$@"\n')
    wrapper.chmod(0o755)

    def crash(model, control):
        [server] = descendants(SERVER)
        family.extend(server.children(recursive=True))
        (tmp_path / "broken").touch()
        server.kill()

    sidecar = {"python": wrapper, "restarts": 0}
    callback = APTBenchCallback(FEW_ITEMS, every_steps=1, mode="blocking", sidecar=sidecar)
    assert tiny_trainer(tmp_path, [at_step(1, crash), callback], steps=2).train().global_step == 2
    results = show(tmp_path)
    assert [result["status"] for result in results] == ["ok", "failed", "failed"]
    assert "vLLM ended while starting. RuntimeError: no device" in results[1]["reason"]
    assert family
    assert not any(map(is_alive, family))

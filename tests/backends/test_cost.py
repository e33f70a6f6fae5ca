"""What an evaluation computes, counted in tokens. Times are for benchmarks/speed.py."""

import random
import runpy
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
from support import ROOT, aptbench, save_checkpoint, tiny_model

from aptbench_callback.backends.base import Request, as_tokens
from aptbench_callback.backends.hf.backend import TransformersBackend
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.config.loading import load_settings
from aptbench_callback.suites.aptbench.plan import cost
from aptbench_callback.weights.model_weights import SavedWeights

ON_CPU = Runtime("transformers", "float32", 0, "")


class Watched:
    """A real backend, with the tokens and the logits that its model computes."""

    def __init__(self, folder, memory_gb=None):
        settings = load_settings({"sidecar": {"memory_gb": memory_gb}})
        self.backend = TransformersBackend(settings, ON_CPU, 256)
        self.load(folder)

    def load(self, folder):
        self.backend.load(SavedWeights(folder, False), lambda: None)
        dict(self.backend.run([]))
        [self.replica] = self.backend.replicas
        self.replica.model.register_forward_hook(self._count, with_kwargs=True)

    def ask(self, requests):
        self.tokens = self.logits = 0
        return [response for _, response in sorted(self.backend.run(requests))]

    def _count(self, model, _, inputs, output):
        self.tokens += inputs["input_ids"].numel()
        self.logits += output.logits.shape[1]


def overlapping_requests(plans):
    """Shuffled rows that all share shots, and in threes a plan."""
    draw = random.Random(0)

    def tokens(count):
        return tuple(draw.randrange(512) for _ in range(count))

    shots = tokens(100)
    prefixes = [shots + tokens(60) for _ in range(plans)]
    requests = [Request(as_tokens(p + tokens(20)), (tokens(5),)) for p in prefixes * 3]
    draw.shuffle(requests)
    return requests


def test_each_tree_token_is_computed_once_in_a_cache_far_smaller_than_the_tree(checkpoint):
    watched, requests = Watched(checkpoint, memory_gb=0.004), overlapping_requests(30)
    responses = watched.ask(requests)
    pools = watched.replica.runner.pools
    held = sum(pool.nbytes for layer in pools for pool in layer)
    assert held < 0.004e9 * 0.6  # a pass needs the rest
    assert watched.replica.runner.limits.cache < cost(requests) / 2
    assert (watched.tokens, watched.logits) == (cost(requests) - len(requests), 5 * len(requests))
    model = tiny_model().eval()
    for request, response in list(zip(requests, responses, strict=True))[::9]:
        alone = run_plainly(model, request).logprobs[0]
        assert response.logprobs[0] == pytest.approx(alone, abs=1e-3)


def test_the_prediction_shares_its_prompt_with_the_gold(checkpoint):
    watched = Watched(checkpoint)
    requests = [replace(request, max_new_tokens=4) for request in overlapping_requests(2)]
    watched.ask(requests)
    assert cost(requests) - 4 * len(requests) < watched.tokens <= cost(requests)


def test_a_grown_prompt_costs_only_its_growth_until_the_weights_change(checkpoint, tmp_path):
    watched, first = Watched(checkpoint), Request(as_tokens(range(100)), max_new_tokens=5)
    [response] = watched.ask([first])
    grown = Request(as_tokens([*first.prompt, *response.generated, 7, 8]), ((9,),))
    watched.ask([grown])
    assert watched.tokens == 3
    watched.load(save_checkpoint(tmp_path, other := tiny_model(seed=1).eval()))
    [response] = watched.ask([grown])
    assert watched.tokens == len(grown.prompt)
    assert response.logprobs[0] == pytest.approx(run_plainly(other, grown).logprobs[0], abs=1e-3)


def test_a_gpu_gets_large_passes_and_many_rows_that_generate():
    host_rate = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/host_rate.py")))
    draw = random.Random(0)

    def passes(**asked):
        """For 128 prompts of 2,000 tokens, which share only their shots."""
        prompts = [as_tokens([7] * 100 + draw.choices(range(512), k=1900)) for _ in range(128)]
        runner = host_rate.todays_runner(model := host_rate.FreeModel())
        assert len(dict(runner.run([Request(prompt, **asked) for prompt in prompts]))) == 128
        return model.passes

    scoring = passes(continuations=((1,) * 200,))
    assert len(scoring) <= 20
    assert fmean(scoring) >= host_rate.PASS_TOKENS
    generating = [rows for rows in passes(max_new_tokens=30) if rows <= host_rate.DECODING]
    assert len(generating) <= 2 * 29
    assert fmean(generating) >= host_rate.DECODING_ROWS


def test_too_small_a_budget_is_refused_with_one_that_is_enough(checkpoint, tmp_path):
    command = ["eval", checkpoint, "--items=builtin", "--limit=1", "--output-dir", tmp_path]
    refused = aptbench(*command, "--sidecar-memory-gb=0.001")
    assert refused.code == 2
    assert "sidecar.memory_gb is 0.001, but a window of" in refused.err
    enough = refused.err.partition("tokens takes ")[2].split()[0]
    assert aptbench(*command, f"--sidecar-memory-gb={enough}").code == 0


def test_likelihoods_alone_are_those_of_a_full_evaluation(checkpoint, tmp_path, monkeypatch):
    asked, run = [], TransformersBackend.run
    monkeypatch.setattr(
        TransformersBackend, "run", lambda self, some: asked.extend(some) or run(self, some)
    )
    # So small a window that rows keep different shots.
    command = ["eval", checkpoint, "--items=builtin", "--limit=8", "--max-context=300", "--json"]
    [full] = aptbench(*command, "--output-dir", tmp_path / "full").lines
    prompts = {request.prompt.tobytes() for request in asked}
    asked.clear()
    [alone] = aptbench(*command, "--output-dir", tmp_path / "alone", "--likelihood-only").lines
    assert not any(request.max_new_tokens for request in asked)
    assert {request.prompt.tobytes() for request in asked} <= prompts
    assert len({item["shots"] for item in full["items"]}) > 1
    for ours, theirs in zip(alone["items"], full["items"], strict=True):
        assert (ours["task"], ours["row"]) == (theirs["task"], theirs["row"])
        assert (ours["prediction"], ours["correct"]) == (None, None)
        assert ours["skipped"] == (theirs["skipped"] or "likelihood_only is set")
        likelihoods = {key: v for key, v in theirs["metrics"].items() if key.startswith("gold_")}
        assert {key: ours["metrics"][key] for key in likelihoods} == pytest.approx(
            likelihoods, abs=1e-3
        )
        if likelihoods:
            assert (ours["prompt_hash"], ours["shots"]) == (theirs["prompt_hash"], theirs["shots"])
    expected = {key: v for key, v in full["scores"].items() if key.endswith(("_bpb", "gold_prob"))}
    assert "overall_bpb" in expected
    assert alone["scores"] == pytest.approx(expected, abs=1e-3)

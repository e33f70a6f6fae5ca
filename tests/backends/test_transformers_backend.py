from collections import Counter
from pathlib import Path

import pytest
import torch
from gpu_checks import assert_backend_runs, gpu_model
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_checks import export, open_snapshot
from scoring_checks import (
    STYLES,
    assert_likelihoods_match_a_plain_pass,
    assert_reference_predictions,
    plain_bits,
)
from support import aptbench, save_checkpoint, tiny_model
from transformers import AutoModelForCausalLM

from aptbench_callback.backends.base import Request, Stop, as_tokens
from aptbench_callback.backends.hf import backend as hf_backend
from aptbench_callback.backends.hf import tree_attention, unshared
from aptbench_callback.backends.hf.memory_budget import Limits
from aptbench_callback.backends.hf.tree_runner import TreeRunner
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.runtime import Runtime, open_backend
from aptbench_callback.base.errors import BackendError, EvaluationError
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.model_weights import SavedWeights, SnapshotWeights


def new_backend():
    return open_backend(Settings(backend="transformers"), tiny_model().config, 128, 0, Path())


def loaded(folder):
    backend = new_backend()
    backend.load(SavedWeights(folder, False), lambda: None)
    return backend


def assert_as_if_alone(backend, model, requests):
    responses = dict(backend.run(requests))
    for index, request in enumerate(requests):
        alone = run_plainly(model, request)
        assert responses[index].generated == alone.generated
        for ours, theirs in zip(responses[index].logprobs, alone.logprobs, strict=True):
            assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_gives_the_reference_predictions(tmp_path):
    assert_reference_predictions(tmp_path, "--backend=transformers")


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_likelihoods_match_a_plain_pass(style, tmp_path):
    model = tiny_model().eval()
    folder = save_checkpoint(tmp_path / "model", model, style)
    (tmp_path / "control.txt").write_text(text := "Rain falls.\nThen the river rises.")
    settings = ["--items=builtin", "--limit=3", "--rank-options", "--json"]
    control = ["--control", tmp_path / "control.txt"]
    [result] = aptbench("eval", folder, "--output-dir", tmp_path / "run", *settings, *control).lines
    assert_likelihoods_match_a_plain_pass(result["items"][:-1], model, style)
    expected = plain_bits(model, style, "\n", text) / len(text)
    assert result["scores"]["control_bpb"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "limits",
    [
        Limits("own", cache=40, tokens=6, masked=30, steps=1),
        Limits("blocks", cache=40, tokens=6, masked=4, steps=3),
    ],
    ids=lambda limits: limits.attention,
)
def test_sharing_prefixes_changes_no_response(limits):
    """Four tokens, so that prompts, continuations and generations often run into one another."""
    model = tiny_model(vocab_size=4, num_key_value_heads=1, tie_word_embeddings=False).eval()
    # The tree lasts from one example to the next, and is so small that it often drops tokens.
    runner = TreeRunner(model, limits)
    tokens = st.lists(st.integers(0, 3), min_size=1, max_size=6)
    stop = Stop(frozenset({3}), lambda generated: len(generated) > 1)
    requests = st.builds(
        Request,
        tokens.map(as_tokens),
        st.lists(tokens.map(tuple), max_size=2).map(tuple),
        st.integers(0, 4),
        st.sampled_from([None, stop]),
    )

    @settings(max_examples=60)
    @given(st.lists(requests, min_size=1, max_size=8))
    def check(asked):
        assert_as_if_alone(runner, model, asked)

    check()


@pytest.mark.slow
def test_the_gpus_attention_equals_plain_passes():
    """FlexAttention, compiled, with a cache that is reused and passes that cross many tiles."""
    runner = TreeRunner(model := gpu_model(), Limits("flex", 2560, tokens=256, masked=0, steps=8))
    assert_backend_runs(runner, model, "float32")


def test_several_replicas_share_out_the_requests(checkpoint, monkeypatch):
    monkeypatch.setattr(hf_backend.TransformersBackend, "_places", lambda *_: [None] * 3)
    backend, tokens = loaded(checkpoint), Counter()
    dict(backend.run([]))
    for replica in backend.replicas:
        replica.model.model.embed_tokens.register_forward_hook(
            lambda table, ids, _: tokens.update({table: ids[0].numel()})
        )
    requests = [Request(as_tokens([n // 2] * 30 + [n]), ((7, 8),), 3) for n in range(12)]
    assert_as_if_alone(backend, tiny_model().eval(), requests)
    assert list(tokens.values()) == [2 * 30 + 4 * 4] * 3


@pytest.mark.parametrize(
    ("free_gb", "places"), [((80, 80), ["cuda:0", "cuda:1"]), ((80, 18), ["auto"])]
)
def test_a_model_has_a_replica_on_each_gpu_only_if_it_fits_each(free_gb, places, monkeypatch):
    monkeypatch.setattr(hf_backend, "usable_bytes", lambda gpu, _: free_gb[int(gpu[-1])] * 1e9)
    monkeypatch.setattr(hf_backend, "count_parameters", lambda *_: 8e9)
    runtime = Runtime("transformers", "bfloat16", 2, "")
    backend = hf_backend.TransformersBackend(Settings(), runtime, 128)
    assert backend._places(tiny_model()) == places


@pytest.mark.slow
@pytest.mark.hub
def test_gpt2_shares_prefixes_in_bfloat16_and_a_wrong_mask_would_show(monkeypatch):
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=torch.bfloat16)
    replica = hf_backend.Replica(model.eval(), 1024, Settings().sidecar)
    replica.prepare(1024)
    assert replica.runner.limits.attention in ("blocks", "own")  # by the version of transformers
    mask = tree_attention._mask
    monkeypatch.setattr(tree_attention, "_mask", lambda *given: mask(*given).roll(1, -1))
    assert "differs from plain passes" in replica._problem(TreeRunner(model, replica.runner.limits))


@pytest.mark.parametrize(
    ("kind", "changes", "attention"),
    [
        ("gpt2", {}, {"blocks", "own"}),  # by the version of transformers
        ("gpt_neox", {}, {"blocks"}),
        ("mixtral", {"num_local_experts": 2}, {"blocks"}),
        ("gemma2", {}, {"own"}),
        ("falcon", {}, {"own"}),
        ("mistral", {"sliding_window": 8}, {None}),
        ("bloom", {}, {None}),
    ],
)
def test_other_architectures_share_prefixes_only_where_that_is_exact(
    kind, changes, attention, tmp_path
):
    model = tiny_model(kind, **changes).eval()
    backend = loaded(save_checkpoint(tmp_path, model))
    requests = [Request(as_tokens([*range(5, 25), last]), ((7, 8),), 3) for last in (30, 31)]
    assert_as_if_alone(backend, model, requests)
    runner = backend.replicas[0].runner
    assert (runner and runner.limits.attention) in attention


@torch.no_grad()
def test_a_long_continuation_takes_few_rows_of_logits_at_once(monkeypatch):
    monkeypatch.setattr(unshared, "_ROWS_A_PASS", 512)
    model = tiny_model("gemma2", max_position_embeddings=1024, final_logit_softcapping=2.0).eval()
    tokens, rows = torch.arange(700) % 500, []
    expected = model(tokens[None]).logits[0, 2:-1].log_softmax(-1)[range(697), tokens[3:]]
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    request = Request(as_tokens(tokens[:3].tolist()), (tuple(tokens[3:].tolist()),))
    assert run_plainly(model, request).logprobs[0] == pytest.approx(expected.tolist(), abs=1e-4)
    assert rows == [512, 185]


def test_snapshots_stream_into_one_warm_model_until_the_config_changes(tmp_path, monkeypatch):
    backend, built = new_backend(), []
    build = SnapshotWeights.new_model
    monkeypatch.setattr(SnapshotWeights, "new_model", lambda *a: built.append(None) or build(*a))
    requests = [Request(as_tokens(range(5, 25)), ((7, 8),), 3)]

    def swap(name, model):
        backend.load(open_snapshot(export(model.eval(), tmp_path / name)), lambda: None)
        assert_as_if_alone(backend, model, requests)
        return len(built)

    assert [swap(f"seed-{seed}", tiny_model(seed=seed)) for seed in (0, 1)] == [1, 1]
    assert swap("changed", tiny_model(rms_norm_eps=0.1)) == 2
    poisoned = tiny_model(rms_norm_eps=0.1)
    poisoned.model.layers[1].mlp.up_proj.weight.data[-1, -1] = torch.inf
    with pytest.raises(EvaluationError, match=r"infinity, in model.layers.1.mlp.up_proj"):
        swap("poisoned", poisoned)
    with pytest.raises(BackendError, match="No weights"):  # half of them are the old ones
        backend.run(requests)
    swap("sound", tiny_model(seed=2, rms_norm_eps=0.1))


def test_a_model_that_rewrites_its_weights_as_it_runs_is_built_anew(tmp_path):
    backend, requests = new_backend(), [Request(as_tokens(range(5, 25)), ((7, 8),))]
    for seed in (0, 1):
        model = tiny_model("rwkv", seed, rescale_every=1).eval()
        for block in model.rwkv.blocks:
            block.feed_forward.value.weight.data.normal_()
        backend.load(open_snapshot(export(model, tmp_path / str(seed))), lambda: None)
        assert_as_if_alone(backend, model, requests)

from pathlib import Path

import pytest
import torch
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

from aptbench_callback.backends.base import Request, Stop, as_tokens
from aptbench_callback.backends.hf import backend as hf_backend
from aptbench_callback.backends.hf.memory_budget import Limits
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.registry import open_backend
from aptbench_callback.base.errors import BackendError, EvaluationError
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.sources import SavedWeights, SnapshotWeights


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
@pytest.mark.parametrize(("in_blocks", "masked"), [(False, 30), (True, 4)])
def test_sharing_prefixes_changes_no_response(tmp_path, monkeypatch, in_blocks, masked):
    """Four tokens, so that prompts, continuations and generations often run into one another."""
    model = tiny_model(vocab_size=4, num_hidden_layers=2, tie_word_embeddings=False).eval()
    backend = loaded(save_checkpoint(tmp_path, model))
    # The tree lasts from one example to the next, and is so small that it often drops tokens.
    limits = Limits(
        cache=40, wave=24, tokens=6, scored=3, width=24, masked=masked, in_blocks=in_blocks
    )
    monkeypatch.setattr(hf_backend, "choose_limits", lambda *_: limits)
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
        assert_as_if_alone(backend, model, asked)

    assert backend.shares_prefixes()
    check()


@pytest.mark.parametrize(
    ("kind", "changes", "shares"),
    [
        ("gpt2", {}, True),
        ("gpt_neox", {}, True),
        ("mixtral", {"num_local_experts": 2}, True),
        ("mistral", {"sliding_window": 8}, False),
        ("bloom", {}, False),
    ],
)
def test_other_architectures_share_prefixes_only_where_that_is_exact(
    kind, changes, shares, tmp_path
):
    model = tiny_model(kind, **changes).eval()
    backend = loaded(save_checkpoint(tmp_path, model))
    assert backend.shares_prefixes() == shares
    requests = [Request(as_tokens([*range(5, 25), last]), ((7, 8),), 3) for last in (30, 31)]
    assert_as_if_alone(backend, model, requests)


@torch.no_grad()
def test_a_long_continuation_takes_one_pass_and_few_rows_of_logits_at_once():
    model = tiny_model("gemma2", max_position_embeddings=1024, final_logit_softcapping=2.0).eval()
    tokens, passes, rows = torch.arange(700) % 500, [], []
    expected = model(tokens[None]).logits[0, 2:-1].log_softmax(-1)[range(697), tokens[3:]]
    model.model.norm.register_forward_hook(lambda *_: passes.append(None))
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    request = Request(as_tokens(tokens[:3].tolist()), (tuple(tokens[3:].tolist()),))
    for count in (1, 2):
        assert run_plainly(model, request).logprobs[0] == pytest.approx(expected.tolist(), abs=1e-4)
        assert (len(passes), max(rows)) == (count, 256)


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

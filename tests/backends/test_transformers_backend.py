import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from scoring_checks import (
    STYLES,
    assert_likelihoods_match_a_plain_pass,
    assert_reference_predictions,
    plain_bits,
)
from support import FEW_ITEMS, aptbench, flags, save_checkpoint, tiny_model

from aptbench_callback.backends.base import Request, Stop, as_tokens
from aptbench_callback.backends.hf import backend as in_process
from aptbench_callback.backends.hf.memory_budget import Limits
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.backends.registry import Runtime
from aptbench_callback.config.settings import Settings


def loaded(folder):
    backend = in_process.TransformersBackend(
        Settings(), Runtime("transformers", "float32", 0, ""), 128
    )
    backend.load(folder)
    return backend


def assert_as_if_alone(backend, model, requests):
    responses = dict(backend.run(requests))
    for index, request in enumerate(requests):
        alone = run_plainly(model, request)
        assert responses[index].generated == alone.generated
        for ours, theirs in zip(responses[index].logprobs, alone.logprobs, strict=True):
            assert ours == pytest.approx(theirs, abs=1e-3)


def test_smollm2_gives_the_reference_predictions(tmp_path):
    assert_reference_predictions(tmp_path, "--backend=transformers")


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


@pytest.mark.parametrize(("in_blocks", "masked"), [(False, 30), (True, 4)])
def test_sharing_prefixes_changes_no_response(tmp_path, monkeypatch, in_blocks, masked):
    """Four tokens, so that prompts, continuations and generations often run into one another."""
    model = tiny_model(vocab_size=4, num_hidden_layers=2, tie_word_embeddings=False).eval()
    backend = loaded(save_checkpoint(tmp_path, model))
    # The tree lasts from one example to the next, and is so small that it often drops tokens.
    limits = Limits(
        cache=40, wave=24, tokens=6, scored=3, width=24, masked=masked, in_blocks=in_blocks
    )
    monkeypatch.setattr(in_process, "choose_limits", lambda *_: limits)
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

    assert backend._in_blocks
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
    assert backend._shares_prefixes == shares
    requests = [Request(as_tokens([*range(5, 25), last]), ((7, 8),), 3) for last in (30, 31)]
    assert_as_if_alone(backend, model, requests)


@pytest.mark.parametrize("fault", ["lacks", "NaN"])
def test_a_broken_checkpoint_gets_no_score(fault, tmp_path):
    file = save_checkpoint(tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if fault == "lacks":
        del tensors["model.norm.weight"]
    else:
        tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, file)
    outcome = aptbench("eval", file.parent, "--output-dir", tmp_path / "run", *flags(FEW_ITEMS))
    assert (outcome.code, outcome.out) == (1, "")
    assert fault in outcome.err

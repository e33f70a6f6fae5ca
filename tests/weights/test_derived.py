"""The model that is scored is the one that trains, or the difference is named."""

import copy
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from families import FAMILIES, family_model
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_checks import export, open_snapshot
from support import tiny_model, tiny_tokenizer

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.weights.live_model import (
    DERIVED_FILE,
    Derived,
    derived_problem,
    describe_model,
)
from aptbench_callback.weights.model_config import load_config, skeletons
from aptbench_callback.weights.model_weights import open_model
from aptbench_callback.weights.shards import find_shards

OFFLINE_FAMILIES = [name for name in FAMILIES if name not in ("llama", "qwen2")]
TOKENS = torch.arange(3, 83)[None]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
THETA = {"rope_type": "default", "rope_theta": 5e5}


def problem(model):
    """With what crosses to the sidecar as JSON."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(model.config.to_json_string())
        config = load_config(Path(folder), False)
        Derived.of(model).write(Path(folder, DERIVED_FILE))
        return derived_problem(Path(folder), next(skeletons(config, False)))


@pytest.mark.parametrize("family", OFFLINE_FAMILIES)
def test_nothing_that_training_usually_does_raises_an_alarm(family):
    model = family_model(family).train()
    model.gradient_checkpointing_enable()
    model.resize_token_embeddings(520, mean_resizing=False)
    model(TOKENS, labels=TOKENS)
    harmless = {"pad_token_id": 2, "attention_dropout": 0.3, "router_aux_loss_coef": 0.5}
    model.config.get_text_config().update(harmless | {"use_cache": True})
    assert any("inv_freq" in name for name in Derived.of(model).tables)
    assert problem(model) is None
    for dtype in (torch.float16, torch.float32, torch.bfloat16, torch.float32):
        assert problem(model.to(dtype)) is None


def test_a_longer_window_alone_is_no_difference():
    (model := tiny_model()).config.max_position_embeddings *= 4
    assert problem(model) is None


def test_a_dynamic_table_is_compared_as_it_was_built():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny_model(max_position_embeddings=16, rope_parameters=rope)
    before = model.model.rotary_emb.inv_freq.clone()
    model(TOKENS)
    assert not model.model.rotary_emb.inv_freq.equal(before)
    assert problem(model) is None
    model.config.rope_parameters["rope_theta"] = 5e5
    assert "inv_freq" in problem(model)


def each_rope(config, changes):
    rope = config.rope_parameters
    for own in [rope] if "rope_type" in rope else rope.values():
        own.update(changes)


def setting(name, value):
    return lambda config, times: hasattr(config, name) and setattr(config, name, value(times))


EDITS = {
    "rope_theta": lambda config, times: each_rope(config, {"rope_theta": 1e4 * times}),
    "rope_type": lambda config, times: each_rope(config, {"rope_type": "linear", "factor": times}),
    "eps": setting("rms_norm_eps", lambda times: 0.01 * times),
    "layernorm": setting("layer_norm_eps", lambda times: 0.01 * times),
    "sliding_window": setting("sliding_window", lambda times: int(8 * times)),
    "scaling": setting("query_pre_attn_scalar", lambda times: int(32 * times)),
    "routed_scaling_factor": setting("routed_scaling_factor", lambda times: 3 * times),
    "top_k": setting("num_experts_per_tok", lambda _: 1),
    "norm_topk_prob": setting("norm_topk_prob", lambda times: times > 2),
    "act": setting("hidden_act", lambda _: "relu"),
    "use_parallel_residual": setting("use_parallel_residual", lambda _: False),
    "dropout": setting("attention_dropout", lambda times: times / 10),
}


@settings(max_examples=40)
@given(
    st.sampled_from(
        ["llama-yarn", "gemma3-vision", "olmo3", "gpt-neox", "qwen-moe", "deepseek-moe"]
    ),
    st.sampled_from(sorted(EDITS)),
    st.floats(1.1, 6),
    st.booleans(),
)
@torch.no_grad()
def test_an_edit_is_named_if_and_only_if_it_changes_the_logits(family, edit, times, rounded):
    live = copy.deepcopy(family_model(family)).eval()  # or an edit would reach the family's table
    EDITS[edit](live.config.get_text_config(), times)
    rebuilt = type(live)(copy.deepcopy(live.config)).eval()
    rebuilt.load_state_dict(live.state_dict())
    same = live(TOKENS).logits.equal(rebuilt(TOKENS).logits)
    found = problem(live.bfloat16() if rounded else live)
    if not same:
        assert edit in found
    elif edit != "sliding_window":  # which the mask takes from the config, and FlashAttention not
        assert found is None


def test_a_run_is_refused_at_its_start_and_a_later_change_costs_the_snapshot(tmp_path):
    model = tiny_model(rope_parameters=dict(THETA))
    open_snapshot(export(model, tmp_path / "right"))
    model.model.layers[1].self_attn.scaling = 0.5
    with pytest.raises(EvaluationError, match=r"layers\.1\.self_attn\.scaling is 0\.5, but"):
        open_snapshot(export(model, tmp_path / "wrong"))
    for scaling, named in ((YARN, "lost their"), (THETA | YARN, "table does not follow .*")):
        model = tiny_model(rope_parameters=dict(THETA))
        model.config.rope_scaling = dict(scaling)
        describe_model(tmp_path, model, tiny_tokenizer(), find_shards(model, 0, 1), None)
        with pytest.raises(UsageError, match=f"{named}.rope_theta"):
            open_model(tmp_path, False)


@pytest.mark.parametrize(
    ("added", "refused"),
    [
        ({"rope_scaling": YARN}, True),
        ({"rope_theta": 1e6}, False),  # as a model that was built from it has not used it
        ({"rope_scaling": YARN | {"rope_theta": 5e5}}, False),
        ({"rope_scaling": YARN, "rope_theta": 5e5}, False),
        ({"rope_scaling": None, "rope_theta": 500_000}, False),
    ],
)
def test_a_config_file_whose_rope_theta_would_be_lost_is_refused(added, refused, tmp_path, caplog):
    saved = json.loads(tiny_model(rope_parameters=dict(THETA)).config.to_json_string())
    (tmp_path / "config.json").write_text(json.dumps(saved | added))
    if refused:
        with pytest.raises(UsageError, match="rope_theta"):
            load_config(tmp_path, False)
    else:
        assert load_config(tmp_path, False).rope_parameters["rope_theta"] == 5e5
        assert ("rope_theta as" in caplog.text) == (added.get("rope_theta") == 1e6)

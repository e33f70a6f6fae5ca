"""A saved checkpoint is scored as it is, or refused with the cause."""

import json

import pytest
import torch
from families import family_model
from layout_checks import assert_same_tensors, tensors_in
from safetensors.torch import load_file, save_file
from support import FEW_ITEMS, aptbench, flags, save_checkpoint, tiny_model, tiny_tokenizer
from transformers import AutoConfig

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.weights.model_config import model_context
from aptbench_callback.weights.model_weights import SavedWeights


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(file).items()}), file, {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def streamed(folder):
    layers = SavedWeights(folder, False).layers(torch.float32)
    return {name: tensor for layer in layers for name, tensor in layer.items()}


def loaded(folder):
    return SavedWeights(folder, False).new_model(torch.float32, None, lambda: None)


FAULTS = {
    "no use for model.layers.0.self_attn.q_proj.bias": lambda t: (
        t | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}
    ),
    "model.norm.weight is missing": lambda t: {k: t[k] for k in t.keys() - {"model.norm.weight"}},
    "embed_tokens.weight is 513 x 64, but the config makes it 512 x 64": lambda t: (
        t | {"model.embed_tokens.weight": torch.ones(513, 64)}
    ),
    "the prefix `_orig_mod.`": lambda t: {f"_orig_mod.{k}": v for k, v in t.items()},
    "the prefix `module.`": lambda t: {f"module.{k}": v for k, v in t.items()},
    "NaN": lambda t: t | {"model.norm.weight": torch.full((64,), torch.nan)},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_tensors_that_do_not_fit_the_config_are_named(cause, tmp_path):
    edit_tensors(folder := save_checkpoint(tmp_path / "model"), FAULTS[cause])
    with pytest.raises(EvaluationError, match=cause):
        streamed(folder)
    outcome = aptbench("eval", folder, "--output-dir", tmp_path / "run", *flags(FEW_ITEMS))
    assert (outcome.code, outcome.out) == (1, "")
    assert cause in " ".join(outcome.err.split())


def test_a_config_with_too_few_layers_is_refused(tmp_path):
    edit_config(save_checkpoint(tmp_path), num_hidden_layers=1)
    with pytest.raises(EvaluationError, match=r"no use for model.layers.1.* \(and 8 more\)"):
        streamed(tmp_path)


@pytest.mark.parametrize("fault", ["absent", "resized"])
def test_a_fault_in_one_expert_is_refused(fault, tmp_path):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    family_model("qwen-moe").save_pretrained(tmp_path)
    other = {name: torch.ones(5, 64)} if fault == "resized" else {}
    edit_tensors(tmp_path, lambda t: {k: v for k, v in t.items() if k != name} | other)
    with pytest.raises(EvaluationError, match=name):
        streamed(tmp_path)


def test_tensors_that_no_prediction_reads_are_passed_over(tmp_path):
    expected = tensors_in(save_checkpoint(tmp_path))
    unread = ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "x._extra_state"]
    edit_tensors(tmp_path, lambda t: t | {name: torch.ones(2) for name in unread})
    assert_same_tensors(streamed(tmp_path), expected)
    assert torch.equal(loaded(tmp_path).model.norm.weight, expected["model.norm.weight"])


def test_a_separate_head_is_used_although_the_config_ties_it(tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    edit_config(save_checkpoint(tmp_path, model), tie_word_embeddings=True)
    assert not SavedWeights(tmp_path, False).config.tie_word_embeddings
    assert_same_tensors(loaded(tmp_path).state_dict(), model.state_dict())


def test_the_index_decides_which_files_are_read_unless_a_single_file_rivals_it(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="150KB")
    expected, shard = tensors_in(tmp_path), next(tmp_path.glob("model-*"))
    stale = {name: tensor + 1 for name, tensor in expected.items()}
    save_file(stale, tmp_path / "model-00001-of-00009.safetensors")
    save_file(stale, tmp_path / "model_ema.safetensors")
    assert_same_tensors(streamed(tmp_path), expected)

    save_file(stale, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=r"both model.safetensors and .*index.json.*ambiguous"):
        streamed(tmp_path)
    (tmp_path / "model.safetensors").rename(shard)
    with pytest.raises(EvaluationError, match="overlap in model"):
        streamed(tmp_path)
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(EvaluationError, match=f"{shard.name} cannot be read .it is cut short"):
        streamed(tmp_path)
    shard.unlink()
    with pytest.raises(UsageError, match=f"names {shard.name}, which is missing"):
        streamed(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(UsageError, match=r"but no model.safetensors.index.json"):
        streamed(tmp_path)


def test_an_adapter_beside_the_model_is_refused(tmp_path):
    (save_checkpoint(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(UsageError, match="both a model and an adapter"):
        streamed(tmp_path)


def test_a_vision_model_is_scored_with_or_without_its_tower(tmp_path):
    model, tokens = family_model("qwen3.5-vision").eval(), torch.arange(9)[None]
    model.save_pretrained(tmp_path)
    for _ in range(2):
        torch.testing.assert_close(loaded(tmp_path)(tokens).logits, model(tokens).logits)
        edit_tensors(tmp_path, lambda t: {k: v for k, v in t.items() if "visual" not in k})


def test_loading_reports_progress(checkpoint):
    calls = []
    SavedWeights(checkpoint, False).new_model(torch.float32, None, lambda: calls.append(None))
    assert len(calls) >= len(tensors_in(checkpoint))


@pytest.mark.parametrize(
    ("length", "rope", "window"),
    [
        (128, {"rope_type": "yarn", "factor": 4.0}, 512),
        (128, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        (512, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        (512, {"rope_type": "linear", "factor": 4.0}, 512),
    ],
)
def test_yarn_extends_the_context_length_once(length, rope, window):
    config = AutoConfig.for_model("llama", max_position_embeddings=length, rope_scaling=rope)
    assert model_context(config) == window


def test_an_eos_that_the_tokenizer_appends_changes_no_prompt_and_no_score(tmp_path):
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    def score(folder):
        arguments = ["--output-dir", folder / "run", *flags(FEW_ITEMS), "--json"]
        [result] = aptbench("eval", folder, *arguments).lines
        return result["fingerprint"], result["items"]

    expected = score(save_checkpoint(tmp_path / "usual", style="bos"))
    appending = PreTrainedTokenizerFast.from_pretrained(tmp_path / "usual")
    special = [("<s>", 1), ("</s>", 2)]
    appending.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A </s>", special_tokens=special
    )
    assert appending.encode("a") == [*tiny_tokenizer("bos").encode("a"), 2]
    appending.save_pretrained(save_checkpoint(tmp_path / "appending"))
    assert score(tmp_path / "appending") == expected

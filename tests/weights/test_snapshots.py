"""From a live model to its slices, and from those to a model or a checkpoint's tensors."""

import resource
import weakref

import psutil
import pytest
import torch
from families import FAMILIES, family_model
from layout_checks import assert_export_equals, assert_same_tensors, export, joined, open_snapshot
from safetensors.torch import load_file
from support import tiny_model

from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training import exporter
from aptbench_callback.weights.model_weights import SavedWeights, streamed_model
from aptbench_callback.weights.shards import find_shards, snapshot_bytes, warning_for
from aptbench_callback.weights.slices import Slice, TensorReader, write_slices

OFFLINE_FAMILIES = [name for name in FAMILIES if name not in ("llama", "qwen2")]


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("family", OFFLINE_FAMILIES)
def test_a_snapshot_holds_the_weights_as_they_were_at_the_pause(family, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "BUCKET_BYTES", 4096)  # so that tensors lie in several
    model = family_model(family)
    expected = state_of(model)
    snapshot = export(
        model, tmp_path, then=lambda: [t.zero_() for t in model.state_dict().values()]
    )
    assert_export_equals(snapshot, expected)


@pytest.mark.parametrize("family", ["llama-yarn", "deepseek-moe", "mamba-hybrid"])
def test_casting_on_the_way_out_halves_the_bytes_and_changes_no_weight(family, tmp_path):
    """transformers keeps DeepSeek's router in float32, so the export must too."""
    model = family_model(family)
    model.save_pretrained(tmp_path / "saved")
    expected = type(model).from_pretrained(tmp_path / "saved", dtype=torch.bfloat16)
    snapshot = export(model, tmp_path / "snapshot", dtype="bfloat16")
    loaded = open_snapshot(snapshot).new_model(torch.bfloat16, None, lambda: None)
    assert_same_tensors(loaded.state_dict(), expected.state_dict())
    assert_same_tensors(loaded.named_buffers(), expected.named_buffers())
    [size] = (file.stat().st_size for file in snapshot.path.rglob("*.safetensors"))
    foreseen = snapshot_bytes(model, find_shards(model, 0, 1), "bfloat16")
    assert foreseen < size < 1.05 * 2 * model.num_parameters()


def test_the_slices_of_512_ranks_join_with_few_files_open(tmp_path):
    model = tiny_model(vocab_size=509, intermediate_size=33, num_hidden_layers=1)
    snapshot = export(model, tmp_path, world=512)
    assert len(snapshot.slices_files()) == 512
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 64, limits[1]))
    try:
        assert_export_equals(snapshot, state_of(model))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_layers_come_in_order_and_none_is_kept(tmp_path):
    model = tiny_model(num_hidden_layers=11, tie_word_embeddings=False)
    firsts, alive = [], []
    for layer in open_snapshot(export(model, tmp_path)).layers(torch.bfloat16):
        assert not any(reference() is not None for reference in alive)
        firsts.append(min(layer))
        alive += map(weakref.ref, layer.values())
        layer.clear()
    numbered = [f"model.layers.{number}.input_layernorm.weight" for number in range(11)]
    assert firsts == ["model.embed_tokens.weight", *numbered, "model.norm.weight", "lm_head.weight"]


@pytest.mark.parametrize("family", [*OFFLINE_FAMILIES, "tied"])
@torch.no_grad()
def test_a_streamed_model_gives_the_same_logits_and_holds_one_layer(family, tmp_path):
    model = (tiny_model() if family == "tied" else family_model(family)).eval()
    model.save_pretrained(tmp_path / "saved")
    tokens, held = torch.arange(3, 12)[None], []
    for weights in (
        open_snapshot(export(model, tmp_path)),
        SavedWeights(tmp_path / "saved", False),
    ):
        streamed = streamed_model(weights, torch.float32, lambda: None)
        streamed.get_output_embeddings().register_forward_pre_hook(
            lambda *_, m=streamed: held.append(sum(not p.isnan().all() for p in m.parameters()))
        )
        torch.testing.assert_close(streamed(tokens).logits, model(tokens).logits)
    assert held == [1, 1]


def test_a_bfloat16_checkpoint_streams_into_a_float32_pass_in_inference_mode(tmp_path):
    (model := tiny_model().bfloat16().eval()).save_pretrained(tmp_path)
    streamed = streamed_model(SavedWeights(tmp_path, False), torch.float32, lambda: None)
    rounded, tokens = tiny_model().eval(), torch.arange(3, 12)[None]
    rounded.load_state_dict(model.state_dict())
    with torch.inference_mode():
        torch.testing.assert_close(streamed(tokens).logits, rounded(tokens).logits)


def test_a_head_that_training_has_untied_is_scored_as_it_is(tmp_path):
    model = tiny_model()
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    assert_export_equals(export(model, tmp_path), state_of(model))


@pytest.mark.parametrize(
    ("runs", "problem"),
    [
        ([(0, 4), (4, 8)], None),
        ([(0, 4), (0, 4), (4, 8)], None),  # replicas of the same numbers
        ([(0, 6), (4, 8)], "rank-0.* and rank-1.* overlap in w"),
        ([(0, 8), (2, 4)], "overlap in w"),
        ([(0, 3), (4, 8)], "part of w is missing"),
        ([(0, 4), (4, 7)], "part of w is missing"),
        ([(0, 4), (4, 9)], "part of w is surplus"),
    ],
)
def test_slices_must_cover_a_tensor_exactly_once(runs, problem, tmp_path):
    snapshot, numbers = Snapshot(0, 1, tmp_path), torch.arange(9.0)
    for rank, (start, stop) in enumerate(runs):
        path = snapshot.slices_file(rank, 0)
        write_slices(path, [Slice("w", (2, 4), start, numbers[start:stop].split(3))])
        assert torch.equal(load_file(path)["w"], numbers[start:stop])  # it is a safetensors file
    if problem:
        with pytest.raises(EvaluationError, match=problem):
            joined(snapshot)
    else:
        assert torch.equal(joined(snapshot)["w"], numbers[:8].view(2, 4))


def test_ranks_that_disagree_about_the_same_slice_are_refused(tmp_path):
    for rank in range(2):
        write_slices(tmp_path / str(rank), [Slice("w", (2,), 0, [torch.full((2,), rank)])])
    with pytest.raises(EvaluationError, match="overlap in w"):
        TensorReader(list(tmp_path.iterdir()), sliced=True)


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "RAdam", "Reference", "Wrapper"])
def test_a_schedule_free_average_is_exported_and_training_is_untouched(kind, tmp_path):
    import schedulefree

    model, tokens = tiny_model(), torch.arange(16)[None]
    if kind == "Wrapper":
        optimizer = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), lr=0.1))
    else:
        name = "AdamWScheduleFreeReference" if kind == "Reference" else f"{kind}ScheduleFree"
        optimizer = getattr(schedulefree, name)(model.parameters(), lr=0.1)
    optimizer.train()
    for _ in range(7):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    training = state_of(model)
    snapshot = export(model, tmp_path / "training", optimizer=optimizer)
    assert_same_tensors(model.state_dict(), training)
    assert warning_for(optimizer, find_shards(model, 0, 1)) is None
    optimizer.eval()
    assert not torch.equal(model.lm_head.weight, training["lm_head.weight"])
    assert_same_tensors(joined(snapshot), model.state_dict())
    after = export(model, tmp_path / "evaluating", optimizer=optimizer)
    assert_same_tensors(joined(after), model.state_dict())


def test_other_weights_that_cannot_be_read_get_a_warning():
    from schedulefree import AdamWScheduleFree

    class WithEMA(torch.optim.SGD):
        def eval(self):
            raise AssertionError("this would change training")

    shards = find_shards(model := tiny_model(), 0, 1)
    assert warning_for(torch.optim.SGD(model.parameters()), shards) is None
    assert "WithEMA" in warning_for(WithEMA(model.parameters()), shards)
    partitions = [torch.nn.Parameter(torch.zeros(9))]  # as DeepSpeed gives it
    assert "training weights" in warning_for(AdamWScheduleFree(partitions), shards)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_only_nan_and_infinity_are_refused_however_large_the_weights(dtype, tmp_path):
    def read(*first):
        tensor = torch.full([1000], torch.finfo(dtype).max, dtype=dtype)
        tensor[: len(first)] = torch.tensor(first)
        write_slices(tmp_path / "slices", [Slice("w", (1000,), 0, [tensor])])
        TensorReader([tmp_path / "slices"], sliced=True).read({"w": (found := tensor.neg())})
        return found.equal(tensor)

    assert read()
    for first in ([torch.nan], [-torch.inf], [torch.inf, -torch.inf]):
        with pytest.raises(EvaluationError, match="NaN or infinity, in w"):
            read(*first)

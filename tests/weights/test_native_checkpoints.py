"""Checkpoints as trainers write them. test_layouts.py has real ones from several ranks."""

import itertools
import json
import os
import pickle
import shlex
import shutil
import sys
from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from families import family_model
from layout_checks import assert_weights_equal, open_checkpoint, tensors_in
from support import (
    FEW_ITEMS,
    aptbench,
    assert_same_records,
    descendants,
    flags,
    save_checkpoint,
    tiny_model,
)

from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.weights.checkpoint_formats import load_metadata, load_saved
from aptbench_callback.weights.checkpoint_steps import step_in_name
from aptbench_callback.weights.checkpoints import require_unchanged

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def evaluate(path, run, *more):
    return aptbench("eval", path, "--output-dir", run, *flags(FEW_ITEMS), "--json", *more)


def refusal(path, *more):
    outcome = evaluate(path, path.parent / "refused", *more)
    assert outcome.code in (1, 2)
    return " ".join(outcome.err.split())


def save_distributed(folder, state):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    return folder


def save_zero2(folder, weights, **more):
    (folder / "global_step7").mkdir(parents=True)
    torch.save({"module": weights, **more}, folder / "global_step7/mp_rank_00_model_states.pt")
    (folder / "latest").write_text("global_step7")
    return folder


def python(code):
    return f"{shlex.join([sys.executable, '-S', '-c', code])} {{checkpoint}} {{output}}"


@pytest.fixture(scope="module")
def usual(checkpoint, tmp_path_factory):
    return evaluate(checkpoint, tmp_path_factory.mktemp("usual")).lines[0]


@pytest.mark.parametrize(
    ("named", "inside", "step"),
    [
        ("iter_0001000", "iter_0001000/hf", 1000),
        ("iter_0001000/hf", "iter_0001000/hf", 1000),
        ("epoch_0_step_40", "epoch_0_step_40/model/consolidated", 40),
        ("global_step_5", "global_step_5/hf_ckpt", 5),
        ("step9", "step9-hf", 9),
    ],
)
def test_nested_weights_score_as_a_plain_folder(named, inside, step, checkpoint, usual, tmp_path):
    shutil.copytree(checkpoint, tmp_path / inside)
    (tmp_path / named).mkdir(exist_ok=True)
    (tmp_path / named / "__0_0.distcp").write_bytes(b"the trainer's own")
    [line] = evaluate(tmp_path / named, tmp_path / "run").lines
    assert (line["step"], line["source"]) == (step, str(tmp_path / inside))
    assert_same_records(line, usual, bits=1e-6)


LAYOUTS = {
    "bare": lambda weights: weights,
    "with an optimizer": lambda weights: {
        "app": {"model": weights, "optim": {"state": {k: {"m": v + 1} for k, v in weights.items()}}}
    },
    "flat, as torchtitan's": lambda weights: {
        **weights,
        "optimizer": {f"state.{k}.exp_avg": v + 1 for k, v in weights.items()},
        "train_state": {"step": torch.tensor(3)},
    },
    "compiled": lambda weights: {"model": {f"_orig_mod.{k}": v for k, v in weights.items()}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_is_found_in_a_distributed_checkpoint(layout, checkpoint, tmp_path):
    weights = tiny_model().state_dict()
    saved = save_distributed(tmp_path / "saved", LAYOUTS[layout](weights))
    opened = open_checkpoint(saved, checkpoint, tmp_path / "linked")
    assert_weights_equal(opened, weights, tmp_path / "hf")


@pytest.mark.parametrize("family", ["gpt-neox", "deepseek-moe", "gemma3-vision"])
@pytest.mark.parametrize("names", ["live", "saved"])
def test_both_of_hugging_faces_names_for_a_tensor_are_read(family, names, tmp_path):
    (model := family_model(family)).save_pretrained(config := tmp_path / "config")
    weights = model.state_dict() if names == "live" else tensors_in(config)
    opened = open_checkpoint(save_distributed(tmp_path / "saved", weights), config, tmp_path / "x")
    assert_weights_equal(opened, model.state_dict(), tmp_path / "hf")


def test_a_transposed_tensor_is_read(tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    model.config.save_pretrained(tmp_path / "config")
    weights = model.state_dict()
    stored = weights | {"lm_head.weight": weights["lm_head.weight"].T.contiguous().T}
    saved = save_zero2(tmp_path / "saved", stored)
    opened = open_checkpoint(saved, tmp_path / "config", tmp_path / "linked")
    assert_weights_equal(opened, weights, tmp_path / "hf")


def test_what_a_checkpoint_lacks_is_asked_for_and_then_taken(checkpoint, usual, tmp_path):
    saved = save_zero2(tmp_path / "saved", tiny_model().state_dict())
    tiny_model().config.save_pretrained(config := tmp_path / "config")
    assert "--model-config" in refusal(saved)
    assert "--tokenizer" in refusal(saved, "--model-config", config)
    [line] = evaluate(saved, tmp_path / "run", "--model-config", checkpoint).lines
    assert line["step"] == 7
    assert_same_records(line, usual, bits=1e-4)
    tiny_model(num_hidden_layers=1).config.save_pretrained(config)
    assert "no use for" in refusal(saved, "--model-config", config, "--tokenizer", checkpoint)


def test_other_names_are_never_guessed_at_nor_one_of_two_models(checkpoint, tmp_path):
    weights = tiny_model().state_dict()
    renamed = {k.replace("model.embed_tokens", "tok_embeddings"): v for k, v in weights.items()}
    said = refusal(save_distributed(tmp_path / "a", renamed), "--model-config", checkpoint)
    assert "it has tok_embeddings.weight" in said and "--convert" in said
    both = save_distributed(tmp_path / "b", {"model": weights, "ema": weights})
    assert "several models" in refusal(both, "--model-config", checkpoint)


@pytest.mark.parametrize("fault", ["no index", "no shard", "short shard", "short file", "NaN"])
def test_a_checkpoint_that_is_not_whole_is_not_scored(fault, checkpoint, tmp_path):
    weights, cause = tiny_model().state_dict(), "not whole"
    if fault == "NaN":
        weights["model.norm.weight"][3], cause = torch.nan, "NaN or infinity, in model.norm"
    saved = (save_zero2 if fault == "short file" else save_distributed)(tmp_path / "x", weights)
    file = max((p for p in saved.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    if "short" in fault:
        file.write_bytes(file.read_bytes()[:-50])
    elif fault == "no index":
        (saved / ".metadata").unlink()
    elif fault == "no shard":
        file.rename(saved / "__1_0.distcp")
    assert cause in refusal(saved, "--model-config", checkpoint)


@pytest.mark.parametrize("part", ["model", "optim"])
def test_a_zero3_checkpoint_waits_for_every_rank(part, checkpoint, tmp_path):
    (saved := tmp_path / "global_step7").mkdir()
    optimizer = {"partition_count": 2, "fp32_flat_groups": []}
    for rank, name in itertools.product((0, 1), ("model", "optim")):
        file = saved / f"zero_pp_rank_{rank}_mp_rank_00_{name}_states.pt"
        torch.save({"optimizer_state_dict": optimizer}, file)
    file = saved / f"zero_pp_rank_1_mp_rank_00_{part}_states.pt"
    file.write_bytes(file.read_bytes()[:-50])
    assert f"{file.name} is cut short" in refusal(saved, "--model-config", checkpoint)
    if part == "optim":
        file.unlink()
        assert "1 of 2 ranks have saved" in refusal(saved, "--model-config", checkpoint)
    assert not list(tmp_path.glob("refused/results/*"))


def test_a_file_that_is_written_again_while_it_is_read_is_not_scored(checkpoint, tmp_path):
    saved = save_distributed(tmp_path / "saved", tiny_model().state_dict())
    layers = open_checkpoint(saved, checkpoint, tmp_path / "linked").layers(torch.float32)
    next(layers)
    save_distributed(saved, tiny_model(seed=1).state_dict())
    with pytest.raises(EvaluationError, match="changed while it was being read"):
        require_unchanged(tmp_path / "linked")  # as before each result is stored


def test_a_step_is_read_from_a_name_and_a_size_is_never_taken_for_one():
    steps = {
        "0500": 500,
        "ckpt_7": 7,
        "step1000-tokens4B": 1000,
        "step1000_bf16": 1000,
        "epoch=0-step=40.ckpt": 40,
        "ckpt-7b-step1000": 1000,
        "checkpoint-2-iter_0000030": 30,
        "ba500": 500,
        "ep1-ba500-rank0.pt": 500,
        "mamba2": None,
        "ckpt_1.5B": None,
        "step10k": None,
        "writer2": None,
    }
    assert {name: step_in_name(name) for name in steps} == steps


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("place", ["ZeRO", "index", "tensor", "unread value"])
def test_a_pickled_call_is_refused_and_never_run(place, checkpoint, tmp_path):
    weights, call = tiny_model().state_dict(), Call(os.mkdir, str(tmp_path / "ran"))
    saved = tmp_path / "saved"
    if place == "ZeRO":
        save_zero2(saved, weights, client_state=call)
    else:
        save_distributed(saved, {"model": weights, "extra": call})
    if place == "index":
        (saved / ".metadata").write_bytes(pickle.dumps(call))
    elif place == "tensor":  # the index points to the call where a tensor should be
        metadata = dcp.FileSystemReader(saved).read_metadata()
        keys = {key.fqn: key for key in metadata.storage_data}
        places = metadata.storage_data
        places[keys["model.model.norm.weight"]] = places[keys["extra"]]
        (saved / ".metadata").write_bytes(pickle.dumps(metadata))
    if place == "unread value":
        assert evaluate(saved, tmp_path / "run", "--model-config", checkpoint).code == 0
    else:
        assert "pickled 'posix.mkdir'" in refusal(saved, "--model-config", checkpoint)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("named", [eval, torch.load, torch.storage._load_from_bytes, Call])
def test_only_the_listed_names_are_unpickled(named, tmp_path):
    torch.save(OrderedDict(value=named), tmp_path / "archive")
    for load, given in ((load_metadata, pickle.dumps(named)), (load_saved, tmp_path / "archive")):
        with pytest.raises(EvaluationError, match=f"refused.*{named.__name__}"):
            load(given)


def test_an_allowed_name_stands_for_nothing_that_acts(tmp_path):
    torch.save(call := Call(getattr, tmp_path, "rmdir"), tmp_path / "archive")
    assert not callable(load_metadata(pickle.dumps(call)))
    assert not callable(load_saved(tmp_path / "archive"))


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["config.json", "model_and_optim/__0_0.distcp"], "OLMo-core. Add --convert"),
        (["lit_model.pth"], "litgpt. Add --convert 'litgpt convert_from_litgpt"),
        (["common.pt", "__0_0.distcp", ".metadata"], "Megatron"),
        (["mp_rank_00/model_optim_rng.pt"], "Megatron"),
        (["checkpoint_metadata.json", "model/x/model_weight.safetensors"], "nanotron"),
        (["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"], "tensor, pipeline"),
        (["pytorch_model.bin"], "--convert"),
        (["hf/model.safetensors", "hf_ema/model.safetensors"], "`aptbench eval {}/hf`"),
    ],
)
def test_an_unreadable_checkpoint_is_named_with_the_command_for_it(files, said, tmp_path):
    for name in files:
        (file := tmp_path / "step_5" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("{}")
    assert said.format(tmp_path / "step_5") in refusal(tmp_path / "step_5")
    watched = aptbench("watch", tmp_path, "--once", *flags(FEW_ITEMS))
    assert watched.code == 2
    assert said.format(tmp_path / "step_5") in " ".join(watched.err.split())


def test_a_converter_gets_paths_as_they_are_and_its_product_is_deleted(checkpoint, usual, tmp_path):
    (saved := tmp_path / "a b;$(c) {output}/step-3").mkdir(parents=True)
    torch.save(tiny_model().state_dict(), saved / "own.pt")
    code = (
        "import shutil, sys; print('converting', sys.argv[1]);"
        "shutil.copy(sys.argv[1] + '/own.pt', sys.argv[2] + '/model.pth')"
    )
    run, more = tmp_path / "run", ["--convert", python(code), "--model-config", checkpoint]
    [line] = evaluate(saved, run, *more).lines
    assert (line["step"], line["source"]) == (3, str(saved))
    assert_same_records(line, usual, bits=1e-4)
    assert f"converting {saved}\n" in (run / "logs/convert.log").read_text()
    assert not list(run.rglob("model.pth"))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("cp {checkpoint}", "both placeholders"),
        ("cp {checkpoint} {output} && ls", "without a shell"),
        ("cp '{checkpoint} {output}", "cannot be split"),
        ("no-such-converter {checkpoint} {output}", "no program"),
        (python("raise KeyError('wq')"), "KeyError: 'wq'"),
        (python("pass"), "output cannot be read"),
        (python("import time; time.sleep(600)"), "had not finished"),
        (python("import sys; open(sys.argv[1] + '/own.pt', 'a').write('x')"), "changed while"),
    ],
)
def test_a_converter_that_cannot_work_is_named(command, cause, tmp_path):
    (saved := tmp_path / "step-3").mkdir()
    (saved / "own.pt").write_text("weights")
    limit = ["--sidecar-timeout-s=1"] * ("sleep" in command)
    assert cause in refusal(saved, "--convert", command, *limit)
    assert not descendants("time.sleep(600)")


def test_a_trainers_own_config_json_gives_way_to_model_config(checkpoint, usual, tmp_path):
    saved = save_checkpoint(tmp_path / "saved")
    (saved / "config.json").write_text(json.dumps({"model": {"d_model": 64}}))
    [line] = evaluate(saved, tmp_path / "run", "--model-config", checkpoint / "config.json").lines
    assert_same_records(line, usual, bits=1e-6)

import json
import subprocess
import sys

import pytest
from support import FEW_ITEMS, aptbench, flags, save_checkpoint, show, tiny_model


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    settings = ["--items=builtin", "--max-context=170", "--output-dir", folder]
    for step in (10, 20):
        assert aptbench("eval", checkpoint, *settings, "--step", step).code == 0
    return folder


def test_json_lines_have_the_promised_fields(run):
    result = show(run)[0]
    assert (result["step"], result["status"]) == (10, "ok")
    assert {"planning", "action", "atomic", "swe", "dr", "overall", "dr_bpb"} <= result[
        "scores"
    ].keys()
    assert not result["comparable_with_paper"]
    promised = {"task", "row", "prediction", "correct", "skipped", "gold_bits", "gold_bytes"}
    assert all(promised <= item.keys() for item in result["items"])
    skipped = [item for item in result["items"] if item["skipped"]]
    assert 0 < len(skipped) < len(result["items"]) == 132
    assert result["details"]["overall"]["scored"] == 132 - len(skipped)
    assert all(item["correct"] is None for item in skipped)


def test_show_prints_curves_and_coverage_without_torch(run):
    script = (
        "import sys; sys.modules['torch'] = None; import aptbench_callback.cli.app as a; a.main()"
    )
    shown = subprocess.run(
        [sys.executable, "-c", script, "show", run], capture_output=True, text=True
    )
    assert shown.returncode == 0, shown.stderr
    for text in ("bits per byte", "95% interval", "/132 rows", "no better", "not APTBench scores"):
        assert text in shown.stdout


@pytest.mark.slow
def test_other_settings_in_the_same_folder_get_other_names(checkpoint, tmp_path):
    def series(step, *more):
        arguments = [checkpoint, "--output-dir", tmp_path, *flags(FEW_ITEMS), *more, "--json"]
        [line] = aptbench("eval", *arguments, f"--step={step}").lines
        assert "planning" in line["scores"]
        return line["series"]

    controls = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for file in controls:
        file.write_text(file.name)
    assert series(1) == series(2, "--rank-options", "--control", controls[0]) == ""
    assert len({"", series(3, "--limit=1"), series(4, "--control", controls[1])}) == 3
    assert ["planning" in line["scores"] for line in show(tmp_path)] == [True, True, False, False]


def test_bad_checkpoints_give_a_message_and_no_traceback(tmp_path):
    def evaluate(folder):
        return aptbench("eval", folder, "--output-dir", tmp_path / "run", *flags(FEW_ITEMS))

    assert (
        "another model's"
        in evaluate(save_checkpoint(tmp_path / "a", tiny_model(vocab_size=99))).err
    )
    (save_checkpoint(tmp_path / "b") / "model.safetensors").write_bytes(b"cut")
    assert evaluate(tmp_path / "b").code == 1
    assert show(tmp_path / "run")[0]["status"] == "failed"
    assert "holds checkpoints" in evaluate(tmp_path).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "./nowhere", "--output-dir", "{run}"], "not a folder"),
        (["eval", "{run}", "--output-dir", "{run}"], "no model.safetensors"),
        (["eval", "{model}"], "--output-dir"),
        (["eval", "{model}", "--output-dir", "{run}", "--limit=none"], "limit"),
        (["eval", "{model}", "--output-dir", "{run}", "--items=builtin", "--rows=90:99"], "rows"),
        (
            ["eval", "{model}", "--output-dir", "{run}", "--items=builtin", "--backend=vllm"],
            "no vLLM",
        ),
        (["eval", "{model}", "--output-dir", "{run}", "--items=builtin", "--control=x"], "control"),
        (["items", "list", "--items", "{model}"], "no tasks.yaml"),
        (["items", "prompts", "--items=builtin"], "--model"),
        (["show", "{model}"], "not a run folder"),
        (["watch", "{model}", "--once", "--items=builtin"], "no checkpoint folder"),
    ],
)
def test_a_mistake_exits_2_with_one_message(arguments, cause, checkpoint, tmp_path):
    outcome = aptbench(*(part.format(run=tmp_path, model=checkpoint) for part in arguments))
    assert (outcome.code, outcome.out) == (2, "")
    assert cause in outcome.err
    assert outcome.err.count("\n") == 1


def test_another_models_result_is_never_replaced(run, checkpoint, tmp_path):
    (tmp_path / "other").symlink_to(checkpoint)
    refused = aptbench("eval", tmp_path / "other", "--output-dir", run, "--step=10")
    assert refused.code == 2
    assert "already holds step 10" in refused.err


def test_a_models_own_code_does_not_run_unless_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = save_checkpoint(tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\nraise ValueError('it ran')")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    for command in (
        ["eval", folder, "--output-dir", tmp_path],
        ["items", "list", "--model", folder],
    ):
        assert "needs trust_remote_code" in aptbench(*command, "--items=builtin").err
    assert not mark.exists()
    aptbench(*command, "--items=builtin", "--trust-remote-code")
    assert mark.exists()


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("wandb", ["sync"]),
        ("wandb_workspaces.workspaces", ["workspace", "--entity=a", "--dry-run", "--project"]),
    ],
)
def test_a_missing_extra_names_its_install_command(run, monkeypatch, module, command):
    monkeypatch.setitem(sys.modules, module, None)
    assert "pip install 'aptbench-callback[wandb]'" in aptbench(*command, run).err

"""`watch` beside a trainer that knows nothing of it."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import wandb_file
from support import (
    FEW_ITEMS,
    ROOT,
    aptbench,
    corpus,
    flags,
    missing,
    save_checkpoint,
    show,
    tiny_model,
    tiny_tokenizer,
    wait_for,
)

from aptbench_callback.items.item_sets import open_items
from aptbench_callback.items.tasks import render

pytestmark = pytest.mark.slow
COMMANDS = {"items": "builtin", "tasks": ["terminal/command"], "limit": 2}
# `make test-olmo-core` runs the other one.
TRAINER = os.environ.get("APTBENCH_TEST_TRAINER", "litgpt")
BIN = ROOT / ".venv-trainers/bin"


@contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def converter_flags(folder):
    if TRAINER == "olmo-core":
        program = [BIN / "python", ROOT / "examples/convert_olmo_core.py"]
        return ["--convert", shlex.join(map(str, program)) + " {checkpoint} {output}"]
    shape = {"num_attention_heads": 4, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    tiny_model(**shape).config.save_pretrained(folder / "config")
    command = f"{shlex.quote(str(BIN / 'litgpt'))} convert_from_litgpt {{checkpoint}} {{output}}"
    return ["--convert", command, "--model-config", folder / "config"]


def test_a_real_trainer_is_scored_while_it_trains_with_the_bits_of_its_own_pass(tmp_path):
    if not BIN.exists():
        missing("the trainers' environment (make install)")
    tokenizer, saves = tiny_tokenizer(), tmp_path / "saves"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    np.save(tmp_path / "tokens.npy", tokenizer.encode(corpus()))
    saves.mkdir()
    watch = [sys.executable, "-m", "aptbench_callback", "watch", saves, "--json", *flags(COMMANDS)]
    watch += [*converter_flags(tmp_path), "--wandb-project=pretraining"]
    train = [BIN / "python", ROOT / "tests/jobs/outside_trainer.py", TRAINER, tmp_path]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TORCH_COMPILE_DISABLE": "1"}
    with (
        running(train, stdin=subprocess.PIPE, env=environment) as training,
        (output := tmp_path / "output").open("w") as file,
        running(watch, stdout=file) as watching,
    ):

        def has_two_results():
            assert (training.poll(), watching.poll()) == (None, None)
            return output.read_text().count("\n") == 2

        wait_for(has_two_results, seconds=500)
        results = show(saves)
        assert [(line["step"], line["reason"]) for line in results] == [(2, None), (4, None)]
        items = open_items("builtin", COMMANDS["tasks"])
        [task], asked = items.tasks, []
        for record in results[0]["items"]:
            item = items.rows(task)[record["row"]]
            prompt = render(items.template(task), item, record["shots"])
            asked.append([tokenizer.encode(prompt), tokenizer.encode(f"{item.gold}\n")])
        training.communicate(json.dumps(asked), timeout=120)
        watching.terminate()  # as a job script ends it
        assert watching.wait(timeout=60) == 143

    expected = json.loads((tmp_path / "bits.json").read_text())
    found = {str(line["step"]): [item["gold_bits"] for item in line["items"]] for line in results}
    print(f"{TRAINER}: {expected}; watch: {found}")
    assert found == {step: pytest.approx(bits, abs=0.001) for step, bits in expected.items()}
    assert found["2"] != pytest.approx(found["4"], abs=0.1)
    assert not list((saves / "aptbench/spool").iterdir())
    [logged] = wandb_file.files(saves / "aptbench")
    assert [step for step, _ in wandb_file.curve(logged, "aptbench/overall_bpb")] == [2, 4]


def test_a_failed_conversion_costs_one_step_and_a_stop_is_left_in_a_file(tmp_path, monkeypatch):
    for step in (1, 2, 3, 4):
        save_checkpoint(tmp_path / f"iter_{step}/own")
        (tmp_path / f"iter_{step}/own/config.json").rename(tmp_path / f"iter_{step}/settings")
    (tmp_path / "iter_2/settings").unlink()
    code = (
        "import shutil, sys; _, own, output = sys.argv;"
        "shutil.copytree(own + '/own', output, dirs_exist_ok=True);"
        "shutil.copy(own + '/settings', output + '/config.json')"
    )
    convert = f"{shlex.join([sys.executable, '-S', '-c', code])} {{checkpoint}} {{output}}"
    monkeypatch.setenv("WANDB_RUN_ID", "the-trainers")
    run, rule = tmp_path / "aptbench", ["--early-stop-rule=target", "--early-stop-patience=1"]

    def watch(target):
        more = ["--convert", convert, *rule, f"--early-stop-target={target}", "--wandb-project=p"]
        return aptbench("watch", tmp_path, "--once", "--json", *flags(FEW_ITEMS), *more).lines

    lines = watch(1e6)
    assert [line["status"] for line in lines] == ["ok", "failed", "ok", "ok"]
    assert "FileNotFoundError" in lines[1]["reason"] and "convert.log" in lines[1]["reason"]
    assert (run / "STOP").read_text().startswith("At step 4, overall_bpb has reached its target")
    assert not list((run / "spool").iterdir())

    # Started again under a rule that does not fire, it tries only the failed step again.
    (tmp_path / "iter_2/settings").write_bytes((tmp_path / "iter_1/settings").read_bytes())
    assert [(line["step"], line["status"]) for line in watch(0.001)] == [(2, "ok")]
    assert (run / "logs/convert.log").read_text().count("\n$ ") == 5
    assert not (run / "STOP").exists()
    logs = wandb_file.files(run)
    [name] = {log.name for log in logs}
    assert "the-trainers" not in name
    rows = [row for log in logs for row in wandb_file.rows(log)]
    assert [row["aptbench/step"] for row in rows if "aptbench/overall_bpb" in row] == [1, 3, 4, 2]

"""The seven tasks that came after the paper."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb_file
from hypothesis import given
from hypothesis import strategies as st
from support import (
    SMOLLM,
    aptbench,
    json_lines,
    outside,
    show,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
)

from aptbench_callback import APTBenchCallback
from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.plan import fingerprint
from aptbench_callback.items.item_sets import official_manifest, open_items
from aptbench_callback.items.tasks import render, short_hash
from aptbench_callback.suites.aptbench.answers import extract, is_settled, options_of
from aptbench_callback.suites.aptbench.scores import definitions
from aptbench_callback.suites.aptbench.suite import APTBenchSuite


def test_every_prompt_has_the_references_hash():
    expected = json.loads(outside("reference/later_prompt_hashes.json").read_text())
    asked = ["--items", outside("aptbench-later"), "--protocol=official", "--json"]
    found = {}
    for line in aptbench("items", "prompts", *asked).lines:
        found.setdefault(line["task"], []).append(short_hash(line["prompt"]))
    assert {task: found[task] for task in expected} == expected
    assert sorted(map(len, found.values())) == [197, 565, 697, 1101, 1198, 1448]


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "group"),
    [
        ("transformers", "agentic_math"),
        pytest.param("transformers", "tool", marks=pytest.mark.extended),
        pytest.param("vllm", "agentic_math", marks=[pytest.mark.vllm, pytest.mark.extended]),
    ],
)
def test_smollm2_gives_the_reference_predictions(backend, group, tmp_path, request):
    expected = json_lines(outside("reference/later_smollm2_135m.jsonl").read_text())
    options = ["--items", outside("aptbench-later"), "--protocol=official", f"--backend={backend}"]
    if backend == "vllm":
        options += ["--sidecar-python", request.getfixturevalue("vllm_python")]
        expected = [line for line in expected if line["row"] < 3]
    for task in {line["task"] for line in expected if line["task"].startswith(group)}:
        own = [
            (line["row"], line["prediction"], line["correct"])
            for line in expected
            if line["task"] == task
        ]
        chosen = [f"--tasks={task}", f"--rows={own[0][0]}:{own[-1][0] + 1}", "--dtype=float32"]
        [result] = aptbench(
            "eval", SMOLLM, *options, *chosen, "--output-dir", tmp_path / task, "--json"
        ).lines
        assert [(i["row"], i["prediction"], i["correct"]) for i in result["items"]] == own


@pytest.mark.parametrize(
    ("kind", "letters", "output", "prediction"),
    [
        ("letter", "ABCD", "**b**) or C)", "B"),
        ("letter", "ABCD", "E) then d: this", "D"),
        ("letter", "ABCDE", "CAB. e", "E"),
        ("letter", "ABCDE", "B.", None),
        ("verdict", "", "incorrect, so *Wrong*##", "wrong"),
        ("verdict", "", "correctly", None),
        ("verdict", "", "CORRECT", "correct"),
    ],
)
def test_the_new_answers_are_read_as_the_reference_reads_them(kind, letters, output, prediction):
    assert extract(kind, output, letters) == prediction


OUTPUTS = st.lists(st.sampled_from([*"Ade*): \n.#", "correct", "wrong", "ly"])).map("".join)


@given(OUTPUTS, OUTPUTS, st.sampled_from([("letter", "ABCD"), ("verdict", "")]))
def test_no_later_text_changes_a_settled_answer(output, more, rule):
    if is_settled(rule[0], output, rule[1]):
        assert (
            extract(rule[0], output + more, rule[1])
            == extract(rule[0], output, rule[1])
            is not None
        )


def test_their_quirks_are_kept():
    items = open_items(str(outside("aptbench-later")), ["*planning_single", "*bfcl_v4_api_param"])
    planning, parameters = items.tasks
    template, row = items.template(planning), items.rows(planning)[0]
    assert render(template, row, 0).startswith("Solving math") and len(template.shots) == 3
    assert options_of(row)[row.gold] == "Concept_Understanding_Tool"
    assert len({row.cluster for row in items.rows(parameters)}) == 196
    [line] = aptbench(
        "items", "audit", "--items", items.root, "--tasks", parameters.name, "--json"
    ).lines
    assert [found["row"] for found in line["findings"]["in_shots"]] == [*range(7), *range(35, 39)]


def test_all_24_are_downloaded_and_verified_and_move_no_curve_of_the_17(tmp_path, monkeypatch):
    for name in ("aptbench", "aptbench-later"):
        shutil.copytree(
            outside(name), tmp_path / "served", dirs_exist_ok=True, copy_function=shutil.copyfile
        )
    (tmp_path / "served/data/tool/bfcl_v4_api_select/input_data.jsonl").write_text("{}")

    def suite(items, tasks):
        settings = load_settings({"items": items, "tasks": tasks, "rows": "0:20"})
        return APTBenchSuite(tiny_tokenizer(), settings, 4096)

    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("APTBENCH_ITEMS_URL", f"http://127.0.0.1:{server.server_port}")
        old, new = (
            suite("official", "env_setup/action"),
            suite("official-24", "env_setup/action,math"),
        )
        refused = aptbench("items", "fetch", "--items=official-24", "--tasks=*v4_api_select")
        server.shutdown()
    assert "does not match its pinned id" in refused.err
    assert "`aptbench items fetch --items official-24`" in refused.err
    assert len(new.tasks()) == 4 and fingerprint(new.only(old.tasks())) == fingerprint(old)
    paper, whole = (
        definitions(official_manifest(name).tasks) for name in ("official", "official-24")
    )
    assert {key for key in whole if whole[key] != paper.get(key)} == {
        "tool",
        "tool_bpb",
        "math",
        "math_bpb",
        "unreadable",
    }
    assert not list(tmp_path.glob(f"cache/{official_manifest().commit}/data/agentic_math"))


@pytest.mark.slow
def test_training_logs_tool_and_math_curves(tmp_path):
    import wandb

    callback = APTBenchCallback(
        items=outside("aptbench-later"), rows="10:16", limit=2, mode="blocking"
    )
    with wandb.init(dir=tmp_path):
        tiny_trainer(
            tmp_path, [callback], steps=1, model=tiny_model(max_position_embeddings=2048)
        ).train()
    results, [file] = show(tmp_path), wandb_file.files(tmp_path)
    for key in ("tool", "math", "tool_bpb", "math_bpb"):
        assert wandb_file.curve(file, f"aptbench/{key}") == [
            (r["step"], r["scores"][key]) for r in results
        ]
    assert (
        "tool/bfcl_v4_api_param:rouge1" in results[-1]["scores"]
        and "overall" not in results[-1]["scores"]
    )
    assert "on tool_bpb" in aptbench("compare", f"{tmp_path}@0", f"{tmp_path}@1").out

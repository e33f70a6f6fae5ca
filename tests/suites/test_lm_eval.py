"""Tasks of lm-evaluation-harness, from local files."""

import json
import math
import os
import random
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness_checks import (
    CHOICE,
    GENERATION,
    PERPLEXITY,
    WINDOW,
    assert_equal_to_the_command,
    choice_rows,
    command_results,
    require_harness,
    text_rows,
    without_builtin_tasks,
    write_task,
    write_tasks,
)
from support import (
    FEW_ITEMS,
    ROOT,
    aptbench,
    flags,
    save_checkpoint,
    show,
    tiny_model,
    tiny_tokenizer,
)

from aptbench_callback import UsageError
from aptbench_callback.backends.base import Response
from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.plan import fingerprint
from aptbench_callback.items.download import UnreachableError
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.lm_eval.suite import HarnessSuite
from aptbench_callback.suites.registry import check_settings, key_info
from aptbench_callback.trackers.base import to_row
from aptbench_callback.trackers.console import log_line

WRITTEN = [{"text": "Say yes:", "answer": "yes"}, {"text": "Say no:", "answer": "no"}]


@pytest.fixture(autouse=True)
def harness():
    require_harness()


def evaluate(model, run, tasks, *more, items=None):
    chosen = flags(
        {"backend": "transformers", "max_context": WINDOW} | (items or {"items": "none"})
    )
    arguments = ["--output-dir", run, "--lm-eval-tasks", ",".join(tasks), "--json", *more]
    [result] = aptbench("eval", model, *chosen, *arguments).lines
    return result


def suite_of(*tasks, window=WINDOW, **settings):
    settings = load_settings({"items": "none", "lm_eval_tasks": list(tasks), **settings})
    return HarnessSuite(tiny_tokenizer(), settings, window)


def scores_of(suite):
    """Of a model that finds every token equally likely, and always writes token 70."""

    def ask(requests):
        return [
            Response([70] * r.max_new_tokens, [[-5.0] * len(c) for c in r.continuations])
            for r in requests
        ]

    return suite.scores(suite.run(ask))


@pytest.mark.slow
@pytest.mark.parametrize("style", ["plain", "sentencepiece"])
def test_each_kind_of_task_scores_as_under_the_lm_eval_command(style, tmp_path, caplog):
    model = tiny_model(max_position_embeddings=WINDOW)
    checkpoint = save_checkpoint(tmp_path / "model", model, style)
    tasks = write_tasks(tmp_path / "tasks", model, style)
    result = evaluate(checkpoint, tmp_path / "run", tasks)
    assert_equal_to_the_command(
        result["scores"], result["items"], checkpoint, tasks, tmp_path / "command"
    )
    assert "lose their start, as in the harness" in caplog.text
    assert "1 of 5 in lm_eval/write" in caplog.text
    details = result["details"]
    without = {key.partition(":")[2] for key, own in details.items() if own["low"] is None}
    assert without == {"f1", "chrf,whole", "chrf,word"}
    assert all(
        own["low"] < result["scores"][key] < own["high"] or own["low"] == 0
        for key, own in details.items()
        if own["low"] is not None
    )
    assert details["lm_eval/choice:acc"]["chance"] == 0.5


@pytest.mark.slow
def test_groups_average_as_under_the_command_and_are_compared(tmp_path, checkpoint):
    folder = tmp_path / "tasks"
    write_task(folder, "small", choice_rows(5, 1), **CHOICE)
    write_task(folder, "large", choice_rows(15, 2), **CHOICE)
    means = [{"metric": "acc"}, {"metric": "acc_norm", "weight_by_size": False}]
    group = {"group": "both", "task": ["small", "large"], "aggregate_metric_list": means}
    (file := folder / "both.yaml").write_text(yaml.safe_dump(group))
    other = save_checkpoint(tmp_path / "other", tiny_model(seed=1))
    with without_builtin_tasks():
        a, b = (
            evaluate(m, tmp_path / n, [str(file)]) for m, n in ((checkpoint, "a"), (other, "b"))
        )
    expected, _ = command_results(
        checkpoint, ["both"], tmp_path / "out", "--include_path", str(folder)
    )
    assert {k.replace("both/", ""): v for k, v in a["scores"].items()} == pytest.approx(expected)
    assert a["scores"]["lm_eval/both/small:acc"] != a["scores"]["lm_eval/both/large:acc"]

    lines = aptbench("compare", tmp_path / "a", tmp_path / "b", "--json").lines
    assert {line["key"]: line["a"] for line in lines} == pytest.approx(a["scores"])
    assert {line["key"]: line["b"] for line in lines} == pytest.approx(b["scores"])
    assert [line["notes"] for line in lines if "notes" in line] == [[]]
    logged = log_line(RunFolder(tmp_path / "a").evaluations()[-1], {})
    assert "lm_eval/both:acc " in logged and "small" not in logged


@pytest.mark.parametrize("member", ["both", "tagged"])
def test_a_groups_options_reach_all_the_tasks_of_a_member(member, tmp_path):
    for name in ("one", "two"):
        write_task(tmp_path, name, choice_rows(4), ["acc"], **CHOICE, tag="tagged")
    (tmp_path / "both.yaml").write_text("group: both\ntask: [one, two]\n")
    file = tmp_path / "mine.yaml"
    with without_builtin_tasks():
        file.write_text(f"group: mine\ntask:\n- task: {member}\n  num_fewshot: 2\n")
        with pytest.raises(UsageError, match=f"only one task. List it as `- {member}`"):
            suite_of(str(file))
        file.write_text(f"group: mine\nnum_fewshot: 2\ntask:\n- {member}\n")
        questions = suite_of(str(file)).questions()
    shots = {task: rows[0].count("Q:") - 1 for task, rows in questions.items()}
    assert shots == {"lm_eval/one": 2, "lm_eval/two": 2}


def test_compare_stop_rules_and_reports_read_the_items(tmp_path, checkpoint):
    tasks = [
        write_task(tmp_path, "read", text_rows(12), **PERPLEXITY),
        write_task(tmp_path, "choice", choice_rows(6, choices=2), ["acc", "f1"], **CHOICE),
    ]
    bpb, perplexity = "lm_eval/read:bits_per_byte", "lm_eval/read:byte_perplexity"
    flat = save_checkpoint(tmp_path / "flat", tiny_model(initializer_range=0.02))
    rule = {"rule": "plateau", "key": perplexity, "min_delta": 1, "patience": 3}
    (config := tmp_path / "config.yaml").write_text(json.dumps({"early_stop": rule}))
    control = ["--control", ROOT / "items/builtin/terminal/plan.txt", "--config", config]
    runs = tmp_path / "a", tmp_path / "b"
    a = evaluate(checkpoint, runs[0], tasks, *control, "--step", 1)
    for step in range(1, 7):
        b = evaluate(flat, runs[1], tasks, *control, "--step", step)
    assert b["stop"] and not a["stop"]
    assert to_row(RunFolder(runs[1]).evaluations()[-1], {})[f"aptbench/{bpb}"] == b["scores"][bpb]

    arguments = ["--key", perplexity, "--net-of", "control_bpb", "--changes", 12, "--json"]
    lines = {line["key"]: line for line in aptbench("compare", *runs, *arguments).lines}
    for key in (bpb, perplexity, "lm_eval/read:word_perplexity", "lm_eval/choice:acc"):
        assert [lines[key]["a"], lines[key]["b"]] == pytest.approx(
            [r["scores"][key] for r in (a, b)]
        )
    assert lines[bpb]["verdict"] == lines[perplexity]["verdict"] == "b"
    ratios = [b["scores"][key] / a["scores"][key] for key in (bpb, "control_bpb")]
    assert lines[bpb]["net"]["difference"] == pytest.approx(ratios[0] - ratios[1])
    assert lines[perplexity]["net"]["difference"] is None
    changed = [change["b"] for change in lines[perplexity]["changes"]]
    assert min(changed) < b["scores"][perplexity] < max(changed)
    assert "lm_eval/choice:f1" not in lines
    assert "no value for each item: lm_eval/choice:f1." in " ".join(lines[perplexity]["notes"])

    assert bpb in aptbench("show", runs[1]).out
    assert aptbench("report", *runs, "--output", tmp_path / "report.html").code == 0
    assert "lm_eval/choice:acc" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_aptbenchs_scores_do_not_change(tmp_path, checkpoint):
    task = write_task(tmp_path, "choice", choice_rows(6), **CHOICE)
    items = FEW_ITEMS | {"max_context": 512}
    both = evaluate(checkpoint, tmp_path / "both", [task], items=items)
    [alone] = aptbench(
        "eval",
        checkpoint,
        *flags(items),
        "--backend=transformers",
        "--output-dir",
        tmp_path / "alone",
        "--json",
    ).lines
    assert {key: both["scores"][key] for key in alone["scores"]} == pytest.approx(
        alone["scores"], rel=1e-5
    )
    assert both["fingerprint"] == alone["fingerprint"] != both["lm_eval"]
    assert [both["details"]["lm_eval/choice:acc"][n] for n in ("scored", "total")] == [2, 6]


def test_a_metric_never_implies_the_wrong_direction_or_range(tmp_path):
    (tmp_path / "own.py").write_text(
        "def process(doc, results):\n"
        "    size = len(doc.pop('answer'))\n"
        "    return {'errors': size, 'acc': 25 * size, 'longest': size, 'undeclared': size}\n"
        "def most(values):\n"
        "    return max(values)\n"
    )
    metrics = [
        {"metric": "errors", "aggregation": "mean", "higher_is_better": False},
        {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
        {"metric": "longest", "aggregation": "!function own.most", "higher_is_better": True},
    ]
    own = {"process_results": "!function own.process", "generation_kwargs": {"max_gen_toks": 2}}
    suite = suite_of(write_task(tmp_path, "own", WRITTEN, metrics, **GENERATION, **own))
    scores = scores_of(suite)
    found = {name.partition(":")[2]: (s.value, s.low is not None) for name, s in scores.items()}
    assert found == {
        "errors.lower": (2.5, True),
        "acc.higher": (62.5, True),
        "longest": (3, False),
        "undeclared": (2.5, False),
    }
    assert key_info("lm_eval/own:errors.lower").lower_is_better
    assert scores_of(suite) == scores


def test_a_perplexity_too_large_for_a_float_costs_no_other_score(tmp_path):
    rows = [{"text": "长" * count} for count in (60, 70)]
    scores = scores_of(suite_of(write_task(tmp_path, "read", rows, **PERPLEXITY)))
    assert {name.partition(":")[2]: score.value for name, score in scores.items()} == pytest.approx(
        {"bits_per_byte": 5 / math.log(2), "byte_perplexity": math.exp(5)}
    )


def test_the_fingerprint_follows_the_questions_and_their_scoring_alone(tmp_path):
    def of(folder, rows=None, **more):
        task = write_task(tmp_path / folder, "choice", rows or choice_rows(4), **CHOICE | more)
        return fingerprint(suite_of(task))

    random.seed(7)
    states = random.getstate(), np.random.get_state()[1].tolist()
    relabelled = [row | {"label": (row["label"] + 1) % 3} for row in choice_rows(4)]
    first = of("a", num_fewshot=1)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states
    assert first == of("moved", num_fewshot=1)
    assert len({first, of("b"), of("c", relabelled), of("d", metrics=["acc"])}) == 4


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"unsafe_code": True, "process_results": "!function absent.run"}, {}, "would run code"),
        ({"metrics": [{"metric": "code_eval", "hf_evaluate": True}]}, {}, "would run code"),
        ({"generation_kwargs": {"do_sample": True, "temperature": 1}}, {}, "sets do_sample"),
        ({"generation_kwargs": {"num_beams": 4}}, {}, "sets num_beams"),
        ({"generation_kwargs": {"max_gen_toks": WINDOW}}, {}, "leave no room for a prompt"),
        ({}, {"likelihood_only": True}, "generates text"),
        ({"doc_to_image": "text"}, {}, "only text is scored"),
        ({"doc_to_text": "{{absent}}"}, {}, "cannot load .*'absent' is undefined"),
        ({"task": None}, {}, "needs a name"),
        ({"process_results": "!function os.getcwd"}, {}, "cannot be scored. TypeError"),
        ({"output_type": "loglikelihood", "doc_to_target": "{{''}}"}, {}, "adds no token"),
        (
            {},
            {"early_stop": {"rule": "target", "target": 1, "key": "lm_eval/own:exactmatch"}},
            "Did you mean lm_eval/own:exact_match",
        ),
        (
            {"metrics": ["chrf"]},
            {"early_stop": {"rule": "target", "target": 1, "key": "lm_eval/own:chrf"}},
            "chrf has no interval",
        ),
    ],
)
def test_a_task_that_cannot_be_scored_rightly_is_refused(config, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        suite_of(write_task(tmp_path, "own", WRITTEN, **GENERATION | config), **settings)


def test_unsafe_tasks_are_found_by_name_tag_and_group_before_their_code_is_loaded(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("group: mine\ntask:\n- task: humaneval\n")
    with without_builtin_tasks(but=["humaneval", "cruxeval", "hellaswag"]):
        for entry in ("humaneval", "cruxeval*", str(file)):
            with pytest.raises(UsageError, match="would run code that the model wrote"):
                suite_of(entry)
        with pytest.raises(UsageError, match=r"no task 'helaswag'\. Did you mean hellaswag\?"):
            suite_of("helaswag")
    assert not [name for name in sys.modules if name.startswith("lm_eval.tasks.humaneval")]


def own_task(folder, code):
    """Its function `judge` reads each answer."""
    (folder / "own.py").write_text(
        f"{code}\ndef process(doc, results):\n    return {{'acc': bool(judge(results[0]))}}\n"
    )
    more = {"process_results": "!function own.process", "generation_kwargs": {"max_gen_toks": 2}}
    return write_task(folder, "own", WRITTEN, **GENERATION, **more)


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ("def judge(text): return [eval(line) for line in text]", "eval"),
        ("import subprocess\ndef judge(text): subprocess.run(['true', text])", "subprocess.run"),
        ("from subprocess import run\ndef judge(text): run(['true', text])", "subprocess.."),
        ("def judge(text): import os; os.system('true')", "os.system"),
        ("def judge(text): from sympy import parse_expr; parse_expr(text)", "parse_expr"),
        ("import functools\n@functools.cache\ndef judge(text): exec(text)", "exec"),
        ("class Judge:\n def __call__(self, text): exec(text)\njudge = Judge()", "exec"),
        ("BY_KIND = {0: lambda t: exec(t)}\ndef judge(text): BY_KIND[0](text)", "exec"),
    ],
)
def test_an_unmarked_task_that_could_run_answers_is_refused(code, call, tmp_path):
    with pytest.raises(UsageError, match=rf"own could run code that the model wrote: .* {call}\."):
        suite_of(own_task(tmp_path, code))


def test_a_task_that_only_parses_answers_is_scored(tmp_path):
    code = (
        "import ast, collections, os, platform\n"
        "def judge(text):\n"
        "    answer = collections.namedtuple('Answer', 'eval')(ast.literal_eval(repr(text)))\n"
        "    return answer.eval and os.sep and platform.machine\n"
    )
    assert scores_of(suite_of(own_task(tmp_path, code)))["lm_eval/own:acc"].value == 1


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("score.math.utils_math", "parse_expr"),
        ("hendrycks_math.utils", None),
        ("drop.utils", None),
    ],
)
def test_the_harnesss_own_unmarked_code_is_read(module, call):
    from aptbench_callback.suites.lm_eval.tasks import running_call

    found = running_call(import_module(f"lm_eval.tasks.{module}").process_results)
    assert (found and found.split()[-1]) == call


def test_a_task_file_is_read_as_people_save_it(tmp_path):
    task = Path(write_task(tmp_path, "choice", choice_rows(3), **CHOICE))
    clean = fingerprint(suite_of(str(task)))
    (saved := tmp_path / "saved.yml").write_bytes(
        b"\xef\xbb\xbf" + task.read_bytes().replace(b"\n", b"\r\n")
    )
    assert fingerprint(suite_of(str(saved), str(saved))) == clean
    with pytest.raises(UsageError, match="two entries hold a task named choice"):
        suite_of(str(saved), str(task))
    with pytest.raises(UsageError, match=r"Cannot read .*absent\.yaml"):
        suite_of(str(tmp_path / "absent.yaml"))


def test_data_that_cannot_be_had_is_refused_before_training(tmp_path, monkeypatch):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        source = {"dataset_path": "nobody/nothing", "dataset_kwargs": None}
        task = write_task(tmp_path, "far", [], **CHOICE, **source)
        try:
            with pytest.raises(UnreachableError, match=r"cannot load \S+far\.yaml or its data"):
                check_settings(load_settings({"items": "none", "lm_eval_tasks": task}))
        finally:
            hub.shutdown()
    assert any("nobody/nothing" in path for path in asked)


TRAINING = """
import sys
from support import tiny_trainer
from aptbench_callback import APTBenchCallback

settings = {"items": "none", "lm_eval_tasks": sys.argv[2], "backend": "transformers"}
callback = APTBenchCallback(settings, every_steps=1, mode="blocking")
tiny_trainer(sys.argv[1], [callback], steps=2).train()
assert not [name for name in sys.modules if name.startswith("lm_eval")]
"""


@pytest.mark.slow
def test_training_gets_curves_and_never_imports_the_harness(tmp_path):
    (tmp_path / "own.py").write_text(
        "def docs(rows):\n"
        "    print('a task may print')\n"
        f"    open({str(tmp_path / 'prepared')!r}, 'a').write('.')\n"
        "    return rows\n"
    )
    task = write_task(
        tmp_path, "read", text_rows(3), **PERPLEXITY, process_docs="!function own.docs"
    )
    suite_of(task)
    once = (tmp_path / "prepared").stat().st_size
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run(
        [sys.executable, "-c", TRAINING, tmp_path / "run", task], env=environment, check=True
    )
    curve = [result["scores"]["lm_eval/read:bits_per_byte"] for result in show(tmp_path / "run")]
    assert len(curve) == 3 and curve[2] < curve[0]
    assert (tmp_path / "prepared").stat().st_size == 3 * once  # here, in the check, in the sidecar

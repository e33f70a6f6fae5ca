"""A task that is added later costs only its own tokens, and no other curve changes its name."""

import json
import shutil
from pathlib import Path

import pytest
import wandb_file
import yaml
from harness_checks import CHOICE, choice_rows, require_harness, write_task
from support import ROOT, aptbench, assert_same_records, save_checkpoint, show, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from aptbench_callback import load_results
from aptbench_callback.backends.hf.backend import TransformersBackend
from aptbench_callback.store.run_folder import RunFolder

PLAN, COMMAND, ERROR = (f"terminal/{name}" for name in ("plan", "command", "error"))


@pytest.fixture
def evaluate(monkeypatch, checkpoint, tmp_path):
    """Runs `eval`. Its line gets `tokens_run`, the size of all that the backend was asked."""
    run, sizes = TransformersBackend.run, []

    def counted(self, requests):
        sizes.extend(request.size for request in requests)
        return run(self, requests)

    monkeypatch.setattr(TransformersBackend, "run", counted)

    def command(folder, tasks, *flags, model=checkpoint, items="builtin", step=1):
        sizes.clear()
        given = [f"--items={items}", *([f"--tasks={','.join(tasks)}"] if tasks else []), *flags]
        given += ["--limit=2", "--backend=transformers", f"--step={step}", "--json"]
        [line] = aptbench("eval", model, "--output-dir", tmp_path / folder, *given).lines
        return line | {"tokens_run": sum(sizes)}

    return command


def steps_by_curve(run):
    table = load_results(run).scores
    return {key: list(rows.step) for key, rows in table.groupby("key")}


def assert_same_result(line, fresh):
    assert list(line["scores"]) == list(fresh["scores"])
    assert line["scores"] == pytest.approx(fresh["scores"], abs=1e-3)
    assert_same_records(line, fresh)


def drop_task_fingerprints(run):
    for path in run.glob("results/*.json"):
        stored = json.loads(path.read_text())
        del stored["tasks"], stored["suffixes"]
        path.write_text(json.dumps(stored))


def test_adding_one_task_to_ten_runs_only_its_tokens(evaluate, tmp_path):
    items = shutil.copytree(ROOT / "items/builtin", tmp_path / "items")
    manifest = yaml.safe_load((items / "tasks.yaml").read_text())
    manifest["tasks"] += [task | {"name": f"{task['name']}_too"} for task in manifest["tasks"][:5]]
    (items / "tasks.yaml").write_text(yaml.safe_dump(manifest))
    eleven = [task["name"] for task in manifest["tasks"]]
    ten = [name for name in eleven if name != ERROR]
    assert len(ten) == 10

    before, alone = evaluate("run", ten, items=items), evaluate("alone", [ERROR], items=items)
    fresh = evaluate("fresh", eleven, items=items)
    drop_task_fingerprints(shutil.copytree(tmp_path / "run", tmp_path / "older format"))
    for run in ("run", "older format"):
        added = evaluate(run, eleven, items=items)
        assert 0 < added["tokens_run"] == alone["tokens_run"] < before["tokens_run"] / 4
        assert_same_result(added, fresh)

        old, new = (line["scores"] for line in show(tmp_path / run))
        renamed = {name.partition("@")[0] for name in new if "@" in name}
        parts = [{k: own["parts"] for k, own in e["details"].items()} for e in (before, added)]
        assert renamed == {key for key in parts[0] if parts[0][key] != parts[1][key]}
        assert {"overall", "atomic_bpb"} <= renamed and {"planning", ERROR} <= new.keys()
        assert all(new[key] == old[key] for key in old.keys() - renamed)


def test_only_the_same_weights_scored_in_the_same_way_are_taken_over(evaluate, tmp_path):
    whole = evaluate("fresh", [PLAN, ERROR])["tokens_run"]
    model = save_checkpoint(tmp_path / "model")
    evaluate("saved again", [PLAN], model=model)
    save_checkpoint(model, tiny_model(seed=1))
    assert evaluate("saved again", [PLAN, ERROR], model=model)["tokens_run"] == whole
    evaluate("precision", [PLAN], "--dtype=bfloat16")
    assert evaluate("precision", [PLAN, ERROR])["tokens_run"] == whole
    assert all("@" in name for name in show(tmp_path / "precision")[-1]["scores"])
    evaluate("rows", [PLAN], "--rows=:1")
    drop_task_fingerprints(tmp_path / "rows")
    assert evaluate("rows", [PLAN, ERROR])["tokens_run"] == whole
    assert all("@" in name for name in show(tmp_path / "rows")[-1]["scores"])
    evaluate("damaged", [PLAN])
    next((tmp_path / "damaged").glob("results/*.items.parquet")).write_bytes(b"PAR1")
    assert evaluate("damaged", [PLAN, ERROR])["tokens_run"] == whole
    evaluate("ranks", [PLAN])
    assert f"{PLAN}:rank" in evaluate("ranks", [PLAN, ERROR], "--rank-options")["scores"]


def test_tasks_scored_apart_are_joined_and_taken_apart_for_nothing(evaluate, tmp_path):
    evaluate("run", [PLAN]), evaluate("run", [COMMAND, ERROR])
    joined = evaluate("run", [PLAN, COMMAND, ERROR])
    assert joined["tokens_run"] == evaluate("run", [COMMAND])["tokens_run"] == 0
    assert_same_result(joined, evaluate("fresh", [PLAN, COMMAND, ERROR]))
    curves = steps_by_curve(tmp_path / "run")
    assert curves[PLAN] == curves[COMMAND] == curves[ERROR] == [1]
    assert sum(name.startswith("overall_bpb") for name in curves) == 4


def test_a_control_text_is_added_alone_and_a_name_never_has_two_meanings(evaluate, tmp_path):
    def controls(**texts):
        for name, text in texts.items():
            (tmp_path / f"{name}-{len(text)}.txt").write_text(text)
        files = {name: str(tmp_path / f"{name}-{len(text)}.txt") for name, text in texts.items()}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"control": files}))
        return f"--config={tmp_path / 'config.yaml'}"

    evaluate("run", [PLAN], controls(prose="Some prose."))
    added = evaluate("run", [PLAN], controls(prose="Some prose.", code="x = 1"))
    assert (
        added["tokens_run"] == evaluate("b", [], controls(code="x = 1"), items="none")["tokens_run"]
    )
    assert not any("@" in name for name in steps_by_curve(tmp_path / "run"))
    evaluate("run", [PLAN], controls(prose="Some prose.", code="x = 1 + 2"), step=2)
    curves = steps_by_curve(tmp_path / "run")
    assert curves["control/code_bpb"] == [1]
    assert curves["control/code_bpb" + show(tmp_path / "run")[-1]["series"]] == [2]


def test_a_suite_that_takes_the_place_of_another_leaves_it_its_scores(evaluate, tmp_path):
    (tmp_path / "a.txt").write_text("Some prose.")
    runs = ROOT / "tests/samples/format-2"
    evaluate("run", [PLAN], f"--control={tmp_path / 'a.txt'}")
    evaluate("run", [PLAN], f"--trajectories={runs}/agent-runs", f"--outcomes={runs}/resolved.txt")
    curves = steps_by_curve(tmp_path / "run")
    assert curves["control_bpb"] == curves["trajectory_bpb"] == curves["overall"] == [1]


@pytest.mark.slow
def test_a_harness_task_is_added_alone(evaluate, tmp_path):
    require_harness()
    first, second = (
        write_task(tmp_path / "tasks", name, choice_rows(3, seed, 2), ["acc", "f1"], **CHOICE)
        for seed, name in enumerate(["first", "second"])
    )
    evaluate("run", [PLAN], f"--lm-eval-tasks={second}")
    drop_task_fingerprints(tmp_path / "run")
    both = f"--lm-eval-tasks={first},{second}"
    added, alone = evaluate("run", [PLAN], both), f"--lm-eval-tasks={first}"
    assert added["tokens_run"] == evaluate("alone", [], alone, items="none")["tokens_run"]
    fresh = evaluate("fresh", [PLAN], both)
    assert added["scores"] == pytest.approx(fresh["scores"], abs=1e-3)
    assert_same_records(added, fresh)
    assert not any("@" in name for name in steps_by_curve(tmp_path / "run"))


@pytest.mark.parametrize(
    "sample", sorted(ROOT.glob("tests/samples/format-*")), ids=lambda p: p.name
)
def test_the_curves_of_a_stored_run_go_on_beside_a_new_task(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "sample"))
    folder = "run/attempts/2/model"
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained("model")
    AutoTokenizer.from_pretrained(folder).save_pretrained("model")
    tasks = "--tasks=agent/next_action,agent/next_step,agent/final_answer"
    flags = ["--config=config.yaml", tasks, "--step=6", "--backend=transformers", "--json"]
    [line] = aptbench("eval", "model", "--output-dir=run", *flags).lines
    curves = steps_by_curve(Path("run"))
    assert curves["agent/next_action_bpb"] == [0, 2, 6]
    assert all(curves[key] == [0, 2, 6] for key in line["scores"] if key.startswith("control"))
    assert (curves["overall"], curves["overall" + line["series"]]) == ([0, 2], [6])


@pytest.mark.slow
def test_every_view_follows_a_curve_across_an_added_task(evaluate, tmp_path):
    for run in ("a", "b"):
        for step in range(1, 6):
            model = save_checkpoint(tmp_path / f"{run}{step}", tiny_model(seed=step + ord(run) * 9))
            if step < 5:
                evaluate(run, [COMMAND], model=model, step=step)
            if step > 3:
                evaluate(run, [COMMAND, ERROR], model=model, step=step)
    a, b, everywhere = tmp_path / "a", tmp_path / "b", [1, 2, 3, 4, 5]
    overall = "overall_bpb" + show(a)[-1]["series"]
    curves = steps_by_curve(a)
    assert (curves["action_bpb"], curves["overall_bpb"]) == (everywhere, [1, 2, 3, 4])
    assert curves[overall] == curves["atomic_bpb"] == [4, 5]

    headings = [line.split() for line in aptbench("show", a).out.split("\n") if "step " in line]
    assert sum("action_bpb" in line for line in headings) == 1

    def compared(key):
        lines = aptbench("compare", a, b, f"--key={key}", "--json").lines
        return {(e["step"], e["tasks"]) for e in lines if e["key"] == key and e["step"]}

    assert compared("action_bpb") == {(step, 1) for step in everywhere}
    assert compared("overall_bpb") == {(4, 2), (5, 2)}
    for runs in ([a], [a, b]):
        assert aptbench("report", *runs, f"--output={tmp_path / 'report.html'}").code == 0

    def looks(key):
        rule = [f"--early-stop-key={key}", "--early-stop-target=0.1", "--early-stop-rule=target"]
        rule.append("--early-stop-patience=3")
        return [line["step"] for line in aptbench("replay", a, *rule, "--json").lines]

    assert (looks("action_bpb"), looks("overall_bpb")) == ([3, 4, 5], [])

    assert aptbench("sync", a).code == 0
    [file] = wandb_file.files(a)
    for name in ("action_bpb", "overall_bpb", overall):
        assert [step for step, _ in wandb_file.curve(file, f"aptbench/{name}")] == curves[name]


def test_a_change_of_precision_starts_a_series_also_in_a_folder_that_mixed_them(evaluate, tmp_path):
    for step, dtype in enumerate(["float32", "bfloat16", "float32"]):
        evaluate("run", [COMMAND], f"--dtype={dtype}", step=step)
    run = tmp_path / "run"
    assert [line["series"] for line in show(run)] == ["", "@bfloat16", ""]
    for evaluation in RunFolder(run).evaluations():
        RunFolder(run).write(evaluation.model_copy(update={"series": ""}))
    evaluate("run", [COMMAND], "--dtype=bfloat16", step=3)
    curves = steps_by_curve(run)
    assert (curves["overall_bpb"], curves["overall_bpb@bfloat16"]) == ([0, 2], [1, 3])

    evaluate("float32", [COMMAND], "--dtype=float32", step=2)
    assert "Precision" not in aptbench("compare", run, tmp_path / "float32").out
    evaluate("bfloat16", [COMMAND], "--dtype=bfloat16", step=2)
    said = " ".join(aptbench("compare", tmp_path / "bfloat16", tmp_path / "float32").out.split())
    assert "transformers in bfloat16 and transformers in float32. Precision" in said

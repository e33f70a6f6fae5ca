"""`samples/format-N` is what a release wrote. Never write one again: add a folder beside it."""

import json
import shutil
from pathlib import Path

import pytest
from support import aptbench, assert_same_records, json_lines, show
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from aptbench_callback import APTBenchMonitor
from aptbench_callback.builder.build import BuildRecord
from aptbench_callback.builder.llm import Reply
from aptbench_callback.store.run_folder import RunFolder, read_log


@pytest.fixture(params=sorted(Path(__file__).parent.glob("samples/format-*")), ids=lambda p: p.name)
def sample(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "sample"))


def printed(name):
    return json_lines(Path(f"printed/{name}.jsonl").read_text(encoding="utf-8"))


def holds(found, expected):
    """Later releases may add fields."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    return found == expected


def test_a_resumed_run_opens_whole(sample):
    assert holds(show("run"), printed("show"))
    assert [row.step for row in read_log(RunFolder.open(Path("run")))] == [1, 2, 3, 4]
    assert aptbench("sync", "run", "--json").lines == [{"run_id": "sample", "published": 0}]
    assert aptbench("report", "run").code == 0
    [questions] = Path("run/questions").iterdir()
    assert "Case " in questions.read_text(encoding="utf-8")
    assert "Case " in Path("report.html").read_text(encoding="utf-8")


def test_a_run_with_an_added_task_and_a_launch_that_never_trained_opens_whole(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "samples/format-3")
    lines = show("amended")
    assert holds(lines, printed("amended"))
    assert [(line["step"], line["attempt"]) for line in lines] == [(0, 1), (2, 3), (3, 3)]
    assert {"agent/next_action_bpb", "overall" + lines[1]["series"]} <= lines[1]["scores"].keys()
    assert RunFolder(Path("amended")).attempts()[1].never_trained


@pytest.mark.slow
def test_its_snapshot_is_scored_as_its_release_scored_it_and_continues_its_curves(sample):
    [scored] = aptbench("watch", "run", "--once", "--backend=transformers", "--json").lines
    assert (scored["step"], scored["series"]) == (4, "")
    assert_same_records(scored, *printed("watch"))


@pytest.mark.slow
def test_a_run_resumes_its_curves_and_compares_with_a_new_one(sample):
    folder = "run/attempts/2/model"
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    given = {"model": model, "tokenizer": AutoTokenizer.from_pretrained(folder), "mode": "blocking"}
    for run, start in (("run", 4), ("new", 0)):
        with APTBenchMonitor("config.yaml", output_dir=run, start_step=start, **given) as monitor:
            monitor.step(6)
    resumed = show("run")
    assert holds(resumed[:2], printed("show"))
    assert [(line["step"], line["series"]) for line in resumed] == [(n, "") for n in (0, 2, 4, 6)]
    compared = aptbench("compare", "run", "new", "--json").lines
    gaps = {line["step"]: line["difference"] for line in compared if line["key"] == "overall_bpb"}
    start = show("new")[0]["scores"]["overall_bpb"] - resumed[0]["scores"]["overall_bpb"]
    assert gaps == pytest.approx({0: start, 6: 0}, abs=1e-5)


def test_built_items_with_a_config_and_exclusions_give_the_same_prompts(sample):
    prompts = aptbench("items", "prompts", "--config=config.yaml", "--protocol=official", "--json")
    assert holds(prompts.lines, printed("prompts"))
    assert BuildRecord.read(Path("items/build.json")).generator == "rules"
    assert Reply.read(Path("llm-reply.json")).text == "ls"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("run/attempts/1/attempt.json", "show run"),
        ("run/results/step-*2.attempt-1.json", "show run"),
        ("run/questions/*.json", "report run"),
        ("run/published/*.json", "sync run"),
        ("run/attempts/2/progress.json", "watch run --once"),
        ("run/spool/*/snapshot.json", "watch run --once"),
        ("run/attempts/2/model/layout.json", "watch run --once"),
        ("items/tasks.yaml", "items list --items=items"),
        ("items/build.json", "build llm-reply.json --output-dir=items"),
        ("exclude.json", "items list --config=config.yaml"),
        ("config.yaml", "items list --config=config.yaml"),
    ],
)
def test_a_newer_format_is_refused_and_nothing_is_lost(sample, pattern, command):
    [path] = Path().glob(pattern)
    text = path.read_text(encoding="utf-8")
    newer = (
        text.replace("format: ", "format: 9")
        if path.suffix == ".yaml"
        else json.dumps(json.loads(text) | {"format": 99})
    )
    path.write_text(newer, encoding="utf-8")
    before = set(Path().rglob("*.*"))
    outcome = aptbench(*command.split())
    assert outcome.code == 2
    assert path.name in outcome.err
    assert "Upgrade aptbench-callback" in outcome.err
    assert before <= set(Path().rglob("*.*"))

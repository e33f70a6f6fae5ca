"""Extensions come from other packages, and no code outside a suite names it."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file
from simulated_runs import METHOD
from support import (
    FEW_ITEMS,
    ROOT,
    aptbench,
    assert_same_records,
    flags,
    json_lines,
    save_checkpoint,
    show,
    tiny_model,
    tiny_trainer,
)

from aptbench_callback import APTBenchCallback, UsageError
from aptbench_callback.base import log
from aptbench_callback.config.loading import load_settings
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder, series_name
from aptbench_callback.suites.registry import all_suites, check_settings, key_info
from aptbench_callback.trackers.base import deserves_a_chart, to_row
from aptbench_callback.trackers.console import log_line
from aptbench_callback.weights.checkpoint_formats import formats


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The example, installed as pip does it, beside a package whose extensions are all broken."""
    target = tmp_path_factory.mktemp("packages")
    source = shutil.copytree(ROOT / "examples/counting", target / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", target, source], check=True
    )
    (about := target / "broken-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (about / "entry_points.txt").write_text(
        "[aptbench.suites]\nabsent = nowhere:Suite\nearly = broken:Early\nlate = broken:Late\n"
        "[aptbench.trackers]\nmute = nowhere:Tracker\n[aptbench.formats]\nodd = nowhere:Format\n"
    )
    (target / "broken.py").write_text(
        "from aptbench_counting import CountingSuite\n"
        "class Early(CountingSuite): name, keys, identity = 'early', (), lambda self: 1 / 0\n"
        "class Late(CountingSuite): name, keys, run = 'late', (), lambda self, ask: 1 / 0\n"
    )
    return target


@pytest.fixture
def extensions(packages, monkeypatch):
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    monkeypatch.setattr(log, "_warned", set())
    for found in (all_suites, formats):
        found.cache_clear()
    yield
    for found in (all_suites, formats):
        found.cache_clear()


@pytest.mark.slow
@pytest.mark.own_sidecar
def test_extensions_run_beside_training_and_broken_ones_cost_only_themselves(
    extensions, tmp_path, caplog
):
    chosen = {"counting": {"questions": 7}, "jsonl": {"path": str(tmp_path / "log.jsonl")}}
    broken = dict.fromkeys(["absent", "early", "late", "mute", "countign"])
    callback = APTBenchCallback(FEW_ITEMS, mode="blocking", extensions=chosen | broken)
    tiny_trainer(tmp_path, [callback], steps=1).train()
    lines, logged = show(tmp_path), json_lines((tmp_path / "log.jsonl").read_text())
    assert [line["details"]["counting_bpb"]["scored"] for line in lines] == [7, 7]
    for line, row in zip(lines, logged, strict=True):
        assert all(row[f"aptbench/{k}"] == line["scores"][k] for k in ("counting_bpb", "overall"))
    for name in ("extension absent", "extension early", "extension late", "Logging to mute"):
        assert f"{name} failed" in caplog.text
    assert "countign is not installed here. Did you mean counting?" in caplog.text


@pytest.mark.slow
def test_a_format_from_another_package_scores_as_the_same_weights_do(
    extensions, checkpoint, tmp_path, caplog
):
    folder = shutil.copytree(checkpoint, tmp_path / "saved")
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    np.savez(folder / "weights.npz", **{f"own-{name}": array for name, array in weights.items()})
    options = [*flags(FEW_ITEMS), "--extensions={npz: {prefix: own-}}", "--json", "--output-dir"]
    [ours] = aptbench("eval", folder, *options, tmp_path / "a").lines
    [plain] = aptbench("eval", checkpoint, *options, tmp_path / "b").lines
    assert_same_records(ours, plain, bits=1e-6)
    assert "counting" not in plain and "extension odd failed" in caplog.text


@pytest.mark.slow
def test_the_manuals_suite_gets_curves_a_verdict_a_report_and_a_stop(extensions, tmp_path):
    rule = {"rule": "target", "key": "counting_bpb", "target": 100, "patience": 1}
    settings = {"items": "none", "extensions": {"counting": {}}, "early_stop": rule}
    (config := tmp_path / "config.yaml").write_text(json.dumps(settings))
    check_settings(load_settings(settings))
    for seed, name in enumerate("ab"):
        model = save_checkpoint(tmp_path / f"model-{name}", tiny_model(seed=seed))
        for step in (1, 2, 3):
            where = ["--output-dir", tmp_path / name, "--step", step]
            assert aptbench("eval", model, "--config", config, *where).code == 0
    a, b = tmp_path / "a", tmp_path / "b"

    last = RunFolder(a).evaluations()[-1]
    bpb = last.scores["counting_bpb"]
    assert to_row(last, {})["aptbench/counting_bpb"] == bpb.value
    assert deserves_a_chart("aptbench/counting_bpb") and bpb.low < bpb.value < bpb.high
    assert "* counting_bpb" in aptbench("show", a).out
    assert f"{bpb.value:.3f}" in log_line(last, {})
    assert show(a)[-1]["counting"] == last.method.fingerprint
    assert last.stop.step == 3

    lines = {line["key"]: line for line in aptbench("compare", a, b, "--json").lines}
    gap = show(b)[-1]["scores"]["counting_bpb"] - bpb.value
    assert set(lines) == {"counting", "counting_bpb"} and "notes" in lines["counting_bpb"]
    assert lines["counting_bpb"]["difference"] == pytest.approx(gap) and gap

    assert aptbench("report", a, b, "--output", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    text = re.sub(r"(?s)<script.*?</script>", "", page)
    assert "counting_bpb" in text and re.search(r"\d\d, \d\d, \d\d,", text)  # a question


def test_the_ladder_is_named_only_where_it_belongs():
    source = ROOT / "aptbench_callback"
    naming = {
        path.relative_to(source).as_posix()
        for pattern in ("*.py", "*.html")
        for path in source.rglob(pattern)
        if "ladder" in path.read_text(encoding="utf-8").lower()
    }
    outside = {name for name in naming if not name.startswith("suites/ladder/")}
    assert outside == {"__init__.py", "config/settings.py", "cli/scoring.py"}


def test_methods_that_differ_in_any_suite_never_share_a_series():
    run = []

    def score(**changes):
        method = METHOD.model_copy(update=changes)
        series = series_name(method, run)
        run.append(Evaluation(step=len(run), attempt=1, status="ok", method=method, series=series))
        return series

    assert [score(), score(ladder="a"), score(control="cccccc"), score()] == [""] * 4
    assert score(fingerprint="1" * 16, window=1024) == "@1024"
    assert score(control="dddddd") == "@ffffffffdddd"
    names = [score(ladder=name, control="cccccc") for name in "bcd"]
    assert names[0] == "@ffffffffcccc" and len({"", *names}) == 4
    assert [score(ladder=name, control="cccccc") for name in "abcd"] == ["", *names]


def test_a_users_task_may_have_the_name_of_a_suite_that_is_off(tmp_path):
    assert not key_info("ladder_tier").stoppable and key_info("ladder_tier", METHOD).stoppable
    items = shutil.copytree(ROOT / "items/builtin", tmp_path / "items")
    manifest = items / "tasks.yaml"
    manifest.write_text(manifest.read_text().replace("domain: swe", "domain: ladder"))
    check_settings(load_settings({"items": items}))
    with pytest.raises(UsageError, match="these items use the name ladder too"):
        check_settings(load_settings({"items": items, "ladder": True}))

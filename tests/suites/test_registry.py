"""A suite plugs in as one file, and no other code names a suite."""

import json
import re
import shutil
import sys

import pytest
from simulated_runs import METHOD
from support import ROOT, aptbench, save_checkpoint, show, tiny_model

from aptbench_callback import UsageError, suites
from aptbench_callback.config.loading import load_settings
from aptbench_callback.store.results import Evaluation, series_name
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.registry import all_suites, check_settings, key_info
from aptbench_callback.trackers.console import log_line
from aptbench_callback.trackers.metrics import deserves_a_chart, to_row


@pytest.fixture
def example_suite(tmp_path, monkeypatch):
    """As if the file were copied into the package."""
    (folder := tmp_path / "suites").mkdir()
    shutil.copy(ROOT / "examples/counting_suite.py", folder)
    monkeypatch.setattr(suites, "__path__", [*suites.__path__, str(folder)])
    all_suites.cache_clear()
    yield
    all_suites.cache_clear()
    sys.modules.pop(f"{suites.__name__}.counting_suite", None)


@pytest.mark.slow
def test_the_manuals_suite_gets_curves_a_verdict_a_report_and_a_stop(example_suite, tmp_path):
    rule = {"rule": "target", "key": "counting_bpb", "target": 100, "patience": 1}
    settings = {"items": "none", "backend": "transformers", "early_stop": rule}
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
    assert outside == {"__init__.py", "config/settings.py", "cli/ladder.py", "cli/app.py"}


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

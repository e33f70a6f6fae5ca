"""Pages as Chromium shows them, with no network."""

import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from simulated_runs import TASKS, World, on_disk
from support import ROOT, aptbench, missing, show

MARKUP = "</script></pre><img src=x onerror='window.ran=1'><b>{{ 7 * 7 }}"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
DRAWN = """() => [...document.querySelectorAll('.charts svg')].map(chart => ({
    texts: [...chart.querySelectorAll('text')].map(text => text.textContent),
    hovers: [...chart.querySelectorAll('.hover title')].map(title => title.textContent),
}))"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        missing("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@contextmanager
def opened(browser, path):
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 800})
    page, troubles = context.new_page(), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda line: line.type == "error" and troubles.append(line.text))
    page.on("request", lambda sent: sent.url != path.as_uri() and troubles.append(sent.url))
    page.goto(path.as_uri())
    page.wait_for_selector("svg", state="attached")
    yield page
    context.close()
    assert troubles == []


@pytest.mark.browser
@pytest.mark.slow
def test_the_report_draws_the_stored_curves_and_keeps_text_as_text(tmp_path, browser):
    def mark_up(record):
        record.output = MARKUP
        record.metrics["chance"] = 0.25
        return record.task != TASKS[0] or record.row < 30

    world, path = World(np.random.default_rng(0)), tmp_path / "report.html"
    for name, gap in (("a", 0), ("b", -0.3)):
        for seed, run in enumerate(world.mix(2)):
            on_disk(tmp_path / f"{name}{seed}", run[:4] + gap, edit=mark_up)
    mixes = [f"<b>$web$={tmp_path}/a?", f"code={tmp_path}/b?"]
    assert aptbench("report", *mixes, "--output", path).code == 0
    with opened(browser, path) as page:
        assert "code is the better mix" in page.inner_text("h1")
        assert "<b>$web$" in page.text_content(".picture")
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.locator(".picture svg").first.bounding_box()["y"] < 400  # on the first screen
        page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
        curves = [chart for chart in page.evaluate(DRAWN) if "(a0)" in chart["hovers"][0]]
        charts = {chart["texts"][-1].split()[0]: chart["hovers"] for chart in curves}
        assert {"overall_bpb", "action_bpb"} <= charts.keys()
        assert any("training loss" in " ".join(chart["texts"]) for chart in curves)
        for hover, result in zip(charts["action_bpb"], show(tmp_path / "a0"), strict=True):
            value, low = result["scores"]["action_bpb"], result["details"]["action_bpb"]["low"]
            assert f"<b>$web$ (a0), step {result['step']}: {value:.4g} ({low:.4g} to" in hover
            assert hover.count("\n") == 3
        task = page.locator("table.tasks tr", has_text=TASKS[0]).first.text_content()
        assert "25.0" in task
        assert "30/60 rows" in task
        item = page.locator("details.item").first
        assert re.match(r"A \d\.\d+, B \d\.\d+ \(-0\.\d+\)", item.inner_text())
        assert MARKUP in item.inner_text()
        assert page.evaluate("window.ran") is None
        assert page.locator("img, b").count() == 0


def test_runs_that_cannot_be_compared_get_curves_and_no_verdict(tmp_path):
    def other_prompt(record):
        record.prompt_hash = "other"

    [run], path = World(np.random.default_rng(0)).mix(1), tmp_path / "report.html"
    a, b = on_disk(tmp_path / "a", run[:1]), on_disk(tmp_path / "b", run[:1], edit=other_prompt)
    assert "No verdict" in aptbench("report", a, b, "-o", path).out
    assert aptbench("report", a, "-o", path).code == 0
    assert "must end in .html" in aptbench("report", a, "-o", tmp_path / "notes.txt").err


@pytest.mark.browser
@pytest.mark.slow
def test_the_analysis_plots_each_key_against_the_downstream_score_and_size(tmp_path, browser):
    path, table = tmp_path / "analysis.html", ROOT / "items/paper_scores.csv"
    assert aptbench("analyze", table, "--against=swe_bench_verified", "-o", path).code == 0
    with opened(browser, path) as page:
        charts = [chart for chart in page.evaluate(DRAWN) if "swe: r" in "".join(chart["texts"])]
        assert ["\n".join(chart["hovers"]).count("\n") + 1 for chart in charts] == [8, 14]


def test_the_workspace_puts_loss_beside_keys_that_runs_log(tmp_path):
    from aptbench_callback.store.run_folder import RunFolder
    from aptbench_callback.trackers.base import to_row
    from aptbench_callback.trackers.wandb import build_workspace

    run = on_disk(tmp_path, World(np.random.default_rng(0)).mix(1)[0][:1])
    logged = to_row(RunFolder(run).evaluations()[0], {})
    for by, axis in (("step", "train/global_step"), ("tokens", "train/num_input_tokens_seen")):
        built = build_workspace("team", "runs", by=by, loss="train/loss", loss_axis=None)
        sent = built._to_model().spec.section.panel_bank_config.sections[0]
        loss, *others = ((panel.config.x_axis, panel.config.metrics) for panel in sent.panels)
        assert loss == (axis, ["train/loss"])
        assert len(others) == 7
        assert all(x == f"aptbench/{by}" and {x, *y} <= logged.keys() for x, y in others)
    command = ["workspace", "--entity=team", "--project=runs"]
    assert "aptbench/planning_bpb" in aptbench(*command, "--dry-run").out
    assert "W&B is offline" in aptbench(*command).err

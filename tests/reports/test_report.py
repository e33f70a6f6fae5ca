"""Pages as Chromium shows them, with no network."""

import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from playwright.sync_api import sync_playwright
from simulated_runs import METHOD, TASKS, World, on_disk
from support import ROOT, aptbench, missing, show

from aptbench_callback import UsageError, compare, load_results
from aptbench_callback.reports import charts
from aptbench_callback.store.questions import store_questions
from aptbench_callback.store.run_folder import RunFolder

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
def opened(browser, path, **device):
    context = browser.new_context(offline=True, **device)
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
        [action] = [c["hovers"] for c in curves if "action, in bits per byte" in c["texts"]]
        assert not page.locator("h2 ~ .charts [id*=PolyCollection]").count()  # 4 bands would blend
        assert any("training loss" in " ".join(chart["texts"]) for chart in curves)
        for hover, result in zip(action, show(tmp_path / "a0"), strict=True):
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
    assert aptbench("report", a, "-o", path).code == 0
    assert "No verdict" in aptbench("report", a, b, "-o", path).out
    assert not path.with_suffix(".png").exists()
    assert "must end in .html" in aptbench("report", a, "-o", tmp_path / "notes.txt").err


@pytest.mark.browser
@pytest.mark.slow
def test_the_analysis_plots_each_key_against_the_downstream_score_and_size(tmp_path, browser):
    path, table = tmp_path / "analysis.html", ROOT / "items/paper_scores.csv"
    assert aptbench("analyze", table, "--against=swe_bench_verified", "-o", path).code == 0
    with opened(browser, path) as page:
        drawn = [chart for chart in page.evaluate(DRAWN) if "swe: r" in "".join(chart["texts"])]
        assert ["\n".join(chart["hovers"]).count("\n") + 1 for chart in drawn] == [8, 14]


def test_the_workspace_puts_loss_beside_keys_that_runs_log(tmp_path):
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


COLOURS = """() => Object.fromEntries([...document.querySelectorAll('.key')].map(
    key => [key.textContent, getComputedStyle(key.querySelector('i')).backgroundColor]))"""
STROKES = "chart => [...chart.querySelectorAll('path')].map(path => getComputedStyle(path).stroke)"
TABLES_FIT = "[...document.querySelectorAll('.scroll')].every(t => t.scrollWidth <= t.clientWidth)"
LINES = """cell => {
    const range = new Range(); range.selectNodeContents(cell); return range.getClientRects().length
}"""


def mixes_page(folder, count, *more):
    """The last mix is the best."""
    runs = World(np.random.default_rng(0), seed_shift=0).mix(count)
    names = [f"llama-1b-fineweb-edu-{number}-网页" for number in range(count)]
    for number, (name, run) in enumerate(zip(names, runs, strict=True)):
        on_disk(folder / name, run[: 4 + (number == 0)] - 0.1 * number)
    path = folder / "report.html"
    assert aptbench("report", *(folder / name for name in names), "-o", path, *more).code == 0
    return names, path


@pytest.mark.browser
@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 10])
def test_colours_hovers_print_and_touch(tmp_path, browser, count):
    names, path = mixes_page(tmp_path, count, "--title", "Sweep <7>")
    assert str(tmp_path) not in path.read_text(encoding="utf-8")
    with opened(browser, path) as page:
        assert page.title() == "APTBench: Sweep <7>"
        assert "at predicting the right answers" in page.inner_text("h1")
        assert "_bpb" not in page.inner_text("h1") + page.text_content(".picture")
        colours, curves = page.evaluate(COLOURS), page.locator("h2 ~ .charts svg").first
        assert list(colours) == names and len(set(colours.values())) == count
        assert set(colours.values()) <= set(curves.evaluate(STROKES))
        bars = set(page.locator(".picture svg").first.evaluate(STROKES)) & set(colours.values())
        assert bars == {colours[name] for name in (names[-1:] if count == 2 else names[:-1])}

        area = curves.locator(".hover").nth(1)
        assert area.bounding_box()["width"] > 40  # up to half of the way to the next step
        area.hover(position={"x": 2, "y": 50})
        hover = page.text_content(".hover:hover title").split("\n")
        values = [show(tmp_path / name)[1]["scores"]["overall_bpb"] for name in names]
        for line, name, value in zip(hover, names, values, strict=True):
            assert line.startswith(f"{name}, step 200: {value:.4g}")

        page.set_viewport_size({"width": 700, "height": 1000})  # an A4 page inside its margins
        page.emulate_media(media="print")
        style = "(element, name) => getComputedStyle(element)[name]"
        assert page.locator(".key i").first.evaluate(style, "printColorAdjust") == "exact"
        assert curves.evaluate(style, "breakInside") == "avoid"
        assert page.evaluate("document.documentElement.scrollWidth") <= 700
        assert page.evaluate(TABLES_FIT) and page.locator("table.tasks").first.is_visible()
        assert page.locator("th").first.evaluate(LINES) == 1

    phone = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
    with opened(browser, path, **phone) as page:
        assert page.evaluate(
            "[...document.querySelectorAll('.key')].every(k => k.getClientRects().length == 1)"
        )
        verdict = page.locator(".verdicts th", has_text=re.compile("better|interval")).nth(
            int(count == 2)
        )
        assert verdict.bounding_box()["x"] + verdict.bounding_box()["width"] <= 390
        (chart := page.locator(".charts svg").first).scroll_into_view_if_needed()
        box, before = chart.bounding_box(), page.evaluate("scrollY")
        touches, middle = page.context.new_cdp_session(page), box["y"] + box["height"] / 2
        for kind, moved in [("Start", 0), *(("Move", 15 * n) for n in range(1, 8))]:
            point = {"x": 200, "y": middle - moved}
            touches.send(
                "Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": [point]}
            )
        page.wait_for_function(f"() => scrollY > {before + 40}")


def test_a_name_that_no_font_has_becomes_a_number_in_the_picture(tmp_path, monkeypatch, caplog):
    def save(figure, *arguments, savefig=Figure.savefig, **options):
        savefig(figure, *arguments, **options)
        drawn[options["format"]] = [text.get_text() for text in figure.findobj(Text)]

    drawn = {}
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    monkeypatch.setattr(Figure, "savefig", save)
    mixes_page(tmp_path, 3)
    assert "The picture has [1] for 网页" in caplog.text
    assert "网" not in "".join(drawn["png"])


def test_a_font_that_was_installed_after_matplotlib_is_used(monkeypatch, caplog):
    from matplotlib import font_manager

    font = font_manager.findfont("STIXGeneral")
    known = [own for own in font_manager.fontManager.ttflist if "DejaVu" in own.name]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", known)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [font, __file__])
    bars = charts.Bars("\N{SCRIPT SMALL G}", [charts.Bar("a", charts.Range(1, 0, 2), "", "red")])
    charts.Picture([bars], []).render("png", "A title", [])
    assert "The picture has" not in caplog.text


def test_a_noisy_key_does_not_set_the_axis_and_a_precise_one_is_not_cut():
    ranges = [(-0.01, -0.02, 0), (0.5, 0.48, 0.52), (0, -9, 9)]
    bars = [charts.Bar("key", charts.Range(*own), "", "red") for own in ranges]
    list(charts.Bars("", bars, ("a", "b")).draw(axes := Figure().add_subplot()))
    assert 0.52 < axes.get_xlim()[1] < 0.7


def test_a_hover_has_one_value_for_each_line_however_dense():
    x = range(1000)
    lines = [charts.Line(name, x, [*map(charts.Range, x)], "red") for name in "ab"]
    hovers = re.findall(
        "(?s)<title>(.*?)</title>", charts.inline_svg(charts.Lines("", "step", lines))
    )
    assert len(hovers) > 50
    assert all(re.fullmatch(r"a, step (\d+): \1\nb, step \1: \1", text) for text in hovers)


def test_the_seeds_of_one_mix_at_two_steps_are_not_called_two_mixes(tmp_path):
    for seed, run in enumerate(World(np.random.default_rng(0)).mix(2)):
        on_disk(tmp_path / f"web{seed}", run[:4])
    text = aptbench("compare", *(f"web={tmp_path}/web?@{step}" for step in (100, 400))).out
    assert text.startswith("web@400 is better on") and "different steps" not in text
    first = tmp_path / "web0"
    assert "different steps: 100, 400" in aptbench("compare", f"{first}@100", first).out
    assert "No item changed." in aptbench("compare", f"{first}@400", first).out
    with pytest.raises(UsageError, match="web0 is named twice"):
        load_results(f"a={tmp_path}/web?", f"b={first}")


def test_two_steps_and_a_jump_list_the_items_that_changed(tmp_path):
    [run] = World(np.random.default_rng(0), step_shift=0.002).mix(1)
    run[11:, 1] += 0.2
    run[11:, 1, 17] += 5
    folder = RunFolder(on_disk(tmp_path / "run@home", run))
    store_questions(folder, METHOD.fingerprint, lambda: {TASKS[1]: {17: "Which command is next?"}})
    steps = [f"{folder.path}@{step}" for step in (1100, 1200)]
    text = " ".join(aptbench("compare", *steps).out.split())
    assert "run@home@1100 is the better checkpoint" in text and "left out" not in text
    assert re.search(
        r"most: group/action, row 17: .*: Which command is next\? right .* A said: make B",
        text,
    )
    table = compare(*steps, key="action_bpb").set_index("key")
    assert table.loc["action_bpb", "changes"][0]["question"] == "Which command is next?"
    assert (
        "Try one of [1000, 1100, 1200, 1300]"
        in aptbench("compare", steps[0], f"{folder.path}@1150").err
    )
    for given in ([folder.path], steps):
        assert aptbench("report", *given, "-o", tmp_path / "page.html").code == 0
        page = (tmp_path / "page.html").read_text(encoding="utf-8")
        assert "Which command is next?" in page.partition("Scores by task")[0]
        assert re.findall(r"at step ([\d,]+) \(B\)", page) == ["1,200"] * (len(given) == 1)
        if len(given) == 1:
            assert "bits per byte at step 2,000.</h1>" in page and "jumps at step 1,200." in page
            assert page.count(">overall, in bits per byte<") == 1
    results = load_results(f"web={tmp_path}/run*")
    assert set(results.scores["mix"]) == {"web"}
    assert set(results.items["question"].dropna()) == {"Which command is next?"}

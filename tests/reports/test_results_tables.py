"""`load_results` and `show --csv`."""

import csv
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from simulated_runs import World, on_disk
from support import ROOT, aptbench, show

from aptbench_callback import UsageError, load_results

RELEASED = ROOT / "tests/samples/format-1/run"
NOT_TEXT = ["=1+1", " @SUM(A1)", "-rf /", "+x", "\tx", "007", "1/2", "1e5", "TRUE", "'quoted"]
NOT_TEXT += ["MARCH1", "5-Jan-24", "3 PM", "#N/A"]
TEXT = ["ls -la", 'a,"b"\nc;=d', "你好", "2 files", "# May do", "1" + " " * 100_000 + "x"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    texts = iter(NOT_TEXT + TEXT)
    [scores] = World(np.random.default_rng(0)).mix(1)
    folder = tmp_path_factory.mktemp("run")
    return on_disk(folder, scores[:2], edit=lambda r: setattr(r, "output", next(texts, None)))


def test_the_tables_hold_what_show_does_for_both_formats(run):
    results = load_results(run, RELEASED)
    for folder in (run, RELEASED):
        lines = show(folder)
        scores, items = (t[t.run == str(folder)] for t in (results.scores, results.items))
        assert list(zip(scores.step, scores.key, scores.value, scores.scored, strict=True)) == [
            (line["step"], key, value, line["details"][key]["scored"])
            for line in lines
            for key, value in line["scores"].items()
        ]
        expected = [(line["step"], item) for line in lines for item in line["items"]]
        assert expected
        for row, (step, item) in zip(items.to_dict("records"), expected, strict=True):
            assert (row["step"], row["task"], row["row"]) == (step, item["task"], item["row"])
            assert {name: row[name] for name in item["metrics"]} == item["metrics"]
    direction = dict(zip(results.scores.key, results.scores.lower_is_better, strict=True))
    assert (direction["overall_bpb"], direction["overall"]) == (True, False)


def test_an_empty_run_has_the_same_columns(run, tmp_path):
    (tmp_path / "attempts").mkdir()
    empty, full = load_results(tmp_path), load_results(run)
    assert empty.scores.empty and empty.scores.dtypes.equals(full.scores.dtypes)
    *first, last = empty.items  # the metrics come between
    assert [*first, last] == [*full.items.columns[: len(first)], full.items.columns[-1]]
    assert aptbench("show", tmp_path, "--csv", "--items").out.startswith('"run","step"')
    with pytest.raises(UsageError, match="not a run folder"):
        load_results(tmp_path / "attempts")


def test_the_csv_is_the_table_and_its_text_stays_text(run):
    written = pd.read_csv(
        io.StringIO(aptbench("show", run, "--csv").out), dtype={"fingerprint": str}
    )
    table = load_results(run).scores
    assert list(written) == list(table) and written.key.tolist() == table.key.tolist()
    assert written.value.tolist() == pytest.approx(table.value.tolist(), rel=1e-12)
    rows = list(csv.DictReader(io.StringIO(aptbench("show", run, "--csv", "--items").out)))
    outputs = [row["output"] for row in rows if row["output"]]
    assert outputs == [f"'{text}" for text in NOT_TEXT] + TEXT
    assert load_results(run).items.output.dropna().tolist() == NOT_TEXT + TEXT
    assert aptbench("show", run, "--csv", "--json").code == 2


def test_a_metrics_name_takes_no_columns_place_and_stays_text(tmp_path):
    [scores] = World(np.random.default_rng(0)).mix(1)
    run = on_disk(tmp_path, scores[:1], edit=lambda r: r.metrics.update({"step": 0.5, "=A1": 2}))
    [row, *_] = csv.DictReader(io.StringIO(aptbench("show", run, "--csv", "--items").out))
    assert (row["step_metric"], row["'=A1"]) == ("0.5", "2.0")
    assert int(row["step"]) == show(run)[0]["step"]


def test_reading_results_imports_no_torch(run):
    script = "import sys, aptbench_callback as a; a.load_results(sys.argv[1]).items; "
    script += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, run]).returncode == 0

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr, spearmanr
from simulated_runs import World, on_disk
from support import ROOT, aptbench, outside, show

from aptbench_callback import UsageError
from aptbench_callback.items.item_sets import official_manifest
from aptbench_callback.reports.score_table import read_scores
from aptbench_callback.store.results import Evaluation, ItemRecord
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.aptbench.scores import score_aggregates

CLEAN = (
    "model,swe,mmlu,agent\none,20.5,40,1\ntwo,30,35,2.5\nthree,41,,4\nfour,45,60,3\nfive,50,50,9\n"
)


def analyze(*arguments):
    return {line.get("key"): line for line in aptbench("analyze", *arguments, "--json").lines}


def test_the_papers_correlations_and_their_intervals():
    table = outside("reference/paper_scores.csv")
    assert read_scores(ROOT / "items/paper_scores.csv") == read_scores(table)
    found = analyze(table, "--against", "swe_bench_verified")
    papers = {"swe": 0.69, "swe_short": 0.84, "dr": 0.78, "dr_short": 0.87}
    assert {key: round(found[key]["pearson"], 2) for key in papers} == papers
    rows = [row for row in csv.DictReader(table.open()) if row["swe_bench_verified"]]
    x, y = ([float(row[column]) for row in rows] for column in ("swe", "swe_bench_verified"))
    swe = found["swe"]
    assert (swe["pearson_low"], swe["pearson_high"]) == pytest.approx(
        pearsonr(x, y).confidence_interval()
    )
    assert swe["spearman"] == pytest.approx(spearmanr(x, y).statistic)
    assert (swe["n"], swe["size"]["n"]) == (8, 14)
    assert {"planning", "action_short", "atomic"} <= found.keys()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("20.5", "20.500").replace(".", ","),
        CLEAN.replace(",", "\t") + "Average\t37\t46\t4\n",
        "Scores of each model, 2026\n\n" + CLEAN.replace("\n", "\n,,,\n") + "Source: ours\n",
        CLEAN.replace("model,swe,mmlu,agent", " Model , SWE, MMLU ,Agent").replace(",,", ",n/a,"),
        CLEAN.replace("20.5", "20.5%").replace("one", '"one"'),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_result(tmp_path, text):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "saved.csv").write_bytes(text.encode())
    found = analyze(tmp_path / "saved.csv", "--against=Agent")
    assert found == analyze(tmp_path / "clean.csv", "--against=agent")
    assert [(key, line["n"], line["source"]) for key, line in found.items()] == [
        ("swe", 5, "aptbench"),
        ("mmlu", 4, "table"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("2.5", "tbd"), "line 3: 'tbd' under agent is not a number"),
        (CLEAN.replace("20.5", '"1,200"'), "thousands or a decimal"),
        (CLEAN.replace("20.5", "20,5"), "Expected 4 fields in line 2, saw 5"),
        (CLEAN.replace(",9", ",9%").replace("2.5", "0.025"), "a fraction or a percentage"),
        (CLEAN.replace("two", "one"), "line 3: one is there twice"),
        (CLEAN.replace("mmlu", "SWE"), "two columns are named swe"),
        (CLEAN.replace("model", "system"), "column named model"),
        (CLEAN.replace("agent", "other"), "no model has 'agent'"),
        ("model;swe;agent\na;1,5;1.200\nb;2;3\nc;4;5", "could be thousands"),
        (CLEAN[: CLEAN.index("three")], "takes 3 models"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_its_cause(tmp_path, text, words):
    (tmp_path / "scores.csv").write_text(text)
    outcome = aptbench("analyze", tmp_path / "scores.csv", "--against=agent")
    assert outcome.code == 2
    assert words in outcome.err


@given(st.text(alphabet='model,;"\n\r1.-% \0', max_size=40))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("model,a\n" + text)
    try:
        table = read_scores(path)
    except UsageError as error:
        assert str(path) in str(error)
    else:
        assert all(np.isfinite(list(scores.values())).all() for scores in table.models.values())


def test_run_folders_are_joined_to_a_table_by_name_with_and_without_long_items(tmp_path):
    world, downstream = World(np.random.default_rng(0)), [5, 9, 8, 20]
    runs = [on_disk(tmp_path / f"m{n}", world.mix(1)[0][:1] - n / 10) for n in range(4)]
    rows = "".join(f"M{n},{score},99\n" for n, score in enumerate(downstream))
    (table := tmp_path / "scores.csv").write_text("model,agent,swe\n" + rows)
    found = analyze(*runs, table, "--against=agent", "--max-prompt-tokens=2900")
    results = [show(run)[0] for run in runs]
    for key in ("action_bpb", "swe"):  # and not the table's swe, which was scored another way
        scores = [result["scores"][key] for result in results]
        assert found[key]["pearson"] == pytest.approx(pearsonr(scores, downstream).statistic)
    short = [
        [i for i in r["items"] if i["task"] == "group/action" and i["row"] < 30] for r in results
    ]
    rates = [sum(i["gold_bits"] for i in own) / sum(i["gold_bytes"] for i in own) for own in short]
    assert found["action_bpb<=2900"]["pearson"] == pytest.approx(
        pearsonr(rates, downstream).statistic
    )


@pytest.mark.parametrize("comparable", [True, False])
def test_only_a_full_official_result_is_placed_among_the_papers_models(tmp_path, comparable):
    run = RunFolder(on_disk(tmp_path / "ours", World(np.random.default_rng(0)).mix(1)[0][:1]))
    tasks = official_manifest().tasks
    records = [
        ItemRecord(suite="aptbench", task=task.name, row=row, cluster=str(row), metrics=metrics)
        for task in tasks
        for row in range(2)
        for metrics in [{"correct": row} | ({"rouge1": row} if task.answer == "phrase" else {})]
    ]
    method = run.evaluations()[0].method.model_copy(update={"comparable_with_paper": comparable})
    scores = score_aggregates(records, {task.name: 2 for task in tasks}, tasks)
    run.write(Evaluation(step=200, attempt=1, status="ok", method=method, scores=scores), records)
    outcome = aptbench("analyze", run.path)
    if comparable:  # 50 is below two of the paper's swe scores, and six of its dr scores
        [line] = [line for line in outcome.out.splitlines() if "ours (yours)" in line]
        assert line.split()[2:8:4] == ["50.00", "50.00"]
        assert line.split()[3:8:4] == ["(#3)", "(#7)"]
        assert analyze(run.path)["dr"]["places"] == {"ours": 7}
    else:
        assert outcome.code == 2

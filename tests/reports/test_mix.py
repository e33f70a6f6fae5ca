"""`aptbench mix`, on RegMix's real runs and on runs whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr
from simulated_runs import World, on_disk
from support import aptbench, outside

from aptbench_callback import UsageError
from aptbench_callback.stats.mixing import MixFit, draw_mixes

LOSSES = "--key=metric/*"


def regmix(name):
    weights, losses = (
        pd.read_csv(outside(f"mixes/{name.format(kind)}.csv"), index_col=0)
        for kind in ("mixture", "pile_loss")
    )
    return weights.rename(columns=lambda column: column.replace("train_the_pile_", "mix/")).join(
        losses
    )


def arrays(table):
    weights = table.filter(like="mix/").to_numpy()
    return weights / weights.sum(axis=1, keepdims=True), table.filter(like="metric/").mean(
        axis=1
    ).to_numpy()


@pytest.mark.slow
def test_64_real_runs_rank_other_mixes_and_shuffled_scores_are_refused():
    training, rows, refused = regmix("train_{}_1m"), [], 0
    tests = [arrays(regmix(f"test_{{}}_{size}")) for size in ("1m", "60m", "1B")]
    for seed in range(20):
        weights, losses = arrays(training.sample(64, random_state=seed))
        fit, (mixes, truth) = MixFit(weights, losses, "loss"), tests[0]
        _, low, high = np.array([*map(fit.predict, mixes)]).T
        rows.append(
            [
                *(spearmanr(fit.value(w), y)[0] for w, y in tests),
                np.mean((low <= truth) & (truth <= high)),
            ]
        )
        try:
            MixFit(weights, np.random.default_rng(seed).permutation(losses), "loss")
        except UsageError as error:
            refused += "no better than chance" in str(error)
    print("\nSpearman at 1M, 60M and 1B, and held:", np.median(rows, 0), np.min(rows, 0), refused)
    assert (
        np.median(rows, axis=0)[0] >= 0.88 and np.median(rows, axis=0)[3] >= 0.9 and refused >= 19
    )


def test_a_real_csv_gives_candidates_in_order_and_a_proposal_within_its_limits(tmp_path):
    table, tests = regmix("train_{}_1m")[:64], regmix("test_{}_1m")[:30]
    table.to_csv(runs := tmp_path / "runs.csv")
    tests[tests.columns[::-1]].to_csv(tmp_path / "next.csv")
    lines = aptbench("mix", runs, LOSSES, "--candidates", tmp_path / "next.csv", "--json").lines
    assert [line["weights"]["github"] for line in lines] == pytest.approx(
        tests["mix/github"], abs=0.005
    )
    assert spearmanr([line["value"] for line in lines], arrays(tests)[1])[0] > 0.8
    assert set(lines[0]) == {"weights", "value", "low", "high"}

    [free] = aptbench("mix", runs, LOSSES, "--json").lines
    most = max(free["weights"], key=free["weights"].get)
    [limited] = aptbench("mix", runs, LOSSES, f"--size={most}=1e6", "--tokens=2e8", "--json").lines
    assert free["weights"][most] > 0.02 >= limited["weights"][most]
    assert sum(limited["weights"].values()) == pytest.approx(1) and free["gain"]["value"] > 0
    assert all(w <= table[f"mix/{name}"].max() + 0.005 for name, w in free["weights"].items())
    table[:10].to_csv(runs)
    refused = aptbench("mix", runs, LOSSES)
    assert refused.code == 2 and "17 sources take about 34 runs" in refused.err


@pytest.fixture
def known(tmp_path):
    """`agent` gains from traces, and `general` from the web."""
    draw = np.random.default_rng(0)
    web, traces, code = (weights := draw.dirichlet([2, 2, 2], 24)).T
    table = pd.DataFrame(100 * weights, columns=["mix/Web-Text", "mix/traces", "mix/code"])
    table["agent_bpb"] = 1 - 0.1 * np.log(traces) - 0.02 * np.log(web) + draw.normal(0, 0.002, 24)
    table["general"] = 60 + 5 * np.log(web) + np.log(code) + draw.normal(0, 0.1, 24)
    table.to_csv(path := tmp_path / "known.csv", index=False)
    return path


def test_keys_are_weighed_and_one_can_be_held(known):
    def proposal(*flags):
        [line] = aptbench("mix", known, *flags, "--json").lines
        return line

    agent, general = proposal("--key=agent_bpb"), proposal("--key=general")
    both, held = (
        proposal("--key=agent_bpb=50", "--key=general"),
        proposal("--key=agent_bpb", "--hold=general"),
    )
    assert agent["weights"]["traces"] > both["weights"]["traces"] > general["weights"]["traces"]
    assert general["weights"]["Web-Text"] > 0.6 and not general["lower_is_better"]
    assert agent["effects"]["traces"]["high"] < 0 < agent["effects"]["code"]["low"]
    assert held["held"]["general"]["value"] > -1e-4 and held["value"] > agent["value"]
    assert "not yet shown to make a better agent" in " ".join(
        aptbench("mix", known, "--key=general").out.split()
    )
    assert "both losses and accuracies" in aptbench("mix", known, "--key=*").err


def words(*arguments):
    outcome = aptbench("mix", *arguments)
    return " ".join((outcome.out + outcome.err).split())


def test_a_key_is_held_at_a_level_and_the_words_say_what_was_fitted(known):
    [line] = aptbench("mix", known, "--key=agent_bpb", "--hold=general=55", "--json").lines
    assert line["held"]["general"]["score"]["value"] == pytest.approx(55, abs=0.01)
    assert "No mix near those tried" in words(known, "--key=agent_bpb", "--hold=general=70")
    weighed = words(known, "--key=agent_bpb=3", "--key=general")
    assert "on 0.75 × agent_bpb − 0.25 × general (lower" in weighed
    [least] = aptbench("mix", known, "--key=general=-1", "--json").lines
    assert least["key"] == "-1 × general" and least["weights"]["Web-Text"] < 0.2
    size = 0.99 * pd.read_csv(known)["mix/traces"].min()  # which no run kept to
    limited = words(known, "--key=agent_bpb", f"--size=traces={size}", "--tokens=400")
    assert "though it breaks the limits" in limited and "So it is worse." in limited


def test_a_source_has_no_effect_beyond_the_weights_tried(known):
    table = pd.read_csv(known).assign(**{"mix/rare": np.linspace(0, 1, 24), "mix/unused": 0})
    table.to_csv(known, index=False)
    [line] = aptbench("mix", known, "--key=agent_bpb", "--json").lines
    assert [name for name, effect in line["effects"].items() if not effect] == ["rare", "unused"]
    assert words(known, "--key=agent_bpb").count("no run had so much") == 2


def test_every_row_of_a_csv_counts_and_an_odd_sum_is_named(known, tmp_path, caplog):
    pd.read_csv(known).assign(reduction="mean").to_csv(known, index=False)
    assert aptbench("mix", known, "--key=general", "--json").lines[0]["runs"] == 24
    path, header = tmp_path / "next.csv", "mix/Web-Text,mix/traces,mix/code\n"
    path.write_text(f"{header}1,,\n0.4,0.3,0.3\n0.4,0.3,3\nWeights from the plan\n")
    predict = [known, "--key=general", "--candidates", path]
    lines = aptbench("mix", *predict, "--json").lines
    assert [line["weights"]["Web-Text"] for line in lines] == pytest.approx([1, 0.4, 0.4 / 3.7])
    assert "line 4: the weights sum to 3.7, and in a typical row to 1." in caplog.text
    assert "untested {Web-Text: 0.4000" in words(*predict)
    assert "takes no --hold" in words(*predict, "--hold=agent_bpb")
    path.write_text(header)
    assert "holds no mixes" in words(*predict)


def test_run_folders_give_their_mix_and_unfinished_ones_are_named(tmp_path, caplog):
    drawn = aptbench("mix", "--size=web=9e9", "--size=code=1e9", "--json").lines
    [run] = World(np.random.default_rng(0)).mix(1)
    for number, line in enumerate(drawn):
        weights = line["weights"]
        shifted = (
            run[:1] - 0.1 * np.log(weights["web"] + 0.001) - 0.1 * np.log(weights["code"] + 0.001)
        )
        on_disk(
            tmp_path / f"run-{number}",
            shifted,
            mix=weights,
            schedule={"max_steps": "100" if number else "200"},
        )
    [line] = aptbench("mix", f"all={tmp_path}/run-*", "--json").lines
    assert (len(drawn), line["runs"]) == (
        12,
        11,
    ) and "run-0 is left out: it has not finished" in caplog.text
    assert line["weights"]["web"] == pytest.approx(0.5, abs=0.02)
    assert "11 of the 11 runs were not checked for leaks." in line["notes"]


@settings(max_examples=40)
@given(st.lists(st.floats(1, 1e6), min_size=2, max_size=9), st.floats(1.01, 20), st.integers(0, 99))
def test_drawn_mixes_sum_to_one_within_their_limits(sizes, room, seed):
    most = (room * np.array(sizes) / sum(sizes)).clip(max=1)
    mixes = draw_mixes(np.array(sizes), most, 5, seed)
    assert mixes.sum(axis=1) == pytest.approx(1) and ((mixes >= 0) & (mixes <= most + 1e-9)).all()

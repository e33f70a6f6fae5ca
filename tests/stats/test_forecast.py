"""The forecast and its stop rule, on Ai2's public runs and on curves whose end is known."""

import runpy
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from simulated_runs import TASKS, World, on_disk
from support import ROOT, aptbench, launch, outside, show

from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.annotate import Annotator
from aptbench_callback.reports import run_charts
from aptbench_callback.stats.curves import Curve
from aptbench_callback.stats.forecast import CALIBRATION, Forecast, History, NoForecastError
from aptbench_callback.stats.stopping import forecast_looks, latest_differences
from aptbench_callback.store.lineage import Progress
from aptbench_callback.store.results import Merged
from aptbench_callback.store.run_folder import LogRow, RunFolder, append_log
from aptbench_callback.trackers.base import to_row
from aptbench_callback.trackers.console import log_line

END, STEPS = 10_000, np.arange(100, 10_001, 100)
COSINE = 1e-3 * (0.55 + 0.45 * np.cos(np.pi * (STEPS - 100) / (END - 100)))
LATE_DECAY = 1e-3 * np.minimum(1, (END - STEPS) / 2000)


@cache
def benchmark():
    names = runpy.run_path(str(ROOT / "benchmarks/forecast.py"))
    runs = names["read_runs"](outside("curves"))
    means = {name: history for name, history in runs.items() if name[1] == "mean_bpb"}
    return names, runs, means


@pytest.mark.slow
def test_on_model_sizes_that_it_was_not_tuned_on():
    names, runs, means = benchmark()
    calibrations = names["held_out_calibrations"](runs)
    error, last_value, held, width = names["accuracy"](means, calibrations, 0.5)
    assert last_value / error >= 5
    assert held >= 0.9
    assert width <= 0.08
    assert names["accuracy"](runs, calibrations, 0.5)[2] >= 0.9
    assert np.mean(names["forecast_stops"](means, calibrations, 0.08) <= 0.6) >= 0.8
    assert np.mean(names["forecast_stops"](means, calibrations, 0) <= 1) <= 0.05
    assert names["calibrate"](runs) == pytest.approx(CALIBRATION, abs=0.021)


def test_the_other_rules_on_real_curves():
    names, _, means = benchmark()
    stopped = {case: np.mean(at <= 1) for case, at in names["other_stops"](means).items()}
    assert stopped["target 0.01 beyond the end"] == 0
    assert stopped["target 0.05 short of the end"] == 1
    assert stopped["futility, min_delta 0.03, against its rerun"] == 0
    assert stopped["the same, with 0.1 added to the run"] == 1


def losses(rates, seed=0):
    """Another law than the forecast's own."""
    noise = np.random.default_rng(seed).normal(0, 0.004, len(rates))
    return 0.8 + 0.3 * (np.cumsum(rates) / 0.05) ** -0.3 + 50 * rates + noise


def write_csv(path, values, rates=COSINE, key="mean_bpb"):
    cells = [f"{value:.6f}" for value in values] + [""] * (len(STEPS) - len(values))
    rows = (f"{step},{rate},{cell}" for step, rate, cell in zip(STEPS, rates, cells, strict=True))
    path.write_text("\n".join([f"step,learning_rate,{key}", *rows]))
    return path


def end_of(path, key="mean_bpb"):
    return aptbench("forecast", path, "--key", key, "--json").lines[-1]


def refusal(path, key="mean_bpb"):
    outcome = aptbench("forecast", path, "--key", key, "--json")
    assert (outcome.code, outcome.out) == (2, "")
    return outcome.err


def test_half_a_run_gives_its_end(tmp_path):
    values = losses(COSINE)
    end = end_of(path := write_csv(tmp_path / "run.csv", values[:50]))
    assert (end["key"], end["step"], end["notes"]) == ("mean_bpb", END, [])
    assert end["low"] < values[-1] < end["high"] < values[49]
    text = aptbench("forecast", path, "--key=mean_bpb").out
    assert f"forecast to end at {end['value']:.3f}, at step 10,000" in text
    assert f"{end['low']:.3f} to {end['high']:.3f}" in text
    text = aptbench("forecast", write_csv(path, values[:50] / 100), "--key=mean_bpb").out
    assert f"{end['low'] / 100:.4f} to {end['high'] / 100:.4f}" in text


@pytest.mark.parametrize("schedule", [COSINE, np.full(100, 1e-3), np.linspace(1e-3, 0, 100)])
def test_the_interval_holds_under_noise_and_narrows(schedule):
    rates, widths = list(zip(STEPS, schedule, strict=True)), []
    for step in (3000, 5000, 7000):
        runs = [History("loss", STEPS, losses(schedule, seed), rates) for seed in range(100)]
        ends = [(Forecast(run.up_to(step)).at(END), run.values[-1]) for run in runs]
        assert np.mean([end.low < real < end.high for end, real in ends]) >= 0.9
        widths.append(np.median([end.high - end.low for end, _ in ends]))
    assert widths == sorted(widths, reverse=True)


def test_an_unseen_decay_leaves_the_interval_open(tmp_path):
    values = losses(LATE_DECAY)
    for seen in (50, 82):  # before the decay, and just into it
        end = end_of(path := write_csv(tmp_path / "run.csv", values[:seen], LATE_DECAY))
        assert "the decay's gain is not known" in end["notes"][0]
        assert 0 == end["low"] < values[-1] < end["value"] < end["high"]
    assert "no worse than" in aptbench("forecast", path, "--key=mean_bpb").out
    constant = np.full(len(STEPS), 1e-3)
    end = end_of(write_csv(path, losses(constant)[:50], constant))
    assert end["low"] > 1
    assert end["notes"] == [
        "This is not a cosine schedule, so the interval is wider, and untested."
    ]


def history(values, rates=COSINE, **more):
    steps = STEPS[len(STEPS) - len(values) :]
    return History("loss", steps, values, list(zip(STEPS, rates, strict=True)), **more)


@pytest.mark.parametrize("gain", [0.02, 0.08, 0.2])
@pytest.mark.parametrize("step", [9400, 9700])
def test_the_interval_holds_late_in_a_linear_decay_whatever_that_gains(gain, step):
    lagging = np.interp(STEPS - 100, STEPS, LATE_DECAY)
    extra = 1000 * gain * lagging - 50 * LATE_DECAY
    runs = [history(losses(LATE_DECAY, seed) + extra, LATE_DECAY) for seed in range(50)]
    ends = [(Forecast(run.up_to(step)).at(END), run.values[-1]) for run in runs]
    assert np.mean([0 < end.low < real < end.high for end, real in ends]) >= 0.9


def test_a_second_warm_up_is_no_cosine():
    rates = np.concatenate(
        [0.6 * COSINE[::5], np.interp(np.linspace(0, 99, 80), range(100), COSINE)]
    )
    notes = Forecast(history(losses(rates), rates).up_to(7000)).notes()
    assert "This is not a cosine schedule, so the interval is wider, and untested." in notes


def with_new_data(gain):
    """It phases in from step 4,500."""
    return losses(COSINE) * (1 - gain * (1 - np.exp(-np.maximum(STEPS - 4500, 0) / 500)))


def test_a_forecast_that_has_just_missed_widens_says_so_and_stops_no_run():
    usual, run = history(losses(COSINE)), history(with_new_data(-0.04))
    calm, missed = Forecast(usual.up_to(5300)), Forecast(run.up_to(5300))
    assert calm.is_sound and "An earlier forecast missed" in missed.notes()[0]
    assert missed.at(END).low < run.values[-1] < missed.at(END).high
    for seen, stops in [(usual, True), (run, False)]:
        [look] = forecast_looks(seen.up_to(5300), 0.1, "", newest_only=True)
        assert look.stops == stops


@pytest.mark.parametrize("gain", [0.1, -0.1])
def test_a_declared_change_of_data_stops_no_run_that_meets_its_target(gain):
    run = history(with_new_data(gain), data_changes=[4500])
    target = run.values[-1] + 0.01
    assert not any(look.stops for look in forecast_looks(run, target, ""))
    assert min(look.step for look in forecast_looks(run, 0.1, "") if look.stops) == 7300
    late = Forecast(run.up_to(8000))
    assert late.fitted_steps[0] > 5500 and late.at(END).low < run.values[-1] < late.at(END).high
    with pytest.raises(NoForecastError, match="A forecast needs step 7,250"):
        Forecast(run.up_to(6000))


def test_a_change_of_data_is_declared_for_a_file_or_by_any_launch(tmp_path):
    path = write_csv(tmp_path / "run.csv", losses(COSINE)[:50])
    command = ["forecast", path, "--key=mean_bpb", "--json"]
    [note] = aptbench(*command, "--data-changes=8000").lines[-1]["notes"]
    assert note.startswith("The data changes at step 8,000.")
    assert "3 evaluations after the change of data" in aptbench(*command, "--data-changes=4700").err
    assert aptbench(*command, "--data-changes=-1").code == 2

    run = RunFolder(run_folder(tmp_path / "run", 16))
    assert replayed(run.path, "--early-stop-target=0.1")[-1]["stops"]
    assert not replayed(run.path, "--early-stop-target=0.1", "--data-changes=9000")[-1]["stops"]
    run.begin_attempt(load_settings({"data_changes": [9000]}), 512, start_step=None)
    text = aptbench("replay", run.path, "--early-stop-rule=forecast", "--early-stop-target=0.1").out
    assert "would not have stopped" in text and "could not stop the run at step 2500, 3000" in text


def means_of_four(values, rates, **more):
    return history(np.convolve(values, np.ones(4) / 4, "valid"), rates, merge_size=4, **more)


def test_before_a_decay_the_end_follows_merged_scores_and_the_way_there_plain_ones():
    plain = history(losses(LATE_DECAY), LATE_DECAY)

    def forecast(gain):
        merged = means_of_four(plain.values - gain, LATE_DECAY)
        return Forecast(replace(plain, merged=merged).up_to(5000))

    alone, found, real = Forecast(plain.up_to(5000)), forecast(0.045), plain.values[-1]
    assert abs(found.end().value - real) < abs(alone.end().value - real) / 2
    assert found.end().low is None and real < found.end().high
    assert "It follows the merged scores" in found.notes()[0]
    assert found.at(7000) == alone.at(7000)
    assert forecast(-0.045).end() == alone.end()  # the window is too wide


def test_a_forecast_of_merged_scores_is_called_untested_and_waits_for_means_of_new_data():
    [note] = Forecast(means_of_four(losses(COSINE), COSINE).up_to(5000)).notes()
    assert note == "These are merged scores, so the interval is wider, and untested."
    with pytest.raises(NoForecastError, match="has 2 evaluations after the change of data"):
        Forecast(means_of_four(losses(COSINE), COSINE, data_changes=[9000]).up_to(9500))


def with_merged(folder, span):
    """Each score gets a merged twin, of a window that reaches back so many steps."""
    run = RunFolder(folder)
    for evaluation in run.evaluations():
        records, step = run.items(evaluation), evaluation.step
        for record in records:
            record.metrics |= {f"merged/{name}": own for name, own in record.metrics.items()}
        for key, score in [*evaluation.scores.items()]:
            parts = tuple(f"merged/{part}" for part in score.parts)
            evaluation.scores[f"merged/{key}"] = replace(score, parts=parts)
        evaluation.merged = Merged(
            size=2, steps=[step - span, step], is_short=False, has_gaps=False
        )
        run.write(evaluation, records)
    return folder


@pytest.mark.parametrize(("span", "alike"), [(100, True), (400, False)])
def test_merged_scores_are_held_only_against_a_baselines_like_windows(tmp_path, span, alike):
    plan = {"schedule": {"max_steps": str(END)}}
    run = with_merged(run_folder(tmp_path / "run", 8, gap=0.1, **plan), 100)
    baseline = with_merged(run_folder(tmp_path / "baseline", 8, **plan), span)
    rule = ["--early-stop-rule=futility", "--early-stop-key=merged/overall_bpb"]
    outcome = aptbench("replay", run, *rule, "--early-stop-min-delta=0.01", "--baseline", baseline)
    assert ("would have stopped" in outcome.out) == alike
    assert ("of windows like this run's" in outcome.err) != alike
    curves = (Curve.of(RunFolder(folder)) for folder in (run, baseline))
    assert ("merged/overall_bpb" in latest_differences(*curves, load_settings())) == alike


def test_a_forecast_of_a_rising_loss_says_that_it_is_untested(tmp_path):
    end = end_of(write_csv(tmp_path / "run.csv", 3 - losses(COSINE)[:50]))
    assert end["notes"] == [
        "The trend is for the worse. The interval was tested on improving runs."
    ]


def test_an_accuracy_stays_within_its_bounds(tmp_path):
    values = 100 - 2000 * (losses(COSINE) - 1) ** 4 / 10
    key = "glossary_supplement"  # holds both "loss" and "ppl"
    end = end_of(write_csv(tmp_path / "run.csv", values.clip(1)[:50], key=key), key)
    assert values[49] < end["value"] < end["high"] <= 100
    assert "An accuracy can jump" in end["notes"][0]


@pytest.mark.parametrize(
    ("values", "key", "reason"),
    [
        (losses(COSINE)[:4], "mean_bpb", "Too few points"),
        (losses(COSINE)[:1], "mean_bpb", "has 1 evaluation after"),
        (losses(COSINE)[:10], "mean_bpb", "Too early: step 1,000 is 10.0%"),
        (losses(COSINE), "mean_bpb", "Add rows with only a step and a learning rate"),
        (25 + np.random.default_rng(0).normal(size=50), "accuracy", "at chance"),
        (np.zeros(50), "accuracy", "at chance"),
        (np.linspace(25, 26, 50), "accuracy", "at chance"),
        (np.linspace(0.1, 0.9, 50), "aptbench/overall", "at chance"),  # in percent
        (np.full(50, 250), "grad_norm", "neither a loss"),
        (losses(COSINE)[:50], "val_ce", "is read as an accuracy"),
        (np.full(50, 1.3), "mean_bpb", "has not changed at all"),
        (losses(COSINE)[:50] - 0.1 * (STEPS[:50] >= 3600), "mean_bpb", "at step 3,600, far beyond"),
        (losses(COSINE)[:50] + (STEPS[:50] == 5000), "mean_bpb", "at step 5,000, far beyond"),
    ],
)
def test_a_guess_is_refused_with_its_reason(tmp_path, values, key, reason):
    assert reason in refusal(write_csv(tmp_path / "run.csv", values, key=key), key)


def test_an_export_of_a_running_job_is_not_taken_for_the_whole_schedule(tmp_path):
    path = write_csv(tmp_path / "run.csv", losses(COSINE)[:50])
    path.write_text("\n".join(path.read_text().splitlines()[:52]))
    assert "ends at step 5,100, just after its last score" in refusal(path)
    assert end_of(write_csv(path, losses(COSINE)[:99]))["step"] == END


def test_an_export_from_late_in_the_decay_says_what_it_takes_for_the_end(tmp_path):
    path = write_csv(tmp_path / "run.csv", losses(COSINE)[:84])
    assert end_of(path)["notes"] == []
    path.write_text("\n".join(path.read_text().splitlines()[:86]))
    assert "ends at step 8,500, just after its last score, and that is" in end_of(path)["notes"][0]


def test_a_run_that_has_diverged_is_not_forecast_from_its_scores_before(tmp_path):
    values, path = losses(COSINE)[:50], tmp_path / "run.csv"
    write_csv(path, [*values, np.nan, np.nan])
    assert "line 52: mean_bpb is NaN from here on" in refusal(path)
    expected = end_of(write_csv(path, values))
    assert end_of(write_csv(path, [*values, *[np.nan] * 50])) == expected  # NaN for "no score"


def test_a_file_with_only_the_rates_still_to_come_is_told_what_it_lacks(tmp_path):
    path = write_csv(tmp_path / "run.csv", losses(COSINE)[:50], [""] * 50 + [*COSINE[50:]])
    assert "has no learning rate up to step 4,600" in refusal(path)


def test_a_wandb_export_gives_each_result_its_own_step(tmp_path):
    values = losses(COSINE)[:50]
    expected = end_of(write_csv(tmp_path / "plain.csv", values))["value"]
    key = "web-1 - aptbench/overall_bpb"
    names = ["Step", "web-1 - train/global_step", "web-1 - train/learning_rate"]
    names += ["web-1 - aptbench/step", key, f"{key}__MIN", f"{key}@8192"]
    rows = [[n, step, rate] for n, (step, rate) in enumerate(zip(STEPS, COSINE, strict=True))]
    for row, step, value in zip(rows[2:], STEPS, values, strict=False):  # logged two rows late
        row += [step, f"{value:.6f}", 0]

    def export():
        lines = (",".join(f'"{cell}"' for cell in row) for row in [names, *rows])
        (tmp_path / "export.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
        return tmp_path / "export.csv"

    assert end_of(export(), "overall_bpb")["value"] == pytest.approx(expected)
    rows[60] += [5900, "", "", 1.1]
    assert "The series changed: after step 5,000" in refusal(export(), "overall_bpb")
    names[-1] = "code-1 - aptbench/overall_bpb"
    assert "Give the whole name" in refusal(export(), "overall_bpb")
    assert end_of(export(), key)["value"] == pytest.approx(expected)
    names[1] = "web-1 - train/epoch"
    assert "counts log calls and not training steps" in refusal(export(), key)


def test_a_wandb_history_that_pandas_saved_is_read(tmp_path):
    values, path = losses(COSINE)[:50].round(6), tmp_path / "history.csv"
    expected = end_of(write_csv(path, values))["value"]
    history = pd.DataFrame({"_step": STEPS, "lr": COSINE})
    history.loc[2:51, ["aptbench/step", "aptbench/mean_bpb"]] = np.c_[STEPS[:50], values]
    history.loc[:49, "aptbench-1 - train/loss"] = values
    history.to_csv(path)
    assert end_of(path)["value"] == pytest.approx(expected)
    assert end_of(path, "loss")["value"] == pytest.approx(expected)
    history.assign(_step=history.index).to_csv(path)
    assert "_step is 2 where aptbench/step is 100, so it counts log calls" in refusal(path)


@pytest.mark.parametrize("name", ["optim/learning_rate_group0", "optim/LR (group 0)", "lr-AdamW"])
def test_the_learning_rate_is_found_under_other_trainers_names(tmp_path, name):
    expected = end_of(path := write_csv(tmp_path / "run.csv", losses(COSINE)[:50]))
    path.write_text(path.read_text().replace("learning_rate", name).replace("step", "iteration"))
    assert end_of(path) == expected


def test_a_spreadsheets_csv_reads_as_a_clean_one(tmp_path):
    path = write_csv(tmp_path / "run.csv", losses(COSINE)[:50])
    expected, text = end_of(path), path.read_text()
    saved = text.replace(",", ";").replace(".", ",").replace("learning_rate", "Learning Rate")
    path.write_text(f"My run\n\n{saved}\n;;\n")
    assert end_of(path) == expected
    path.write_text(text.replace("\n300,", "\n200,"))
    assert "line 4: step 200 has another" in refusal(path)


def run_folder(folder, seen=20, *, gap=0.0, rates=COSINE, planned=True, **options):
    """Evaluated 20 times over the whole schedule."""
    [run] = World(np.random.default_rng(0), step_shift=0.002).mix(1, losses(rates)[4::5] - 1 + gap)
    on_disk(folder, run[:seen], steps=STEPS[4::5].tolist(), **options)
    if planned:
        RunFolder(folder).store_planned_rates(1, list(zip(STEPS.tolist(), rates, strict=True)))
    return folder


def replayed(run, *flags):
    return aptbench("replay", run, "--early-stop-rule=forecast", *flags, "--json").lines


def test_a_run_folder_is_forecast_and_drawn(tmp_path):
    whole, half = run_folder(tmp_path / "whole"), run_folder(tmp_path / "half", 10)
    real, end = end_of(whole, "overall_bpb"), end_of(half, "overall_bpb")
    assert real["low"] == real["high"] == show(whole)[-1]["scores"]["overall_bpb"]
    assert end["step"] == END
    assert end["low"] < real["value"] < end["high"]
    text = aptbench("report", half, "-o", tmp_path / "half.svg").out
    assert f"half: overall_bpb is forecast to end at {end['value']:.3f}" in text
    assert "dashed: the forecast" in (tmp_path / "half.svg").read_text(encoding="utf-8")


def test_a_forecast_of_some_tasks_says_so_and_is_drawn_with_its_target(tmp_path):
    run = RunFolder(run_folder(tmp_path / "run", 10, edit=lambda r: r.task == TASKS[0]))
    run.begin_attempt(
        load_settings({"early_stop": {"rule": "forecast", "target": 1.25}}), 512, 5000
    )
    run.store_planned_rates(2, list(zip(STEPS.tolist(), COSINE, strict=True)))
    headline = "overall_bpb (only 1 of its 3 tasks) is forecast"
    assert headline in aptbench("forecast", run.path).out
    assert headline in aptbench("report", run.path, "-o", tmp_path / "run.svg").out
    assert "on overall_bpb (only 1 of its 3 tasks) would" in aptbench("replay", run.path).out
    assert "target 1.25" in (tmp_path / "run.svg").read_text(encoding="utf-8")


def test_a_run_folder_is_refused_without_a_schedule_at_chance_or_after_a_change(tmp_path):
    def guessing(record):
        record.metrics["chance"] = 0.9

    unplanned = run_folder(tmp_path / "unplanned", 10, planned=False)
    assert "recorded no learning-rate schedule" in refusal(unplanned, "overall_bpb")
    run = RunFolder(run_folder(tmp_path / "run", 16, edit=guessing))
    assert "no better than chance" in refusal(run.path, "overall")
    for evaluation in run.evaluations()[8:]:
        run.write(evaluation.model_copy(update={"series": "@8192"}), run.items(evaluation))
    assert "The series changed after step 4,000" in refusal(run.path, "overall_bpb")


def test_the_rule_stops_for_a_target_or_a_baseline_that_is_out_of_reach(tmp_path):
    run = run_folder(tmp_path / "run")
    end = show(run)[-1]["scores"]["overall_bpb"]
    assert not any(look["stops"] for look in replayed(run, f"--early-stop-target={end}"))
    stop = replayed(run, f"--early-stop-target={end - 0.08}")[-1]
    assert stop["stops"] and stop["step"] <= 0.6 * END
    assert "is forecast to miss its target" in stop["reason"]
    cut = run_folder(tmp_path / "cut", stop["step"] // 500)
    assert replayed(cut, f"--early-stop-target={end - 0.08}")[-1] == stop

    flags = ["--early-stop-min-delta=0.02", "--baseline"]
    ahead = replayed(run, *flags, run_folder(tmp_path / "better", gap=-0.1))[-1]
    assert (ahead["step"], ahead["stops"]) == (stop["step"], True)
    assert not replayed(run, *flags, run_folder(tmp_path / "near", gap=-0.015))[-1]["stops"]
    older = run_folder(tmp_path / "older", 10, planned=False, schedule={"max_steps": str(END)})
    for baseline, words in [
        (older, "has not reached the end of its schedule"),
        (cut, "has not reached the end of its schedule"),
        (run_folder(tmp_path / "other", 1, fingerprint="other"), "on this run's items"),
    ]:
        assert words in aptbench("replay", run, "--early-stop-rule=forecast", *flags, baseline).err


def test_the_rule_is_replayed_on_a_run_that_had_another(tmp_path):
    run = RunFolder(run_folder(tmp_path))
    expected = replayed(tmp_path, "--early-stop-target=1.25")
    run.begin_attempt(load_settings({"early_stop": {"rule": "plateau", "min_delta": 1}}), 512, END)
    run.store_planned_rates(2, list(zip(STEPS.tolist(), COSINE, strict=True)))
    assert replayed(tmp_path, "--early-stop-target=1.25") == expected


def test_a_replay_says_that_a_run_went_on_only_if_it_did(tmp_path):
    flags = ["--early-stop-rule=forecast", "--early-stop-target=1"]
    text = aptbench("replay", run_folder(tmp_path / "whole"), *flags).out
    assert "The run went on to step 10000, where overall_bpb was 1.349." in text
    text = aptbench("replay", run_folder(tmp_path / "stopped", 5), *flags).out
    assert "would have stopped this run" in text
    assert "went on" not in text


def test_the_rule_does_not_stop_before_a_decay_that_it_has_not_seen(tmp_path):
    found = replayed(run_folder(tmp_path, 16, rates=LATE_DECAY), "--early-stop-target=0.1")
    assert found
    assert not any(look["stops"] for look in found)
    assert list(found[0]) == ["rule", "key", "step", "value", "bound", "stops", "reason"]
    text = aptbench("replay", tmp_path, "--early-stop-rule=forecast", "--early-stop-target=0.1").out
    assert text.count("not known") == len(found) + 1
    assert "the decay may add to the gain" in log_line(forecast_live(tmp_path), {})


def forecast_live(folder):
    run, settings = RunFolder(folder), load_settings({"forecast": True})
    latest = run.evaluations()[-1]
    annotator = Annotator(run, settings, mock.Mock())
    with mock.patch.object(annotator, "_settings_for", return_value=settings):
        annotator.annotate(latest, run.items(latest))
    return latest


def test_a_live_forecast_says_that_trainers_default_schedule_is_untested(tmp_path):
    assert forecast_live(run_folder(tmp_path / "cosine", 10)).remarks == []
    linear = run_folder(tmp_path / "linear", 10, rates=np.linspace(1e-3, 0, 100))
    [remark] = forecast_live(linear).remarks
    assert remark.startswith("Forecast of overall_bpb: This is not a cosine schedule")


def test_steps_before_a_resume_keep_the_rates_that_they_were_trained_with(tmp_path):
    run, plan = RunFolder(run_folder(tmp_path, 10)), list(zip(STEPS.tolist(), COSINE, strict=True))
    for start, rate in [(3000, 1.0), (4000, 2.0), (3500, 3.0)]:  # the last rolls the second back
        attempt = run.begin_attempt(load_settings(), 512, start)
        run.store_planned_rates(attempt.number, [(step, rate) for step in range(0, 12_001, 500)])
        run.note_progress(attempt.number, Progress(step=start + 1000))
    later = [(step, 3.0) for step in range(3500, 12_001, 500)]
    assert run.planned_rates() == [*plan[:29], (3000, 1.0), *later]
    attempt = run.begin_attempt(load_settings(), 512, 0)
    run.store_planned_rates(attempt.number, later)
    assert run.planned_rates() == later


def test_an_open_interval_is_drawn_to_the_edge_of_its_chart(tmp_path):
    curve = Curve.of(RunFolder(run_folder(tmp_path, 12, rates=LATE_DECAY)))
    drawn = run_charts.of_run(curve, "overall_bpb")
    axes = Figure().add_subplot()
    assert list(drawn.main[0].draw(axes))
    outline = axes.collections[-1].get_paths()[0].vertices
    assert 1 < axes.get_ylim()[0] == outline[outline[:, 0] == END, 1].min()


def test_a_finished_run_that_planned_no_rates_is_replayed_on_those_it_logged(tmp_path):
    run = run_folder(tmp_path, planned=False, schedule={"max_steps": str(END)})
    rows = [LogRow(step=s, learning_rate=r) for s, r in zip(STEPS.tolist(), COSINE, strict=True)]
    append_log(RunFolder(run), 1, rows)
    assert replayed(run, "--early-stop-target=0.1")[-1]["stops"]


@pytest.mark.slow
def test_two_ranks_stop_on_the_forecast_save_and_decide_the_same_after_a_resume(tmp_path):
    environment = {"PYTHONPATH": str(ROOT / "tests")}
    log = launch("tests/jobs/forecast_stop.py", tmp_path, ranks=2, environment=environment)
    assert {(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)} == {"14 14"}
    assert (tmp_path / "unbroken/checkpoint-14/optimizer.pt").exists()
    unbroken, resumed = (
        RunFolder.open(tmp_path / n).evaluations()[-1] for n in ("unbroken", "run")
    )
    assert (unbroken.attempt, resumed.attempt) == (1, 2)
    assert unbroken.stop == resumed.stop
    assert "is forecast to miss its target of 0.5" in unbroken.stop.reason

    end, row = end_of(tmp_path / "run", "overall_bpb"), to_row(resumed, {})
    logged = [row[f"aptbench_forecast/overall_bpb{side}"] for side in ("_low", "", "_high")]
    assert logged == pytest.approx([end["low"], end["value"], end["high"]])
    assert f"Forecast of overall_bpb at step 60: {end['value']:.3f}" in log

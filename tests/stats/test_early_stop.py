import json
import logging

import numpy as np
import pytest
import wandb
import wandb_file
from simulated_runs import LOOKS, STEPS, World, on_disk
from support import FEW_ITEMS, aptbench, show, tiny_model, tiny_tokenizer, tiny_trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from aptbench_callback import APTBenchCallback, APTBenchMonitor, UsageError
from aptbench_callback.config.loading import load_settings
from aptbench_callback.stats.curves import Curve
from aptbench_callback.stats.stopping import decide, looks
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import LogRow, RunFolder, append_log

PLATEAU = ["--early-stop-rule=plateau", "--early-stop-min-delta=0.05", "--early-stop-patience=3"]
EVERY_STEP = FEW_ITEMS | {"every_steps": 1, "mode": "blocking"}
REACHED = {"rule": "target", "target": 1e6, "patience": 2}


@pytest.fixture
def world():
    return World(np.random.default_rng(0))


def stop_step(run, *flags):
    lines = aptbench("replay", run, *flags, "--json").lines
    return next((line["step"] for line in lines if line["stops"]), None)


def test_replay_finds_the_plateau_and_decides_the_same_without_what_came_later(tmp_path, world):
    [run] = world.mix(1, -0.05 * np.minimum(np.arange(LOOKS), 8))
    whole = on_disk(tmp_path / "whole", run)
    step = stop_step(whole, *PLATEAU)
    assert 1100 < step < 2000
    count = STEPS.index(step) + 1
    assert stop_step(on_disk(tmp_path / "cut", run[:count]), *PLATEAU) == step
    assert stop_step(on_disk(tmp_path / "short", run[: count - 1]), *PLATEAU) is None
    assert (
        f"At step {step}, overall_bpb has reached a plateau"
        in aptbench("replay", whole, *PLATEAU).out
    )
    assert stop_step(whole, *PLATEAU, "--early-stop-warmup-steps=1500") is None

    for failed in range(150, 1200, 100):
        RunFolder(whole).write(Evaluation(step=failed, attempt=1, status="failed"))
    assert stop_step(whole, *PLATEAU) == step


def test_a_rule_that_is_added_later_does_not_stop_a_run_for_its_past(tmp_path, world):
    [run] = world.mix(1, -0.05 * np.maximum(np.arange(LOOKS) - 11, 0))
    settings = load_settings({"early_stop": {"rule": "plateau", "min_delta": 0.05, "patience": 3}})
    recovered, flat = on_disk(tmp_path / "whole", run), on_disk(tmp_path / "flat", run[:12])
    assert stop_step(recovered, *PLATEAU) <= 1200
    assert decide(Curve.of(RunFolder(flat)), settings, None).step == 1200
    assert decide(Curve.of(RunFolder(recovered)), settings, None) is None


def test_the_newest_look_reads_few_items_and_decides_as_a_replay_does(tmp_path, world, monkeypatch):
    ours, theirs = world.mix(2, -0.05 * np.arange(LOOKS))
    run, other = on_disk(tmp_path / "run", ours + 0.3), on_disk(tmp_path / "other", theirs)
    futility = load_settings(
        {"early_stop": {"rule": "futility", "min_delta": 0.1}, "baseline": other}
    )
    plateau = load_settings({"early_stop": {"rule": "plateau", "min_delta": 0.01}})

    def judged(settings, **newest):
        curves = (Curve.of(RunFolder(folder)) for folder in (run, other))
        return list(looks(next(curves), settings, next(curves), **newest))

    expected = judged(futility)[-1]
    assert not judged(plateau)[-1].stops
    read, columns = set(), RunFolder.item_columns
    monkeypatch.setattr(RunFolder, "item_columns", lambda f, e: read.add(e.step) or columns(f, e))
    assert not any(look.stops for look in judged(plateau, newest_only=True))
    assert not read
    assert judged(futility, newest_only=True) == [expected]
    assert len(read) == LOOKS - 4


def test_a_target_is_from_below_for_accuracy_and_from_above_for_bits(tmp_path, world):
    run = on_disk(tmp_path, *world.mix(1, 0.5 - 0.05 * np.arange(LOOKS)))
    for key, target, sign in (("overall_bpb", 1.2, -1), ("group/action", 50, 1)):
        flags = ["--early-stop-rule=target", f"--early-stop-key={key}", "--early-stop-patience=2"]
        step = stop_step(run, *flags, f"--early-stop-target={target}")
        past = [line["step"] for line in show(run) if sign * (line["scores"][key] - target) >= 0]
        assert past[1] <= step <= past[5]


def test_futility_needs_the_baselines_schedule(tmp_path, world):
    ours, theirs = (run[:10] for run in world.mix(2))
    run, same = on_disk(tmp_path / "run", ours + 0.3), on_disk(tmp_path / "same", theirs)
    flags = ["--early-stop-rule=futility", "--early-stop-min-delta=0.05", "--baseline"]
    assert stop_step(run, *flags, same) == 500
    assert stop_step(same, *flags, run) is None

    def refusal(baseline):
        outcome = aptbench("replay", run, *flags, baseline)
        assert outcome.code == 2
        return outcome.err

    linear = on_disk(tmp_path / "linear", theirs[:1], schedule={"lr_scheduler_type": "linear"})
    assert "lr_scheduler_type is linear, not cosine" in refusal(linear)
    assert "had seen 500 tokens" in refusal(
        on_disk(tmp_path / "half", theirs[:1], tokens_per_step=5)
    )
    assert "recorded none" in refusal(on_disk(tmp_path / "unknown", theirs[:1], schedule=None))
    for folder, rate in ((run, 1e-3), (same, 2e-4)):  # as a scheduler of the user's own would log
        append_log(RunFolder(folder), 1, [LogRow(step=300, learning_rate=rate)])
    assert "rate at step 300 was 0.0002, not 0.001" in refusal(same)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"early_stop": {"min_delta": 1}}, "early_stop.rule is missing"),
        ({"early_stop": {"rule": "plateau"}}, "needs early_stop.min_delta"),
        ({"early_stop": {"rule": "plateau", "min_delta": 0}}, "positive"),
        ({"early_stop": {"rule": "futility", "min_delta": 1}}, "needs baseline"),
        ({"early_stop": REACHED | {"key": "acton_bpb"}}, "Did you mean action_bpb"),
        ({"baseline": "nowhere"}, "baseline: .* is not a run folder"),
        ({"early_stop": {"rule": "futility", "min_delta": 1}, "baseline": "cosine"}, "not linear"),
    ],
)
def test_a_wrong_rule_is_refused_before_the_first_step(
    tmp_path, world, monkeypatch, settings, words
):
    monkeypatch.chdir(tmp_path)
    on_disk(tmp_path / "cosine", world.mix(1)[0][:1])
    with pytest.raises(UsageError, match=words):
        tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS, **settings)]).train()


@pytest.mark.slow
def test_futility_stops_with_a_checkpoint_and_a_resumed_run_decides_the_same(tmp_path, caplog):
    def train(name, model, resume=None, **settings):
        saves = {"save_strategy": "steps", "save_steps": 3, "enable_jit_checkpoint": True}
        callback = APTBenchCallback(EVERY_STEP, limit=6, **settings)
        trainer = tiny_trainer(
            tmp_path / name, [callback], steps=7, model=model, **saves, **dashboards
        )
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / name / resume))
        wandb.finish()
        return trainer.state.global_step

    def worse():
        model = tiny_model()
        model.model.norm.weight.data *= 30
        return model

    dashboards = {"report_to": "none", "learning_rate": 1e-4}
    assert train("baseline", tiny_model()) == 7
    dashboards["report_to"] = ["wandb", "tensorboard"]
    rule = {"rule": "futility", "min_delta": 0.1, "patience": 5}
    futile = {"baseline": tmp_path / "baseline", "early_stop": rule}
    assert train("run", worse(), **futile) == 5
    assert "Training stops at step 5. At step 5, overall_bpb trails the baseline" in caplog.text
    assert (tmp_path / "run/checkpoint-5/optimizer.pt").exists()
    assert RunFolder.open(tmp_path / "run").progress(1).ended  # so it was taken for no preemption
    assert stop_step(tmp_path / "run") == 5

    [file] = wandb_file.files(tmp_path)
    ours, theirs = show(tmp_path / "run"), show(tmp_path / "baseline")
    gaps = [
        a["scores"]["action_bpb"] - b["scores"]["action_bpb"]
        for a, b in zip(ours, theirs, strict=False)
    ]
    low, logged, high = (
        dict(wandb_file.curve(file, f"aptbench_baseline/action_bpb{end}"))
        for end in ("_low", "", "_high")
    )
    assert logged == pytest.approx(dict(enumerate(gaps)))
    assert all(low[step] < logged[step] < high[step] for step in logged)
    assert [row["train/global_step"] for row in wandb_file.rows(file) if "train/loss" in row] == [
        1,
        2,
        3,
        4,
        5,
    ]
    tables = [json.loads(p.read_text()) for p in file.parent.glob("files/media/table/**/*.json")]
    table = max(tables, key=lambda table: table["data"][0][0])
    shown = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [row["output"] for row in shown] == [
        item["output"] for item in sorted(ours[-1]["items"], key=lambda i: (i["task"], i["row"]))
    ]
    assert all(row["question"] for row in shown)

    assert train("run", worse(), "checkpoint-3", **futile) == 5
    assert "The stop rule fired. At step 5" in aptbench("show", tmp_path / "run").out
    board = EventAccumulator(str(tmp_path / "run/runs/aptbench")).Reload()
    points = {event.step: event.value for event in board.Scalars("aptbench/action_bpb")}
    assert len(board.Scalars("aptbench/action_bpb")) == 6
    assert points == pytest.approx({line["step"]: line["scores"]["action_bpb"] for line in ours})


@pytest.mark.slow
def test_warn_only_alerts_once_and_a_later_launch_obeys_the_rule(tmp_path, caplog):
    def launch(steps, **rule):
        settings = {
            "early_stop": REACHED | rule,
            "output_dir": tmp_path,
            "start_step": steps[0] - 1,
        }
        with APTBenchMonitor(
            EVERY_STEP, model=model, tokenizer=tiny_tokenizer(), **settings
        ) as monitor:
            return [monitor.step(step, loss=1 / step) for step in steps]

    model = tiny_model()
    with wandb.init():
        assert launch([1, 2, 3, 4], warn_only=True) == [False] * 4
    [file] = wandb_file.files(tmp_path)
    [alert] = [record.alert for record in wandb_file.records(file) if record.HasField("alert")]
    assert alert.text.startswith("At step 3, overall_bpb has reached its target")
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert sum("early_stop.warn_only" in warning for warning in warnings) == 1
    assert launch([5]) == [True]

"""Several launches, callbacks or trials around one run folder. Most only export, which is quick."""

import json
import logging
import sys
import threading

import pytest
import wandb
import wandb_file
from support import (
    FEW_ITEMS,
    aptbench,
    is_writing,
    show,
    statuses,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
    wait_for,
)

from aptbench_callback import APTBenchCallback, APTBenchMonitor
from aptbench_callback.config.settings import Settings
from aptbench_callback.sidecar import supervisor
from aptbench_callback.store.lineage import Progress
from aptbench_callback.store.lock import Lock
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import snapshots
from aptbench_callback.training import startup


@pytest.fixture
def no_model_check(monkeypatch):
    """An export's worker only checks the model, which takes ten seconds and is tested elsewhere."""
    monkeypatch.setattr(
        supervisor, "COMMAND", [sys.executable, "-c", """print('{"kind": "ready"}')"""]
    )


def monitor(folder, **settings):
    given = {"output_dir": folder, "every_steps": 2, "mode": "export"} | settings
    return APTBenchMonitor(FEW_ITEMS, model=tiny_model(), tokenizer=tiny_tokenizer(), **given)


def exported(folder):
    return [snapshot.step for snapshot in snapshots(folder / "spool")]


def test_the_last_step_is_exported_though_it_was_first_refused(tmp_path, no_model_check):
    with monitor(tmp_path, export_limit_gb=3.5 * 4 * tiny_model().num_parameters() / 1e9) as run:
        for step in range(1, 7):
            wait_for(lambda: not is_writing())
            run.step(step)
    assert exported(tmp_path) == [0, 2, 6]
    assert statuses(tmp_path) == {4: "skipped"}


def test_a_second_launch_gets_a_folder_of_its_own(tmp_path, no_model_check, caplog):
    with monitor(tmp_path) as first:
        with monitor(tmp_path):
            pass
        first.step(2)
    assert (exported(tmp_path), exported(tmp_path / "parallel-2")) == ([0, 2], [0])
    assert f"results go to {tmp_path}/parallel-2" in caplog.text


@pytest.mark.slow
def test_two_callbacks_keep_their_own_tasks_and_curves(tmp_path):
    tasks = ["terminal/command", "research/answer"]
    callbacks = [APTBenchCallback(FEW_ITEMS, tasks=task, mode="blocking") for task in tasks]
    with wandb.init():
        tiny_trainer(tmp_path, callbacks, steps=1, report_to="wandb").train()
    [file] = wandb_file.files(tmp_path)
    for task, folder, suffix in zip(tasks, ["", "parallel-2"], ["", "#2"], strict=True):
        results, key = show(tmp_path / "aptbench" / folder), f"aptbench/overall_bpb{suffix}"
        assert {item["task"] for result in results for item in result["items"]} == {task}
        logged = [(r[f"aptbench/step{suffix}"], r[key]) for r in wandb_file.rows(file) if key in r]
        assert logged == [(result["step"], result["scores"]["overall_bpb"]) for result in results]


def test_each_trial_of_a_search_has_a_folder(tmp_path, no_model_check):
    trainer = tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS, mode="export")], steps=1)
    trainer.model_init = lambda: tiny_model()
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", [0.01])},
        n_trials=2,
        backend="optuna",
    )
    assert [exported(tmp_path / f"aptbench/trial-{n}") for n in (1, 2)] == [[0, 1]] * 2


def test_a_resume_keeps_the_results_of_the_launch_that_wrote_its_checkpoint(
    tmp_path, no_model_check
):
    run, saves = RunFolder(tmp_path / "run"), {"save_strategy": "steps", "save_steps": 2}

    def launch(name, steps, resume=None, **more):
        callback = APTBenchCallback(FEW_ITEMS, mode="export", output_dir=run.path)
        trainer = tiny_trainer(tmp_path / name, [callback], steps=steps, **saves, **more)
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume))
        run.write(Evaluation(step=steps - 1, attempt=run.last_training().number, status="failed"))
        return [(result.step, result.attempt) for result in run.evaluations()]

    launch("first", 4)
    assert launch("second", 4, "first/checkpoint-2") == [(3, 2)]
    restoring = {"restore_callback_states_from_checkpoint": True}
    assert launch("third", 6, "first/checkpoint-4", **restoring) == [(3, 1), (5, 3)]


def test_a_checkpoint_from_a_run_without_the_callback_inherits_no_result(tmp_path, no_model_check):
    run = RunFolder(tmp_path / "aptbench")
    tiny_trainer(tmp_path, [], steps=2, save_strategy="steps", save_steps=2).train()
    tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS, mode="export")], steps=3).train()
    run.write(Evaluation(step=1, attempt=1, status="failed"))
    resumed = tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS, mode="export")], steps=3)
    resumed.train(resume_from_checkpoint=True)
    assert run.evaluations() == []


def test_a_loop_that_goes_back_leaves_the_abandoned_steps_behind(tmp_path, no_model_check):
    run = RunFolder(tmp_path)
    with monitor(tmp_path) as loop:
        first = loop.launch_id
        for step in (1, 2, 3, 4, 3, 4):  # the weights of step 2 are loaded again after step 4
            wait_for(lambda: not is_writing())
            loop.step(step)
            if step % 2:
                run.write(Evaluation(step=step, attempt=len(run.attempts()), status="failed"))
    assert loop.launch_id != first
    assert [(result.step, result.attempt) for result in run.evaluations()] == [(1, 1), (3, 2)]
    assert [(s.step, s.attempt) for s in snapshots(run.spool)] == [(0, 1), (2, 1), (4, 1), (4, 2)]


@pytest.mark.slow
def test_a_launch_that_scores_leaves_an_earlier_ones_exports_for_watch(tmp_path):
    with monitor(tmp_path) as loop:
        for step in range(1, 5):
            wait_for(lambda: not is_writing())
            loop.step(step)
    with monitor(tmp_path, mode="blocking", start_step=4):
        pass
    assert (statuses(tmp_path), exported(tmp_path)) == ({0: "ok", 2: "skipped", 4: "ok"}, [2])


def test_a_launch_that_loses_its_folder_says_so(tmp_path, no_model_check, caplog, monkeypatch):
    with monitor(tmp_path) as loop, monkeypatch.context() as patch:
        patch.setattr(Lock, "held", False)
        loop.step(2)
    assert "now belongs to another launch, so training goes on" in caplog.text


@pytest.mark.parametrize("other_step", [0, 1])
def test_a_job_that_stood_still_gets_its_folder_back_unless_the_other_trained(
    other_step, tmp_path, no_model_check, caplog, monkeypatch
):
    monkeypatch.setattr("aptbench_callback.store.lock._TOUCH_EVERY_S", 0.02)
    caplog.set_level(logging.INFO)
    run, other = RunFolder(tmp_path), Lock(tmp_path, "training")
    other.next_number = lambda: 2  # as if it had waited for the silent holder
    with monitor(tmp_path) as loop:
        wait_for(lambda: not is_writing())
        assert other.try_acquire()
        wait_for(lambda: (tmp_path / "locks/training.1").read_text() == "free")
        number = run.begin_attempt(Settings(), 512, start_step=0).number
        run.write(Evaluation(step=0, attempt=number, status="failed", reason="It was stopped."))
        run.note_progress(number, Progress(step=other_step))
        other.release()
        if other_step:
            wait_for(lambda: all(thread.name != "aptbench" for thread in threading.enumerate()))
        else:
            wait_for(lambda: "evaluations go on" in caplog.text)
        loop.step(2)
    expected = (2, [0], {0: "failed"}) if other_step else (1, [0, 2], {})
    assert (run.last_training().number, exported(tmp_path), statuses(tmp_path)) == expected


def test_no_amount_of_free_space_that_is_asked_for_raises(tmp_path, no_model_check):
    with monitor(tmp_path, min_free_gb=float("inf")):
        pass
    assert statuses(tmp_path) == {0: "failed"}


def test_a_loop_that_keeps_no_launch_id_gets_only_what_is_certain(tmp_path, no_model_check):
    run = RunFolder(tmp_path)

    def launch(start, steps=(), **more):
        with monitor(tmp_path, start_step=start, **more) as loop:
            for step in steps:
                loop.step(step)
        for step in steps:
            run.write(Evaluation(step=step, attempt=run.last_training().number, status="failed"))
        return loop.launch_id, [(result.step, result.attempt) for result in run.evaluations()]

    launch(0, [1, 3, 5])
    second, _ = launch(1, [3, 5])
    run.note_progress(2, Progress.under_way(3, 2))  # as if it had been killed after step 5
    assert launch(5)[1] == [(1, 1)]
    assert launch(5, resumed_launch=second)[1] == [(1, 1), (3, 2), (5, 2)]


@pytest.mark.slow
def test_a_run_scores_again_once_another_scorer_has_ended(tmp_path, caplog, queues):
    other = Lock(tmp_path, "scoring")
    assert other.acquire()
    with monitor(tmp_path, mode="blocking") as run:
        assert "Until that one ends, this one only exports" in caplog.text
        other.release()
        wait_for(lambda: queues[0].scoring)
        run.step(2)
    assert statuses(tmp_path) == {0: "ok", 2: "ok"}
    assert aptbench("watch", tmp_path, "--once", "--items=nowhere").code == 2


@pytest.mark.parametrize("part", ["find_shards", "training_gpus", "describe_model", "place"])
def test_no_fault_at_start_up_reaches_training(part, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(startup, part, lambda *_, **__: {}["surprise"])
    trainer = tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS)], steps=1)
    assert trainer.train().global_step == 1
    [warning] = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert warning == "Nothing will be evaluated, and training goes on: KeyError: 'surprise'"


def test_trainers_planned_rates_are_those_that_it_then_uses(tmp_path, no_model_check):
    schedule = {"lr_scheduler_type": "cosine", "warmup_steps": 2}
    tiny_trainer(
        tmp_path, [APTBenchCallback(FEW_ITEMS, mode="export")], steps=6, **schedule
    ).train()
    lines = (tmp_path / "aptbench/attempts/1/log.jsonl").read_text().splitlines()
    used = [json.loads(line)["learning_rate"] for line in lines]  # step N uses the rate of N - 1
    assert [rate for _, rate in RunFolder.open(tmp_path).planned_rates()] == [*used, 0]

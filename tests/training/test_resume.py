import os
import subprocess
import sys

import psutil
import pytest
import wandb
import wandb_file
from support import (
    FEW_ITEMS,
    ROOT,
    assert_same_records,
    at_step,
    is_alive,
    show,
    tiny_model,
    tiny_trainer,
    wait_for,
)

from aptbench_callback import APTBenchCallback
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.lineage import Progress
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder


def blocking(**settings):
    return [APTBenchCallback(FEW_ITEMS, every_steps=1, mode="blocking", **settings)]


@pytest.mark.slow
def test_a_killed_and_resumed_run_has_the_curve_of_an_unbroken_one(tmp_path, caplog):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    command = [sys.executable, ROOT / "tests/jobs/until_killed.py", broken]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}) as job:
        try:
            tiny_trainer(unbroken, blocking(), steps=7).train()
            wait_for((broken / "waiting").exists)
            family = psutil.Process(job.pid).children(recursive=True)
        finally:
            job.kill()
    assert family
    wait_for(lambda: not any(map(is_alive, family)), seconds=10)
    assert [result["step"] for result in show(broken)] == [0, 1, 2, 3, 4, 5]

    with wandb.init():
        trainer = tiny_trainer(broken, blocking(), steps=7, report_to="wandb")
        trainer.train(resume_from_checkpoint=True)
    resumed = show(broken)
    assert [(r["step"], r["attempt"]) for r in resumed] == [(n, 1 + (n > 4)) for n in range(8)]
    for ours, theirs in zip(resumed, show(unbroken), strict=True):
        assert_same_records(ours, theirs, bits=1e-3)
    assert "1 earlier results, up to step 5, are set aside" in caplog.text
    assert list((broken / "aptbench/spool").iterdir()) == []
    [file] = wandb_file.files(tmp_path)
    expected = [(result["step"], result["scores"]["action_bpb"]) for result in resumed]
    assert wandb_file.curve(file, "aptbench/action_bpb") == expected


@pytest.mark.slow
def test_a_longer_context_keeps_the_curves_and_a_larger_window_names_its_own(tmp_path):
    def train(steps, context, **settings):
        model = tiny_model(max_position_embeddings=context)
        saves = {"save_strategy": "steps", "save_steps": 1, "report_to": "wandb"}
        with wandb.init(id="same"):
            trainer = tiny_trainer(
                tmp_path, blocking(**settings), steps=steps, model=model, **saves
            )
            trainer.train(resume_from_checkpoint=steps > 1)

    train(1, context=256)
    train(2, context=1024)
    train(3, context=1024, max_context=1024)
    results = show(tmp_path)
    assert [result["window"] for result in results] == [256, 256, 256, 1024]
    assert len({result["fingerprint"] for result in results[:3]}) == 1
    assert "planning@1024" in results[3]["scores"]
    assert "planning" not in results[3]["scores"]
    logged = [
        (row["aptbench/step"], key)
        for file in wandb_file.files(tmp_path)
        for row in wandb_file.rows(file)
        for key in ("aptbench/planning", "aptbench/planning@1024")
        if key in row
    ]
    assert logged == [*((n, "aptbench/planning") for n in range(3)), (3, "aptbench/planning@1024")]


def launch_at(run, start, steps):
    number = run.begin_attempt(Settings(), 512, start_step=start).number
    for step in steps:
        run.write(Evaluation(step=step, attempt=number, status="failed"))
    run.note_progress(number, Progress(step=max(steps, default=start)))
    return [(evaluation.step, evaluation.attempt) for evaluation in run.evaluations()]


def test_results_follow_the_branch_that_training_is_on(tmp_path):
    run = RunFolder(tmp_path)
    launch_at(run, 0, [0, 4, 6, 8, 10])
    assert launch_at(run, 4, [6]) == [(0, 1), (4, 1), (6, 2)]
    assert launch_at(run, 0, [0]) == [(0, 3)]  # from scratch, by mistake
    assert launch_at(run, 6, []) == [(0, 1), (4, 1), (6, 2)]
    assert launch_at(run, 8, [10]) == [(0, 1), (4, 1), (6, 1), (8, 1), (10, 5)]
    assert len(run.stored()) == 8


def test_of_two_launches_that_may_have_reached_a_step_neither_is_taken(tmp_path):
    run = RunFolder(tmp_path)
    for number in (1, 2):  # each is killed before it notes any progress
        run.begin_attempt(Settings(), 512, start_step=0)
        run.write(Evaluation(step=1, attempt=number, status="failed"))
    assert launch_at(run, 3, []) == []


def test_a_damaged_result_is_left_out_with_a_warning(tmp_path, caplog):
    launch_at(RunFolder(tmp_path), 0, [0, 4])
    min(tmp_path.glob("results/*.json")).write_text('{"step": ')
    assert launch_at(RunFolder(tmp_path), 4, []) == [(4, 1)]
    assert caplog.text.count("is damaged") == 1


def test_a_resumed_job_does_not_die_of_a_failed_download(tmp_path, caplog):
    tiny_trainer(tmp_path, [], steps=1, save_strategy="steps", save_steps=1).train()
    launch_at(RunFolder(tmp_path / "aptbench"), 0, [1])
    trainer = tiny_trainer(tmp_path, [APTBenchCallback()], steps=2)
    assert trainer.train(resume_from_checkpoint=True).global_step == 2
    assert "Nothing will be evaluated" in caplog.text


def test_a_preempted_job_neither_waits_nor_tells_watch_that_it_has_ended(tmp_path):
    def preempt(model, control):
        control.should_training_stop = True

    callbacks = [APTBenchCallback(FEW_ITEMS, mode="export"), at_step(2, preempt)]
    tiny_trainer(tmp_path, callbacks, enable_jit_checkpoint=True).train()
    assert RunFolder.open(tmp_path).progress(1) == Progress(step=2, ended=False)
    assert [path.name[5:14] for path in tmp_path.glob("aptbench/spool/*")] == ["000000000"]

"""Curves in a real MLflow store, read back."""

import threading

import pytest
from support import FEW_ITEMS, at_step, show, tiny_trainer, wait_for

from aptbench_callback import APTBenchCallback
from aptbench_callback.config.settings import Settings
from aptbench_callback.sidecar.watch import LogTo, Outputs
from aptbench_callback.store.results import Evaluation, Score
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers import mlflow as tracker_module
from aptbench_callback.trackers.base import TrackerContext


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    import mlflow

    folder = tmp_path_factory.mktemp("mlflow")
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    yield mlflow
    mlflow.end_run()
    mlflow.set_tracking_uri(None)


def curve(mlflow, run_id, key):
    return sorted((p.step, p.value) for p in mlflow.MlflowClient().get_metric_history(run_id, key))


def result(step, **more):
    scores = {"overall": Score(step / 3, None, None, 1, 1), "a/b:rank": Score(5, None, None, 1, 1)}
    return Evaluation(step=step, attempt=1, **{"status": "ok", "scores": scores} | more)


@pytest.mark.slow
def test_each_point_is_at_its_own_step_and_a_resume_doubles_none(mlflow, tmp_path, monkeypatch):
    def train(*others, **resume):
        callback = APTBenchCallback(**FEW_ITEMS, every_steps=2)
        arguments = {"report_to": "mlflow", "save_strategy": "steps", "save_steps": 2}
        tiny_trainer(tmp_path, [callback, *others], steps=4, **arguments).train(**resume)
        return mlflow.last_active_run().info.run_id

    # The last results come after Trainer has closed the run.
    run_id = train(at_step(2, lambda _, control: setattr(control, "should_training_stop", True)))
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    assert train(resume_from_checkpoint=True) == run_id
    scored = [line for line in show(tmp_path) if line["status"] == "ok"]
    assert {2, 4} <= {line["step"] for line in scored}
    for name, key in (
        ("aptbench/overall_bpb", "overall_bpb"),
        ("aptbench_tasks/terminal.plan.gold_prob", "terminal/plan:gold_prob"),
    ):
        assert curve(mlflow, run_id, name) == [(s["step"], s["scores"][key]) for s in scored]
    mlflow.flush_async_logging()
    assert [step for step, _ in curve(mlflow, run_id, "loss")] == [1, 2, 3, 4]


def test_watch_logs_to_its_own_run_and_to_tensorboard_once_across_restarts(
    mlflow, tmp_path, monkeypatch
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = RunFolder(tmp_path / "run")
    run.write(result(1))
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")  # so that it is put back
    for step in (2, 3):
        monkeypatch.setenv("MLFLOW_RUN_ID", "the-trainers")
        outputs = Outputs(run, LogTo(print, None, tmp_path / "board", "watched"), Settings())
        outputs.begin(Settings()), outputs.begin(Settings())
        run.write(result(step))
        outputs.add(result(step))
        outputs.close()
    [own] = mlflow.search_runs(experiment_names=["watched"], output_format="list")
    expected = [(step, pytest.approx(step / 3)) for step in (1, 2, 3)]
    assert curve(mlflow, own.info.run_id, "aptbench/overall") == expected
    assert own.info.status == "FINISHED"
    points = EventAccumulator(str(tmp_path / "board/aptbench")).Reload().Scalars("aptbench/overall")
    assert [(point.step, point.value) for point in points] == expected


def test_a_new_run_gets_earlier_results_and_a_resumed_one_what_it_lacks(mlflow, tmp_path):
    results = [result(1), result(2, status="failed", scores={}), result(3, series="@2048")]
    with mlflow.start_run() as run:
        for known in (2, 3):
            tracker = tracker_module.MlflowTracker(TrackerContext(RunFolder(tmp_path), suffix="#2"))
            for evaluation in results[:known]:
                tracker.add(evaluation, {}, earlier=True)
            tracker.advance(9)
            tracker.close()
    run_id = run.info.run_id
    assert curve(mlflow, run_id, "aptbench/overall_2") == [(1, 1 / 3)]
    assert curve(mlflow, run_id, "aptbench_tasks/a.b.rank_at_2048_2") == [(3, 5)]
    assert curve(mlflow, run_id, "aptbench_health/failed_2") == [(1, 0), (2, 1), (3, 0)]


@pytest.mark.parametrize("earlier", [False, True])
def test_a_step_that_is_trained_again_is_sent_though_its_accuracy_ties(mlflow, tmp_path, earlier):
    with mlflow.start_run() as run:
        for bits in (2.0, 1.5):
            evaluation = result(3)
            evaluation.scores["overall_bpb"] = Score(bits, None, None, 1, 1)
            tracker = tracker_module.MlflowTracker(TrackerContext(RunFolder(tmp_path)))
            tracker.add(evaluation, {}, earlier=earlier)
            tracker.advance(3)
            tracker.close()
    assert curve(mlflow, run.info.run_id, "aptbench/overall_bpb") == [(3, 1.5), (3, 2.0)]


def test_a_server_that_hangs_or_fails_costs_training_nothing(mlflow, tmp_path, monkeypatch, caplog):
    log_batch, answers, calls = mlflow.MlflowClient.log_batch, threading.Event(), []

    def faulty(*arguments, **more):
        answers.wait()
        log_batch(*arguments, **more)
        calls.append(threading.current_thread())
        if len(calls) == 1:
            raise TimeoutError("It arrived, but the answer was lost.")

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", faulty)
    monkeypatch.setattr(tracker_module, "_RETRY_AFTER_S", 0.01)
    tracker = tracker_module.MlflowTracker(TrackerContext(RunFolder(tmp_path)))
    with mlflow.start_run() as run:
        for step in (1, 2):
            tracker.add(result(step), {}, earlier=False)
            tracker.advance(step + 5)
    answers.set()
    wait_for(lambda: len(calls) == 2)
    tracker.close()
    assert threading.current_thread() not in calls
    assert curve(mlflow, run.info.run_id, "aptbench/overall") == [(1, 1 / 3), (2, 2 / 3)]
    assert "training goes on" in caplog.text and "lacks" not in caplog.text

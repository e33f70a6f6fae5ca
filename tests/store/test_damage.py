"""A damaged file costs only itself, and brings back nothing that was left behind."""

import random
import shutil

import numpy as np
import pytest
from simulated_runs import World, on_disk
from support import aptbench, show

from aptbench_callback.base import log
from aptbench_callback.config.settings import Settings
from aptbench_callback.store import run_folder
from aptbench_callback.store.lineage import Origin, Progress
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import LogRow, RunFolder, append_log


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)
    monkeypatch.setattr(run_folder, "versions", dict)


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    looks = World(np.random.default_rng(0)).mix(1)[0][:1]
    pool = RunFolder(on_disk(tmp_path_factory.mktemp("pool"), looks, edit=lambda r: r.row < 2))
    [result] = pool.evaluations()
    return result, pool.items(result)


def launch(run, scored, start, steps, origin=None):
    attempt = run.begin_attempt(Settings(), 512, start, origin=origin)
    for step in steps:
        run.write(scored[0].model_copy(update={"step": step, "attempt": attempt.number}), scored[1])
        append_log(run, attempt.number, [LogRow(step=step, loss=1, learning_rate=0.1)])
    run.store_planned_rates(attempt.number, [(0, 0.1), (99, 0.1)])
    run.note_progress(attempt.number, Progress(step=max(steps, default=start)))
    return attempt


def random_run(path, scored, draw):
    """Resumes and rollbacks, then a checkpoint that is scored, written again, and scored or not."""
    run, saved = RunFolder(path), [None]
    for _ in range(4):
        origin = draw.choice(saved[-4:])
        start = origin.step if origin else 0
        steps = range(start + 1, start + draw.randint(2, 3))
        attempt = launch(run, scored, start, steps, origin)
        saved += [Origin(attempt.launch_id, step) for step in steps]
    for weights in "ab":
        about = {"step": 50, "attempt": run.begin_attempt(Settings(), 512, None).number}
        if weights == "b" and draw.random() < 0.5:
            run.write(Evaluation(**about, weights_id=weights, status="failed", reason="NaN."))
        else:
            run.write(scored[0].model_copy(update=about | {"weights_id": weights}), scored[1])
    return run


def damages(run, draw):
    """Cuts each file in turn, then removes it, and then puts it back."""
    for path in sorted(file for file in run.path.rglob("*") if file.is_file()):
        content = path.read_bytes()
        for cut in ([draw.randrange(len(content))] if content else []) + [None]:
            path.unlink() if cut is None else path.write_bytes(content[:cut])
            log._warned.clear()
            yield path
        path.write_bytes(content)


def results(lines):
    return {(line["step"], line["attempt"], line["status"], str(line["scores"])) for line in lines}


@pytest.mark.parametrize(("seed", "has_copies"), [(0, True), (1, True), (2, False), (3, False)])
def test_show_lists_a_subset_and_names_the_file(seed, has_copies, scored, tmp_path, caplog):
    run = random_run(tmp_path, scored, draw := random.Random(seed))
    for copy in [] if has_copies else tmp_path.glob("attempts/*/attempt.copy.json"):
        copy.unlink()
    whole = show(tmp_path)
    for path in damages(run, draw):
        caplog.clear()
        lines = show(tmp_path)
        assert results(lines) <= results(whole), path
        assert lines == whole or str(path) in caplog.text, path
        if has_copies or path.name != "attempt.json":
            lost = results(whole) - results(lines)
            assert all(path.name == f"step-{s:09d}.attempt-{a}.json" for s, a, *_ in lost), path


def test_the_start_of_a_cut_launch_file_still_says_where_it_resumed(scored, tmp_path):
    run = RunFolder(tmp_path)
    launch(run, scored, 0, [1, 2, 3]), launch(run, scored, 2, [3, 4]), launch(run, scored, 3, [4])
    whole = show(tmp_path)
    for number in (2, 3):
        (tmp_path / f"attempts/{number}/attempt.copy.json").unlink()
        path = tmp_path / f"attempts/{number}/attempt.json"
        path.write_bytes(path.read_bytes()[:200])
        assert show(tmp_path) == whole


@pytest.mark.parametrize("knows_origin", [True, False])
def test_a_resume_inherits_no_result_of_another_branch(knows_origin, scored, tmp_path):
    run = RunFolder(tmp_path / "run")
    launch(run, scored, 0, [1, 2, 3, 4])
    writer = launch(run, scored, 2, [3, 4])
    origin = Origin(writer.launch_id, 4) if knows_origin else None
    for path in damages(run, random.Random(0)):
        resumed = RunFolder(shutil.copytree(run.path, tmp_path / "resumed"))
        launch(resumed, scored, 4, [5], origin)
        found = {(e.step, e.attempt) for e in resumed.evaluations()}
        assert {(5, 3)} <= found <= {(1, 1), (2, 1), (3, 2), (4, 2), (5, 3)}, path
        assert len(found) > 3, path
        shutil.rmtree(resumed.path)


def test_other_commands_go_on_and_name_the_file(tmp_path, caplog):
    runs = World(np.random.default_rng(0)).mix(2)
    a, b = (on_disk(tmp_path / name, run[:8]) for name, run in zip("ab", runs, strict=True))
    RunFolder(a).store_planned_rates(1, [(0, 0.1), (2000, 0.1)])
    last = a / "results/step-000000800.attempt-1.items.parquet"
    rates = a / "attempts/1/rates.json"
    for path in (last, rates):
        path.write_bytes(path.read_bytes()[:20])
    commands = [
        (last, ["show", a]),
        (last, ["show", a, "--csv", "--items"]),
        (last, ["compare", a, b, "--changes=2"]),
        (last, ["replay", a, "--early-stop-rule=plateau", "--early-stop-min-delta=1"]),
        (rates, ["report", a, f"--output={tmp_path / 'report.html'}"]),
    ]
    for path, command in commands:
        log._warned.clear(), caplog.clear()
        outcome = aptbench(*command)
        assert outcome.code == 0 and str(path) in caplog.text, (command, outcome.err)
    compared = aptbench("compare", a, b, "--json").lines
    (a / "results/step-000000800.attempt-1.json").unlink()
    without = aptbench("compare", a, b, "--json").lines
    assert "left out: 1 with damaged items" in str(compared)
    assert [line["difference"] for line in compared] == [line["difference"] for line in without]

"""`watch` under any order of saves, overwrites, deaths, deletions, full disks and restarts.

Only the scoring is a fake. Each file holds the number of its save, and the scorer stores what it
read. So a result equals `eval` of a whole save exactly if all its numbers are that save's.
"""

import errno
import json
import os
import shutil
import tempfile
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import test_state_machines
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from safetensors.numpy import load_file, save
from state_machines import CLOCK, SETTINGS, TIMEOUT_S, method

from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.sidecar import checkpoint_folder
from aptbench_callback.sidecar.checkpoint_folder import (
    CheckpointFolder,
    Conversions,
    Stager,
    WholeSaves,
)
from aptbench_callback.sidecar.queue import SnapshotQueue, Unscored
from aptbench_callback.store import run_folder
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder, series_name
from aptbench_callback.store.spool import Snapshot, snapshots
from aptbench_callback.weights import checkpoints
from aptbench_callback.weights.checkpoints import CheckpointReader

pytestmark = pytest.mark.slow
quick = test_state_machines.quick
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
READ = ["config.json", *SHARDS, "tokenizer.json"]
# In Trainer's order.
FILES = [
    *READ[:3],
    "model.safetensors.index.json",
    READ[3],
    "training_args.bin",
    "trainer_state.json",
]
steps, parts = st.sampled_from([1, 2]), st.integers(1, len(FILES))


@pytest.fixture(autouse=True)
def our_clock(monkeypatch):
    monkeypatch.setattr(checkpoint_folder, "time", CLOCK)


def content(name, step, number):
    if name in SHARDS:
        return save({name: np.array([number])})
    fields = {"model_type": "llama", "weight_map": dict(zip(SHARDS, SHARDS, strict=True))}
    fields |= {"global_step": step, "num_input_tokens_seen": 10 * step, "number": number}
    return json.dumps(fields).encode()


def number_in(file):
    if file.name in SHARDS:
        return int(load_file(file)[file.name][0])
    return json.loads(file.read_bytes())["number"]


class Watching(RuleBasedStateMachine):
    """The trainer's clock is years behind."""

    @initialize()
    def begin(self):
        self.path = Path(tempfile.mkdtemp())
        self.run, self.numbers, self.queue = RunFolder(self.path / "run"), count(1), None
        self.whole = {}  # by step, the save that is there now, if all of it is
        self.saves = {1: set(), 2: set()}
        self.restart("a", "x")
        self.save_anew(1, len(FILES))
        self.catch_up()

    def write(self, step, count, number=None, start=0):
        folder, number = self.path / f"checkpoint-{step}", number or next(self.numbers)
        folder.mkdir(exist_ok=True)
        for name in FILES[start:count]:
            (folder / name).write_bytes(content(name, step, number))  # in place
            os.utime(folder / name, (number, number))
        self.saves[step].add(number)
        self.whole[step] = number if count == len(FILES) else None
        return number

    @rule(step=steps, count=parts)
    def save_anew(self, step, count):
        """It dies after `count` files."""
        self.delete(step)
        self.write(step, count)

    @rule(step=steps, count=parts)
    def save_slowly(self, step, count):
        self.delete(step)
        number, before = self.write(step, count), self.results_of(step)
        self.look()
        if FILES[count - 1] in ["config.json", *SHARDS, "training_args.bin"]:  # more must follow
            assert self.results_of(step) == before
        self.write(step, len(FILES), number, start=count)
        self.catch_up()

    @rule(step=steps, count=parts, is_running=st.booleans())
    def overwrite_in_place(self, step, count, is_running):
        self.see_whole(step)
        self.write(step, count)
        if not is_running:
            self.restart(*self.asked)
        self.catch_up()

    @rule(step=steps, count=parts)
    def overwrite_while_it_is_scored(self, step, count):
        self.catch_up()
        self.save_anew(step, len(FILES))
        self.look(meanwhile=lambda: self.write(step, count))

    @rule(step=steps)
    def delete(self, step):
        shutil.rmtree(self.path / f"checkpoint-{step}", ignore_errors=True)
        self.whole[step] = None

    @rule(step=steps, call=st.sampled_from(["copyfile", "manifest", "result"]))
    def fill_the_disk_for_a_while(self, step, call):
        self.save_anew(step, len(FILES))
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        target = {
            "copyfile": (shutil, "copyfile"),
            "manifest": (Snapshot, "write_manifest"),
            "result": (self, "store"),
        }[call]
        with mock.patch.object(*target, side_effect=full):
            self.look()
        self.catch_up()

    @rule(tasks=st.sampled_from("ab"), ladder=st.sampled_from(["y", "z", "x", None]))
    def restart(self, tasks, ladder):
        def begin_attempt():
            return self.run.begin_attempt(SETTINGS, 64, None).number

        if self.queue:
            self.queue.close()
        self.asked, self.method = (tasks, ladder), method(tasks, ladder)
        self.queue = SnapshotQueue(self.run, lambda e: self.stager.note(e), "all", TIMEOUT_S)
        assert self.queue.lock.acquire()
        reader = CheckpointReader(self.run, SETTINGS)
        folder = CheckpointFolder(self.path, reader, patient=True)
        conversions, attempt = Conversions(reader, self.run), begin_attempt()
        self.stager = Stager(folder, self.run, self.queue, conversions, begin_attempt, attempt)

    def results_of(self, step):
        return [result for result in self.run.stored() if result.step == step]

    def see_whole(self, step):
        """Files do not say which save they are of, so `watch` must have seen the older one."""
        if not self.whole.get(step):
            self.save_anew(step, len(FILES))
        self.catch_up()

    def look(self, meanwhile=None):
        for seconds in (60, 2):
            CLOCK.sleep(seconds)
            while turns := self.stager.stage_next(self.method):
                for turn in turns:
                    self.stager.submit(turn, self.method)
                self.queue.tick()
                if checkpoint := self.queue.next_to_score():
                    self.score(checkpoint, meanwhile or (lambda: None))
                    meanwhile = None

    def score(self, checkpoint, meanwhile):
        folder = Snapshot.of(self.run.spool, checkpoint).model
        try:
            read = {name: number_in(folder / name) for name in READ[:2]}
            meanwhile()
            read |= {name: number_in(folder / name) for name in READ[2:]}
            checkpoints.require_unchanged(folder)
            self.store(checkpoint, read)
            self.queue.post(checkpoint, "scored")
        except (EvaluationError, OSError) as error:
            self.queue.post(checkpoint, Unscored("failed", str(error)))
        self.queue.tick()

    def store(self, checkpoint, read):
        how = {"method": self.method, "series": self.run.series_for(self.method)}
        self.run.write(Evaluation.of(checkpoint, status="ok", health=read, **how))

    @rule()
    def catch_up(self):
        """Each whole save gets its score, and each other folder a result."""
        for _ in range(2):
            self.look()
            CLOCK.sleep(400)
        self.look()
        results, series = self.run.evaluations(), self.run.series_for(self.method)
        for step, number in self.whole.items():
            own = [e for e in results if e.step == step]
            assert own or not (self.path / f"checkpoint-{step}").exists()
            if number:
                assert {e.health.get("config.json") for e in own} == {number}
                assert [e.tokens for e in own if e.series == series][-1:] == [10 * step]
        assert not snapshots(self.run.spool)

    @invariant()
    def each_score_is_of_one_save_and_each_curve_of_one_method(self):
        scored = [e for e in self.run.stored() if e.status == "ok"]
        for result in scored:
            assert {*result.health.values()} in [{n} for n in self.saves[result.step]]
            assert all(result.method.is_like(e.method) for e in scored if e.series == result.series)

    def teardown(self):
        try:
            self.catch_up()
        finally:
            self.queue.close()
            shutil.rmtree(self.path)


def test_no_score_is_of_a_mix_and_no_whole_save_goes_unscored():
    test_state_machines.explore(Watching, test_state_machines.EXAMPLES)


def forgetful(self, run, build=WholeSaves.__init__):
    (run.path / "checkpoints.jsonl").unlink(missing_ok=True)
    build(self, run)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (CheckpointReader, "weights_id", lambda self, saved: "the same"),
        (checkpoints, "require_unchanged", lambda folder: None),
        (WholeSaves, "__init__", forgetful),
        (CheckpointFolder, "retry", lambda self, step: None),
        (checkpoint_folder, "_may_grow", lambda seen, before: False),
        (run_folder, "series_name", lambda *given: series_name(*given).partition("-")[0]),
    ],
)
def test_a_fault_is_found_when_its_fix_is_undone(owner, name, fault, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError):
        test_state_machines.explore(Watching, 200)

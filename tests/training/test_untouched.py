"""Training is never changed: not its scheduler, nor any other of the user's objects."""

import bisect
import copy
import itertools
import logging
import math
import os
import pickle
import random
import signal
import sys
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import FEW_ITEMS, tiny_model, tiny_tokenizer, tiny_trainer
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainingArguments, get_scheduler

from aptbench_callback import APTBenchCallback, APTBenchMonitor
from aptbench_callback.sidecar import supervisor
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.training.learning_rates import planned_rates

CALLS, SEEN = 0, []


@pytest.fixture(autouse=True)
def no_model_check(monkeypatch):
    """The worker is another process, and cannot touch this one's objects."""
    ready = [sys.executable, "-c", """print('{"kind": "ready"}')"""]
    monkeypatch.setattr(supervisor, "COMMAND", ready)


# Each returns a new function whose factor depends on how often it has been called.
def in_attributes():
    class Counts:
        def __init__(self):
            self.seen = []

        @property
        def factor(self):
            return 1 / len(self.seen)

        def __call__(self, step):
            self.seen.append(step)
            return self.factor

    return Counts()


def in_a_class():
    class Counts:
        calls = 0

        def rate(self, step):
            Counts.calls += 1
            return 1 / self.calls

    return Counts().rate


def in_a_cell():
    calls = 0

    def rate(step):
        nonlocal calls
        calls += 1
        return 1 / calls

    return rate


def in_a_global():
    global CALLS
    CALLS = 0

    def rate(step):
        global CALLS
        CALLS += 1
        return 1 / CALLS

    return rate


def in_a_module():
    SEEN.clear()
    module = sys.modules[__name__]
    return lambda step: module.SEEN.append(step) or 1 / len(SEEN)


def in_a_default():
    return lambda step, seen=[]: seen.append(step) or 1 / len(seen)


def in_a_partial():
    def rate(step, counts):
        counts["calls"] += 1
        return 1 / counts["calls"].item()

    return partial(rate, counts={"calls": random.choice([np.zeros(1), torch.zeros(1)])})


def in_an_iterator():
    counter = itertools.count(1)
    return lambda step: 1 / next(counter)


def in_a_generator():
    generator = np.random.default_rng(0)
    return lambda step: generator.random()


def in_random():
    return lambda step: random.uniform(0.5, 1)


def in_torch():
    def rate(step):
        try:
            return torch.rand(()).item()
        except Exception:
            return 1.0

    return rate


def without_state():
    return lambda step: 1 / (1 + step)


STATEFUL = [in_attributes, in_a_class, in_a_cell, in_a_global, in_a_module, in_a_default]
STATEFUL += [in_a_partial, in_an_iterator, in_a_generator, in_random, in_torch]
WRAPPERS = [
    lambda inner: lambda step: inner(step),
    lambda inner: partial(lambda own, step: own[0](step), (inner,)),
    lambda inner: partial(lambda step, own: own.rate(step), own=SimpleNamespace(rate=inner)),
    lambda inner: type("Holder", (), {"__call__": staticmethod(inner)})(),
]
SCHEDULES = st.tuples(
    st.just(without_state) | st.sampled_from(STATEFUL),
    st.lists(st.sampled_from(WRAPPERS), max_size=3),
)


def scheduler_of(schedule, optimizer=None):
    random.seed(0)
    factor = schedule[0]()
    for wrap in schedule[1]:
        factor = wrap(factor)
    return LambdaLR(optimizer or sgd(), factor)


def sgd():
    return torch.optim.SGD([torch.zeros(1)], lr=0.5)


def run_through(scheduler, steps):
    rates = scheduler.get_last_lr()[:1]
    for _ in range(steps):
        scheduler.optimizer.step()
        scheduler.step()
        rates.append(scheduler.get_last_lr()[0])
    return rates


@settings(max_examples=120)
@given(SCHEDULES, st.integers(0, 3), st.sampled_from([5, 5, 5, 1001]))
def test_reading_ahead_changes_no_rate_and_foresees_each_or_says_why_not(schedule, start, last):
    def train(read_ahead):
        torch.manual_seed(0)
        run_through(scheduler := scheduler_of(schedule), start)
        planned = read_ahead and planned_rates(scheduler, last, wanted=True)
        return dict(enumerate(run_through(scheduler, last - start), start)), planned

    (plain, _), (watched, (planned, why)) = train(False), train(True)
    assert watched == plain
    if schedule[0] is without_state:
        assert planned[-1][0] == last
        assert all(rate == plain[step] for step, rate in planned if step >= start)
    else:
        assert planned == []
        assert "cannot be read ahead" in why


def test_schedules_as_people_write_them_are_read(tmp_path, capsys):
    @dataclass
    class Plan:
        warmup: int = 3

    args = TrainingArguments(str(tmp_path), max_steps=9, report_to="none", use_cpu=True)
    plan, stage = Plan(), namedtuple("Stage", "ends rates")([2, 5], np.array([1, 0.5, 0.1]))

    class Constants:
        floor, rates = 0.1, torch.linspace(1, 0, 10, dtype=torch.float64)

        def rate(self, step):
            return max(self.floor, float(Constants.rates[step]))

    def with_an_import(step):
        from math import sqrt

        print("at", step)
        return 1 / sqrt(1 + step)

    factors = [
        lambda step: min(step / plan.warmup, 1 + math.cos(math.pi * step / args.max_steps)),
        lambda step: stage.rates[bisect.bisect(stage.ends, step)] * np.exp(-step),
        lambda step: float(np.interp(step, [0, 9], [1, 0])),
        with_an_import,
        Constants().rate,
    ]
    stock = {"num_warmup_steps": 2, "num_training_steps": 9}
    kinds = ("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "inverse_sqrt")
    schedulers = [LambdaLR(sgd(), factor) for factor in factors]
    schedulers += [get_scheduler(kind, sgd(), **stock) for kind in kinds]
    own = {"scheduler_specific_kwargs": {"num_decay_steps": 3}}
    for scheduler in (*schedulers, get_scheduler("warmup_stable_decay", sgd(), **stock, **own)):
        capsys.readouterr()
        planned = planned_rates(scheduler, 9, wanted=True)
        assert capsys.readouterr().out == ""
        assert planned == (list(enumerate(run_through(scheduler, 9))), None)


@pytest.mark.deepspeed
def test_deepspeeds_schedulers_are_read():
    from deepspeed.runtime.lr_schedules import WarmupCosineLR, WarmupDecayLR

    for kind in (WarmupCosineLR, WarmupDecayLR):
        scheduler, used = kind(sgd(), total_num_steps=9, warmup_num_steps=3), []
        planned = planned_rates(scheduler, 9, wanted=True)
        for step in range(10):
            scheduler.step()
            used.append((step, scheduler.get_last_lr()[0]))
        assert planned == (used, None)


def state_of(model, optimizer, tokenizer):
    """All that the rest of the script could see."""
    modules = [
        {k: repr(v) for k, v in vars(m).items() if k not in ("_parameters", "_modules")}
        for m in model.modules()
    ]
    tensors = [(p.tolist(), p.requires_grad, p.grad is None) for p in model.parameters()]
    return {
        "model": (modules, tensors, repr(vars(model.config))),
        "optimizer": (repr(optimizer.param_groups[0]["lr"]), repr(optimizer.state_dict())),
        "tokenizer": (repr(vars(tokenizer).keys()), repr(tokenizer.init_kwargs)),
        "encoder": tokenizer.backend_tokenizer.to_str(),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "torch": (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()),
        "process": (dict(os.environ), Path.cwd(), list(sys.path), os.nice(0)),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": (logging.root.level, list(logging.root.handlers)),
    }


@pytest.mark.slow
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(SCHEDULES, st.sampled_from(["auto", "bfloat16"]), st.integers(1, 3), st.booleans())
def test_a_run_leaves_every_object_as_it_would_be_without_us(schedule, dtype, every, in_trainer):
    chosen = FEW_ITEMS | {"mode": "export", "forecast": True, "dtype": dtype, "every_steps": every}

    def train(folder, watched):
        model, tokenizer = tiny_model(attention_dropout=0.1), copy.deepcopy(tiny_tokenizer())
        tokenizer.backend_tokenizer.enable_truncation(7)
        optimizer, given = torch.optim.AdamW(model.parameters()), copy.deepcopy(chosen)
        scheduler = scheduler_of(schedule, optimizer)
        np.random.seed(0)
        if in_trainer:
            callbacks = [APTBenchCallback(given, tokenizer=tokenizer)] if watched else []
            trainer = tiny_trainer(folder, callbacks, steps=3, model=model)
            trainer.optimizer, trainer.lr_scheduler = optimizer, scheduler
            trainer.train()
        else:
            rates = iter([0.1, 0.2, 0.3]) if every == 1 else [0.1, 0.2, 0.3]
            own = {"model": model, "tokenizer": tokenizer, "optimizer": optimizer}
            own |= {"output_dir": Path(folder, "aptbench"), "learning_rates": rates}
            with APTBenchMonitor(given, **own) if watched else nullcontext() as monitor:
                for step, optimizer.param_groups[0]["lr"] in enumerate(rates, 1):
                    tokens = torch.randint(500, (2, 8))
                    (loss := model(tokens, labels=tokens).loss).backward()
                    optimizer.step()
                    if monitor:
                        monitor.step(step, loss=loss)
        assert given == chosen
        assert not watched or list(Path(folder).glob("aptbench/spool/step-*3.*"))
        return state_of(model, optimizer, tokenizer)

    with TemporaryDirectory() as folder:
        plain, watched = train(folder, False), train(folder, True)
    assert [part for part in plain if plain[part] != watched[part]] == []


def test_a_schedule_that_cannot_be_copied_costs_the_forecast_and_not_the_run(tmp_path, caplog):
    trainer = tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS, mode="export", forecast=True)])
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
    trainer.lr_scheduler = scheduler_of((in_random, []), trainer.optimizer)
    assert trainer.train().global_step == 4
    assert "There will be no forecast, since the scheduler cannot be read ahead" in caplog.text
    assert RunFolder.open(tmp_path).planned_rates() == []


def test_a_model_can_be_copied_and_saved_whole_while_it_is_watched(tmp_path):
    own = {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "output_dir": tmp_path}
    with APTBenchMonitor(FEW_ITEMS, mode="export", **own):
        model, tokens = own["model"], torch.arange(8)[None]
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert twin(tokens).logits.equal(model(tokens).logits)

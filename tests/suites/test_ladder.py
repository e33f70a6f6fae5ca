"""The ladder as a suite, a command and a setting of the callback."""

import math
import re
import runpy
import sys

import pytest
import torch
import wandb_file
from support import (
    FEW_ITEMS,
    ROOT,
    SMOLLM,
    aptbench,
    flags,
    save_checkpoint,
    show,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
)
from transformers import AutoTokenizer

from aptbench_callback import APTBenchCallback, UsageError
from aptbench_callback.backends.base import Response
from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.plan import fingerprint
from aptbench_callback.store.results import ItemRecord
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.ladder.suite import LadderSuite
from aptbench_callback.suites.ladder.tiers import problem_at
from aptbench_callback.suites.ladder.transcript import as_text, ladder_preamble
from aptbench_callback.trackers.console import log_line

TEMPLATE = (
    "{{ strftime_now('%d %B %Y') }}\n{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    wide = tiny_model(max_position_embeddings=2048, num_hidden_layers=1)
    return save_checkpoint(tmp_path_factory.mktemp("wide"), wide)


@pytest.fixture(scope="module")
def suite_of_one():
    return suite_of(tiny_tokenizer(), limit=1)


def suite_of(tokenizer, context_length=2048, **settings):
    settings = load_settings({"ladder": True, "limit": 5} | settings)
    return LadderSuite(tokenizer, settings, context_length)


def scripted(suite, tail, stray=(), batches=None):
    """A backend that knows the solver's action after each of its prompts, and runs on after it."""
    known = {request.prompt.tobytes(): request.continuations[0] for request in suite.requests()}

    def answer(request):
        generated, coming = [], iter([*known.get(request.prompt.tobytes(), stray), *tail])
        while request.wants_more(generated):
            generated.append(next(coming))
        return Response(generated, [[-1.0] * len(tokens) for tokens in request.continuations])

    def ask(requests):
        (batches if batches is not None else []).append(len(requests))
        return [answer(request) for request in requests]

    return ask


@pytest.mark.hub
@pytest.mark.parametrize("chat", [False, True])
def test_the_solvers_tokens_finish_every_episode_in_batches_within_2048_tokens(tokenizer, chat):
    suite, batches = suite_of(tokenizer, chat=chat), []
    tail = tokenizer.encode("<|im_end|>" if chat else "")  # which is not this tokenizer's EOS
    records = suite.run(scripted(suite, tail, batches=batches))
    assert [record.metrics["correct"] for record in records] == [1] * 30
    assert all(record.prediction == record.gold and not record.failure for record in records)
    assert batches[1:4] == [30, 25, 20]
    assert len(batches) == 1 + max(record.gold.count("\n") + 1 for record in records)
    prompt = tokenizer.decode(list(suite.requests()[0].prompt))
    assert prompt.endswith("<|im_start|>assistant\n" if chat else "\nAction:")
    assert prompt.startswith("2025-01-01" if chat else ladder_preamble())


@pytest.mark.hub
def test_a_model_that_rambles_never_passes_the_context_length(tokenizer):
    suite = suite_of(tokenizer, limit=1)
    context_length = max(row.tokens for row in suite._rows)
    line = tokenizer.encode(f" get({'x ' * 12})\n")

    def ask(requests):
        assert all(len(r.prompt) + r.max_new_tokens <= context_length for r in requests)
        return [Response(line, [[-1.0]]) for _ in requests]

    assert [record.failure for record in suite.run(ask)][1:] == ["out_of_steps"] * 5


@pytest.mark.hub
def test_tiers_that_do_not_fit_are_skipped_whole_and_never_scored_as_zero(tokenizer):
    suite = suite_of(tokenizer, context_length=850)
    records = suite.run(scripted(suite, []))
    scores = suite.scores(records)
    assert scores["ladder"].value == 100
    assert scores["ladder"].parts == ("ladder/tier1", "ladder/tier2")
    assert len(scores["ladder"].missing) == len(suite.warnings) - 1 == 4
    for record in records[10:]:
        assert not record.metrics and "the window is 850" in record.skips["accuracy"]
    with pytest.raises(UsageError, match="the window is 512"):
        suite_of(tokenizer, context_length=512)


@pytest.mark.hub
def test_only_what_changes_a_score_changes_the_fingerprint(tokenizer):
    def of(used=tokenizer, **settings):
        return fingerprint(suite_of(used, **{"limit": 1} | settings))

    unlike = [of(), of(limit=2), of(chat=True), of(likelihood_only=True), of(context_length=850)]
    assert len({*unlike, of(tiny_tokenizer())}) == 6
    assert of(context_length=4096, protocol="official") == of()


@pytest.mark.parametrize(
    ("rates", "episodes", "highest"),
    [
        ([100, 95, 90, 100, 100, 100], 20, 2),
        ([75, 100, 100, 100, 100, 100], 20, 0),
        ([100] * 6, 20, 6),
        ([100] * 6, 5, None),
        ([100, 100], 20, None),  # the next tier did not fit
    ],
)
def test_the_reliable_tier_ends_at_the_first_cliff(suite_of_one, rates, episodes, highest):
    records = [
        ItemRecord(
            suite="ladder",
            task=f"ladder/tier{tier}",
            row=row,
            cluster=f"{tier}:{row}",
            metrics={"correct": (right := row < rate * episodes / 100)},
            failure=None if right else "stopped_early",
        )
        for tier, rate in enumerate(rates, 1)
        for row in range(episodes)
    ]
    scores = {key: score.value for key, score in suite_of_one.scores(records).items()}
    assert scores.get("ladder_tier") == highest
    assert scores["ladder"] == pytest.approx(sum(rates) / len(rates))
    assert scores["ladder/failed:stopped_early"] == pytest.approx(100 - scores["ladder"])


def test_the_command_prints_a_line_a_tier_and_leaves_nothing_behind(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = aptbench("ladder", model, "--limit=2", "--json").lines
    assert [(line["tier"], line["episodes"], line["success"]) for line in lines] == [
        (tier, 2, 0) for tier in range(1, 7)
    ]
    assert all(line["failures"]["unreadable_call"] == 2 and line["high"] > 0 for line in lines)
    assert not list(tmp_path.iterdir())
    table = aptbench("ladder", model, "--limit=1").out
    assert "6: a long plan" in table and "100.0% unreadable call" in table


def test_bits_per_byte_are_those_of_the_solvers_actions(model, tmp_path):
    arguments = ["--limit=1", "--likelihood-only", "--output-dir", tmp_path, "--json"]
    line = aptbench("ladder", model, *arguments).lines[2]
    assert (line["episodes"], line["success"]) == (0, None)
    assert all(key.endswith("_bpb") for key in show(tmp_path)[0]["scores"])
    network, encode = type(tiny_model()).from_pretrained(model), tiny_tokenizer().encode
    problem, nats, size = problem_at(3, 0), 0, 0
    for step, turn in enumerate(problem.solution):
        prompt = encode(f"{ladder_preamble()}{as_text(problem, problem.solution[:step])}Action:")
        action = encode(f" {turn.action}\n")
        labels = torch.tensor([[-100] * len(prompt) + action])
        with torch.no_grad():
            nats += network(torch.tensor([prompt + action]), labels=labels).loss * len(action)
        size += len(turn.action) + 2
    assert line["bpb"] == pytest.approx(nats.item() / math.log(2) / size, rel=1e-4)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--chat", "no chat template"), ("--max-context=256", "the window is 256")],
)
def test_what_cannot_be_played_is_refused(model, flag, message):
    outcome = aptbench("ladder", model, "--limit=1", flag)
    assert (outcome.code, outcome.out) == (2, "") and message in outcome.err


@pytest.mark.slow
def test_the_ladder_leaves_aptbenchs_scores_and_curves_alone(model, tmp_path):
    def evaluate(step, *more):
        settings = [*flags(FEW_ITEMS | {"limit": 1}), f"--step={step}", *more]
        [line] = aptbench("eval", model, "--output-dir", tmp_path, *settings, "--json").lines
        return line

    without, beside = evaluate(0), evaluate(1, "--ladder")
    own = {key: value for key, value in beside["details"].items() if "ladder" not in key}
    assert own == without["details"] and len(own) < len(beside["details"])
    assert {key: beside["scores"][key] for key in own} == without["scores"]
    assert (beside["fingerprint"], beside["series"]) == (without["fingerprint"], "")
    assert "eval --ladder" in aptbench("ladder", model, "--output-dir", tmp_path).err
    assert "# ladder" in aptbench("show", tmp_path).out  # its curve is drawn beside the others
    aptbench(
        "eval", model, "--items=none", "--ladder", "--limit=1", "--step=1", "--output-dir", tmp_path
    )
    _, both, alone = RunFolder(tmp_path).evaluations()
    assert alone.series and not both.series
    assert not both.method.is_like(both.method.model_copy(update={"ladder": "another"}))
    line = log_line(both, {})
    assert re.search(r"\n  ladder +0\.0%", line) and "ladder: tier 1: 0, 2: 0," in line
    assert "\n  action " in line
    printed = aptbench("show", tmp_path).out
    assert "x overall" in printed and printed.count("2: one call") == 2


@pytest.mark.parametrize("key", ["ladder_tier", "ladder/tier7", "overall_bpb"])
def test_a_stop_rule_on_a_key_that_it_cannot_read_is_refused_before_training(key, tmp_path):
    rule = {"rule": "target", "target": 1, "key": key}
    callback = APTBenchCallback(items="none", ladder=True, early_stop=rule)
    with pytest.raises(UsageError, match="Did you mean ladder"):
        tiny_trainer(tmp_path, [callback]).train()


@pytest.mark.extended
@pytest.mark.slow
def test_the_example_starts_to_climb(tmp_path, monkeypatch):
    options = ["--steps=400", "--every=400", "--limit=10", "--wandb"]
    monkeypatch.setattr(sys, "argv", ["ladder_climb.py", f"--output-dir={tmp_path}", *options])
    runpy.run_path(str(ROOT / "examples/ladder_climb.py"))
    sys.modules["wandb"].finish()
    first, last = (result["scores"] for result in show(tmp_path))
    assert first["ladder/tier2"] == 0 and last["ladder/tier2"] >= 20
    assert last["ladder/tier2_bpb"] < first["ladder/tier2_bpb"] / 4
    [file] = wandb_file.files(tmp_path)
    for key in ("ladder", "ladder_bpb"):
        assert wandb_file.curve(file, f"aptbench/{key}") == [(0, first[key]), (400, last[key])]

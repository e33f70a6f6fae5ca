"""Progress, and continuing after Ctrl-C."""

import os
from io import StringIO
from itertools import count

import pytest
from rich.console import Console
from support import aptbench, assert_same_records, save_checkpoint, tiny_model

from aptbench_callback.backends.hf.backend import TransformersBackend
from aptbench_callback.cli import output
from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.saved_model import evaluate_saved
from aptbench_callback.store.run_folder import RunFolder

ITEMS = ["--items=builtin", "--tasks=terminal", "--limit=3"]
LADDER = ["--items=none", "--ladder", "--limit=1"]


@pytest.fixture
def evaluate(monkeypatch):
    """Runs `eval`, with Ctrl-C after so many answers. Returns its outcome, and the answers made."""
    run = TransformersBackend.run

    def command(model, folder, *flags, stop_after=None):
        answers = []

        def interruptible(self, requests):
            for answer in run(self, requests):
                if len(answers) == stop_after:
                    raise KeyboardInterrupt
                answers.append(answer)
                yield answer

        monkeypatch.setattr(TransformersBackend, "run", interruptible)
        return aptbench("eval", model, "--output-dir", folder, "--json", *flags), len(answers)

    return command


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    model = tiny_model(max_position_embeddings=2048, num_hidden_layers=1)
    return save_checkpoint(tmp_path_factory.mktemp("long"), model)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [ITEMS, LADDER])
def test_an_interrupted_eval_asks_only_what_is_left(flags, evaluate, long_model, tmp_path):
    whole, total = evaluate(long_model, tmp_path / "whole", *flags)
    stopped, _ = evaluate(long_model, tmp_path / "run", *flags, stop_after=total - 3)
    assert (stopped.code, stopped.out) == (130, "")
    [cache] = (tmp_path / "run/unfinished").iterdir()
    cache.write_bytes(cache.read_bytes()[:-9])  # as after SIGKILL in mid-line
    evaluate(long_model, tmp_path / "run", *flags, stop_after=2)
    continued, answers = evaluate(long_model, tmp_path / "run", *flags)
    assert answers == 2
    assert_same_records(whole.lines[0], continued.lines[0])
    assert not cache.exists()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["weights", "--dtype=bfloat16", "--max-context=400"])
def test_no_answer_of_other_weights_or_another_method_is_kept(change, evaluate, tmp_path):
    model, flags = save_checkpoint(tmp_path / "model"), [*ITEMS]
    evaluate(model, tmp_path / "run", *flags, stop_after=4)
    if change == "weights":  # in place, with the same size and date, as `cp -p` could
        weights = model / "model.safetensors"
        before, other = weights.stat(), save_checkpoint(tmp_path / "other", tiny_model(seed=1))
        weights.write_bytes((other / weights.name).read_bytes())
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        flags.append(change)
    _, answers = evaluate(model, tmp_path / "run", *flags)
    assert answers == evaluate(model, tmp_path / "fresh", *flags)[1]


def test_progress_counts_tokens_through_all_suites(long_model, tmp_path):
    (tmp_path / "control.txt").write_text("Rain falls. " * 40)
    given = {"items": "builtin", "limit": 1, "ladder": True, "control": tmp_path / "control.txt"}
    calls = []
    evaluate_saved(
        str(long_model),
        RunFolder(tmp_path / "run"),
        load_settings(given),
        tokenizer=None,
        step=None,
        progress=lambda *call: calls.append(call),
    )
    done, totals = zip(*calls, strict=True)
    assert (list(done), list(totals)) == (sorted(done), sorted(totals))
    assert [call for call in calls if call[0] == call[1]] == calls[-1:]
    # Only the ladder's own steps are unknown at first, and those reuse their prompts.
    assert 10 * len(calls) < totals[0] < totals[-1] < 1.5 * totals[0]


def test_without_a_terminal_time_left_is_logged_now_and_then(monkeypatch, caplog):
    monkeypatch.setattr(output, "monotonic", count(500, 20).__next__)
    with output.progress_bar("Scoring", "tokens") as show:
        for call in [(0, 1000), (10, 1000), (100, 1000), (200, 1000), (1000, 1500)]:
            show(*call)
    assert caplog.messages == [
        "Scoring: 100 of 1,000 tokens, about 0:06:00 left.",
        "Scoring: 1,000 of 1,500 tokens, at least 0:00:40 left.",
    ]


def test_a_terminal_shows_time_left_beside_the_bar(monkeypatch):
    screen = StringIO()
    terminal = Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"}, width=100)
    monkeypatch.setattr(output, "Console", lambda **_: terminal)
    monkeypatch.setattr(output, "monotonic", count(0, 20).__next__)
    with output.progress_bar("Scoring", "tokens") as show:
        show(0, 1000)
        show(250, 1000)
        show(500, 1000)
    assert "500 of 1,000 tokens, about 0:00:40 left" in screen.getvalue()


def test_the_first_answer_of_a_burst_does_not_set_the_pace(monkeypatch, caplog):
    monkeypatch.setattr(output, "monotonic", iter([0, 40, 40, 80]).__next__)
    with output.progress_bar("Scoring", "tokens") as show:
        for done in (0, 10, 400, 410):
            show(done, 1010)
    assert caplog.messages == [
        "Scoring: 10 of 1,010 tokens.",
        "Scoring: 410 of 1,010 tokens, about 0:01:00 left.",
    ]

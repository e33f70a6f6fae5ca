import json
import tracemalloc
from collections import Counter

import pytest
import wandb
import wandb_file
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FEW_ITEMS,
    aptbench,
    flags,
    outside,
    save_checkpoint,
    show,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
)
from trajectories import FORMATS, Run, Turn, as_mini_swe_agent, as_openai_chat, coding_run, save
from trajectory_checks import (
    KINDS,
    STYLES,
    assert_trajectory_bits,
    plain_metrics,
    save_runs,
    shown_windows,
)

from aptbench_callback import APTBenchCallback, UsageError
from aptbench_callback.backends.runtime import open_backend
from aptbench_callback.config.loading import load_settings
from aptbench_callback.suites.trajectories.suite import TrajectorySuite
from aptbench_callback.weights.model_weights import SavedWeights

KEYS = {"trajectory_bpb", *(f"trajectory/{part}_bpb" for part in ("action", "edit", "observation"))}


@pytest.fixture
def runs(tmp_path):
    return save_runs(tmp_path / "runs.jsonl", map(coding_run, range(4)))


def scored(window, *kinds):
    spans = (span for span in window["spans"] if span["kind"] in kinds)
    return [window["prompt"][span["start"] : span["end"]] for span in spans]


def suite(source, tokenizer=None, context=1024, **more):
    given = load_settings({"items": "none", "trajectories": [str(source)], **more})
    return TrajectorySuite(tokenizer or tiny_tokenizer(), given, context)


def long_run(number, turns=60):
    steps = [Turn(f"Step {n}.", f"cat file_{n}.py", f"line {n}\n" * 200) for n in range(turns)]
    steps[-2] = Turn("Now the fix.", "sed -i s/a/b/ x.py", "")
    return Run(f"long-{number}", f"Mend part {number} of the parser, please.", steps)


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_bits_equal_a_plain_pass_over_what_is_shown(tmp_path, runs, style):
    model, tokenizer = tiny_model().eval(), tiny_tokenizer(style)
    folder = save_checkpoint(tmp_path / "model", model, style)
    given = ["--items=none", "--trajectories", runs, "--output-dir", tmp_path / "run"]
    [result] = aptbench("eval", folder, *given, "--json").lines
    expected = [plain_metrics(model, tokenizer, w) for w in shown_windows(runs, "--model", folder)]
    for item, own in zip(result["items"], expected, strict=True):
        assert item["metrics"] == pytest.approx(own, rel=1e-4)
        assert item["prompt_tokens"] <= 512
    for name in KINDS:
        bits, size = (sum(e.get(f"{name}_{u}", 0) for e in expected) for u in ("bits", "bytes"))
        key = "trajectory_bpb" if name == "gold" else f"trajectory/{name}_bpb"
        assert result["scores"].pop(key) == pytest.approx(bits / size, rel=1e-4)
    assert not result["scores"]


def test_bits_hold_for_characters_of_several_tokens(tmp_path, checkpoint):
    weights, given = SavedWeights(checkpoint, False), load_settings({"backend": "transformers"})
    backend = open_backend(given, weights.config, 512, 0, tmp_path)
    backend.load(weights, lambda: None)
    assert_trajectory_bits(backend, tiny_model().eval(), tmp_path)


def test_the_transcript_and_its_mask(tmp_path):
    def call(id_, name, **arguments):
        return {"id": id_, "function": {"name": name, "arguments": json.dumps(arguments)}}

    calls = [call("id-1", "find_fare", city="Oslo"), call("id-2", "bash", command="echo 9 > fare")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Price a trip."},
        {"role": "assistant", "content": "Where to?"},
        {"role": "user", "content": "Oslo."},
        {"role": "assistant", "content": "I will look.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "id-1", "content": "9 euros"},
        {"role": "tool", "tool_call_id": "id-2", "content": ""},
        {"role": "assistant", "content": "It is 9."},
        {"role": "user", "content": "Thanks. ###STOP###"},
    ]
    (path := tmp_path / "run.json").write_text(json.dumps([{"traj": messages, "reward": 1.0}]))
    [window] = shown_windows(path)
    assert window["prompt"].split("\n") == [
        "System: Be brief.",
        "User: Price a trip.",
        "Assistant: Where to?",
        "User: Oslo.",
        "Assistant: I will look.",
        'Assistant (tool call): find_fare(city="Oslo")',
        "Assistant (tool call): echo 9 > fare",
        "Tool Result: 9 euros",
        "Tool Result:",
        "Assistant: It is 9.",
        "User: Thanks.",
        "",
    ]
    assert scored(window, "text") == [" Where to?\n", " I will look.\n", " It is 9.\n"]
    assert scored(window, "action") == [' find_fare(city="Oslo")\n']
    assert scored(window, "edit") == [" echo 9 > fare\n"]
    assert scored(window, "observation") == [" 9 euros\n"]
    printed = aptbench("items", "prompts", "--items=none", "--trajectories", path).out
    assert "observation | Tool Result: 9 euros\n            | Tool Result:\n" in printed


def test_one_run_is_the_same_text_in_every_format(tmp_path):
    (outcomes := tmp_path / "ids").write_text("case-1")
    texts = set()
    for name in FORMATS:
        [window] = shown_windows(save(tmp_path / name, coding_run(1), name), "--outcomes", outcomes)
        texts.add(window["prompt"].removesuffix("Assistant: Done.\n"))
    assert len(texts) == 1


def test_the_last_edit_is_one_that_worked_and_is_no_test(tmp_path):
    turns = [
        Turn("First try.", "sed -i s/a/b/ pkg/core.py", ""),
        Turn("Second try.", "python -c \"open('pkg/core.py', 'w').write('c')\"", ""),
        Turn("Third try.", "sed -i s/c pkg/core.py", "unterminated command", 1),
        Turn("A test.", "echo pass >> tests/test_core.py", ""),
    ]
    record = as_mini_swe_agent(Run("a", "Mend it.", turns)) | {"resolved": True}
    files = ("pkg/core.py", "tests/test_core.py")
    record["info"]["submission"] = "".join(f"diff --git a/{f} b/{f}\nindex 1\n" for f in files)
    (path := tmp_path / "run.json").write_text(json.dumps(record))
    assert scored(shown_windows(path)[0], "edit") == [f" {turns[1].command}\n"]


def test_short_windows_hold_the_task_and_every_turn_once(tmp_path):
    run = long_run(1)
    windows = shown_windows(save_runs(tmp_path / "runs.jsonl", [run]), "--max-context=1024")
    assert len(windows) > 5
    assert all(window["prompt"].startswith(f"User: {run.task}\n") for window in windows)
    commands = [text.strip() for window in windows for text in scored(window, "action", "edit")]
    assert commands == [turn.command for turn in run.turns]
    assert "line 0\n[...]\nline 0" in windows[0]["prompt"]
    assert not any("[...]" in text for window in windows for text in scored(window, "observation"))


def test_a_long_context_holds_a_whole_run(tmp_path):
    run = long_run(1)
    [whole] = suite(save_runs(tmp_path / "runs.jsonl", [run]), context=131_072).windows.values()
    assert len(whole.tokens) > 50_000
    assert "[...]" not in whole.text


def test_limit_spreads_windows_over_runs_and_within_them(tmp_path):
    path = save_runs(tmp_path / "runs.jsonl", map(long_run, range(12)))
    few, many = (shown_windows(path, "--max-context=1024", f"--limit={n}") for n in (12, 48))
    assert list(Counter(window["run"] for window in few).values()) == [1] * 12
    assert list(Counter(window["run"] for window in many).values()) == [4] * 12
    assert all(window in many for window in few)
    assert sum(bool(scored(window, "edit")) for window in many) == 12
    early = {w["run"] for w in many if any(f"Step {n}." in w["prompt"] for n in range(30))}
    assert len(early) == 12


def test_a_small_sample_takes_windows_of_several_turns_first(tmp_path):
    run = long_run(1, turns=20)
    run.turns[2:2] = [Turn("Let me think. " * 500, f"ls {n}", "") for n in range(20)]
    path = save_runs(tmp_path / "runs.jsonl", [run])
    sample, whole = (
        shown_windows(path, "--max-context=1024", *more) for more in (["--limit=3"], [])
    )
    assert [sum("Let me think" in w["prompt"] for w in own) for own in (sample, whole)] == [0, 20]


def test_tokenizers_score_the_same_text_where_it_fits(runs):
    plain, other = (suite(runs, tiny_tokenizer(style), 4096) for style in ("plain", "bos"))
    spans = [[[s for s, _ in w.spans] for w in own.windows.values()] for own in (plain, other)]
    assert spans[0] == spans[1]
    assert list(plain.identity()) != list(other.identity())


def test_a_tokenizer_without_offsets_gives_the_same_tokens(runs):
    from transformers import ByT5Tokenizer

    [own, *_] = suite(runs, ByT5Tokenizer(), 8192).windows.values()
    for span, places in own.spans:
        spelled = bytes(own.tokens[place] - 3 for place in places).decode()
        assert spelled == own.text[span.start : span.end]
    assert len(own.spans) > 10


@settings(max_examples=15)
@given(
    task=st.text(min_size=1).map("Do {}".format),
    parts=st.lists(st.tuples(st.text(), st.integers(1, 300)), min_size=3, max_size=3),
    calls=st.sampled_from([1, 2, 80]),
)
def test_any_turn_is_cut_to_fit(tmp_path_factory, task, parts, calls):
    thought, command, output = (text * times for text, times in parts)
    record = as_openai_chat(Run("a", task * 40, [Turn(thought, f"x{command}", output)]))
    record["messages"][1]["tool_calls"] *= calls
    path = tmp_path_factory.mktemp("runs") / "run.json"
    path.write_text(json.dumps(record | {"success": True}))
    for own in suite(path, context=512).windows.values():
        assert 0 < own.request().size <= 512
        assert own.text.startswith("User: Do")


def test_text_that_the_tokenizer_cannot_spell_is_not_scored(tmp_path):
    run = Run("a", "Greet.", [Turn("你好" * 20, "echo hi", "hi")])
    own = suite(save_runs(tmp_path / "runs.jsonl", [run]), tiny_tokenizer("sentencepiece"))
    [window] = own.windows.values()
    assert not any("你" in window.text[span.start : span.end] for span, _ in window.spans)
    assert "cannot spell" in own.warnings[0]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_runs(tmp_path):
    tokenizer, peaks = tiny_tokenizer(), []
    for count in (5, 10, 100):  # the first pays for imports
        path = save_runs(tmp_path / f"{count}.jsonl", (long_run(n, 20) for n in range(count)))
        tracemalloc.start()
        suite(path, tokenizer, limit=4)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < path.stat().st_size / 10


@pytest.mark.slow
def test_the_public_sets_with_their_outcomes():
    folder = outside("trajectories")
    [report] = folder.glob("swe-verified/sb-cli-reports/*")
    swe = shown_windows(folder / "swe-verified", "--outcomes", report, "--max-context=131072")
    assert len(swe) == 64
    for boilerplate in ("<instructions>", "EXACTLY ONE", "<returncode>", "<warning>", "THOUGHT: I"):
        assert not any(f": {boilerplate}" in window["prompt"] for window in swe)
    assert all(len(scored(window, "edit")) == 1 for window in swe)
    tau = suite(folder / "tau-bench", context=131_072).windows.values()
    assert (len(tau), len({own.window.cluster for own in tau})) == (84, 36)
    short = shown_windows(folder / "tau-bench", "--max-context=1024")
    assert not any("Airline Agent Policy" in window["prompt"] for window in short)
    assert all("Airline Agent Policy" in own.text for own in tau)


def test_runs_that_the_audit_finds_in_a_corpus_can_be_excluded(tmp_path):
    path = save_runs(tmp_path / "runs.jsonl", [long_run(1, 9), coding_run(2)])
    save_runs(tmp_path / "corpus.jsonl", [coding_run(2)])
    audit = ["--corpus", tmp_path / "corpus.jsonl", "--write-exclude", tmp_path / "exclude.json"]
    assert aptbench("items", "audit", "--items=none", "--trajectories", path, *audit).code == 0
    kept = shown_windows(path, "--exclude", tmp_path / "exclude.json")
    assert {window["run"] for window in kept} == {"runs.jsonl, run 1"}


@pytest.mark.slow
def test_it_stays_out_of_aptbenchs_aggregates(tmp_path, runs, checkpoint):
    given = ["eval", checkpoint, *flags(FEW_ITEMS), "--likelihood-only", "--json", "--output-dir"]
    [alone] = aptbench(*given, tmp_path / "alone").lines
    [both] = aptbench(*given, tmp_path / "both", "--trajectories", runs).lines
    assert {k: v for k, v in both["scores"].items() if k not in KEYS} == alone["scores"]
    assert both["fingerprint"] == alone["fingerprint"]
    assert "trajectory_bpb" in both["scores"]


@pytest.mark.slow
def test_watch_scores_saved_checkpoints_and_compare_nets_out_the_results(tmp_path, runs):
    folders = [tmp_path / name for name in "ab"]
    for seed, folder in enumerate(folders):
        save_checkpoint(folder / "checkpoint-5", tiny_model(seed=seed))
    given = ["--items=none", "--trajectories", runs, "--limit=4", "--once", "--json"]
    [a], [b] = (aptbench("watch", folder, *given).lines for folder in folders)
    assert a["step"] == 5
    assert KEYS - {"trajectory/edit_bpb"} <= set(a["scores"]) <= KEYS
    ratio = {key: b["scores"][key] / a["scores"][key] for key in a["scores"]}
    lines = {line["key"]: line for line in aptbench("compare", *folders, "--json").lines}
    net = ratio["trajectory_bpb"] - ratio["trajectory/observation_bpb"]
    assert lines["trajectory_bpb"]["net"]["difference"] == pytest.approx(net, abs=1e-6)


@pytest.mark.slow
def test_a_training_run_logs_the_keys_and_stops_on_them_and_keeps_no_text(tmp_path):
    run = coding_run(1)
    run.turns[0] = Turn("The key is hunter2zzz.", "login hunter2zzz", "hunter2zzz accepted")
    path = save_runs(tmp_path / "runs.jsonl", [run, coding_run(2), coding_run(3)])
    stop = {"rule": "target", "key": "trajectory_bpb", "target": 50, "patience": 2}
    given = {"items": "none", "trajectories": [path], "mode": "blocking", "early_stop": stop}
    folder = tmp_path / "job"
    callback = APTBenchCallback(every_steps=1, **given)
    trainer = tiny_trainer(folder, [callback], steps=20, report_to="wandb")
    trainer.train()
    assert trainer.state.global_step < 20
    wandb.finish()
    [file] = wandb_file.files(tmp_path)
    for key in KEYS:
        expected = [(result["step"], result["scores"][key]) for result in show(folder)]
        assert wandb_file.curve(file, f"aptbench/{key}") == expected
    assert aptbench("report", folder, "--output", folder / "report.html").code == 0
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "trajectory/action_bpb" in page and "decisive" in page
    written = [file for file in tmp_path.rglob("*") if file.is_file() and file != path]
    assert not [file for file in written if b"hunter2zzz" in file.read_bytes()]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(as_openai_chat(coding_run(1))), "set outcomes"),
        (json.dumps(as_openai_chat(coding_run(1)) | {"reward": 0}), "the run failed"),
        ("{", "not JSON"),
        (None, "swe-verified, tau-airline"),
    ],
    ids=["unknown", "failed", "damaged", "absent"],
)
def test_nothing_to_score_is_refused_with_the_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "run.json").write_text(content)
    with pytest.raises(UsageError, match=cause):
        TrajectorySuite.check(load_settings({"trajectories": [str(tmp_path / "run.json")]}))


def test_the_list_counts_the_runs_that_outcomes_leave_out(tmp_path, caplog):
    for number in range(3):
        save(tmp_path / "runs", coding_run(number))
    (outcomes := tmp_path / "ids").write_text("case-1")
    given = ["--items=none", "--trajectories", tmp_path / "runs", "--outcomes", outcomes]
    assert aptbench("items", "list", *given).code == 0
    assert "1 of 3 runs are used. Left out: 2 (--outcomes does not list the run)." in caplog.text


def test_a_misspelt_set_is_not_taken_for_fetched():
    refused = aptbench("items", "fetch", "--items=builtin", "--trajectories=swe-verifed")
    assert refused.code == 2 and "does not exist" in refused.err


def test_a_stop_rule_on_edits_needs_an_edit(tmp_path):
    path = save_runs(tmp_path / "runs.jsonl", [Run("a", "Look.", [Turn("So.", "ls", "a")])])
    stop = {"rule": "target", "key": "trajectory/edit_bpb", "target": 1}
    with pytest.raises(UsageError, match="no edit"):
        suite(path, early_stop=stop)

"""The audit, and leaving its findings out of a run."""

import gzip
import json
import shutil
import tracemalloc
from random import Random

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import ROOT, aptbench, outside, tiny_tokenizer

from aptbench_callback.audit import contamination
from aptbench_callback.audit.shortcuts import shortcut_scores
from aptbench_callback.base import log
from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.exclusions import read_exclusions
from aptbench_callback.items.item_sets import ItemSet, open_items
from aptbench_callback.items.probes import LetterGrams
from aptbench_callback.suites.aptbench.suite import APTBenchSuite
from aptbench_callback.trajectories.successful_runs import SuccessfulRuns


def audit(items, *more):
    lines = aptbench("items", "audit", "--items", items, "--json", *more).lines
    return {line["task"]: line for line in lines}


def found(lines, kind):
    rows = {task: [f["row"] for f in line["findings"][kind]] for task, line in lines.items()}
    return {task: own for task, own in rows.items() if own}


def filler(size):
    words = (ROOT / "items/builtin/terminal/error.jsonl").read_text().split()
    return " ".join(Random(size).choices(words, k=size // 4))[:size]


@pytest.fixture
def folder(tmp_path):
    """Built-in items, with a fault in each of the rows 1 to 5 of one task."""
    items = shutil.copytree(ROOT / "items/builtin", tmp_path / "items")
    path = items / "terminal/plan.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows[1] = rows[0]
    rows[2]["answer"] = "Z"
    rows[3] |= {"choices": "(A) run the tests (B) run the tests (C) stop", "answer": "A"}
    rows[4] |= {
        "choices": "(A) run the tests (B) stop",
        "answer": "A",
        "done": "Now run the tests.",
    }
    rows[5]["goal"] = "Publish a new version of the user guide."
    path.write_text("\n".join(map(json.dumps, rows)))
    return items


def test_the_known_faults_of_the_official_rows_are_found():
    lines = audit(outside("aptbench"))
    counts = {k: {t: len(r) for t, r in found(lines, k).items()} for k in ("duplicate", "in_shots")}
    assert counts["duplicate"] == {"deepresearch/summ_ans_en": 51}
    assert counts["in_shots"] == {"deepresearch/plan_zh": 12, "deepresearch/summ_ans_en": 12}
    assert found(lines, "missing_gold") == {
        "issue_fix/locate": [8, 36, 40, 54, 113, 140, 141, 185, 204, 275]
    }
    assert lines["env_setup/error"]["shortcuts"]["shortest"] == 0
    assert sum(lines["env_setup/error"]["letters"].values()) == 147
    assert all("most_alike_words" in v["strong_shortcuts"] for v in lines.values() if v["chance"])


def test_a_tie_shares_the_credit():
    scores = shortcut_scores([(["a b", "a c", "x y z w"], 0), (["a b", "a c", "x y z w"], 2)])
    assert (scores["shortest"], scores["longest"]) == (25, 50)
    assert (scores["most_alike_words"], scores["least_alike_words"]) == (25, 50)


def test_each_kind_of_finding_names_its_row(folder):
    findings = audit(folder)["terminal/plan"]["findings"]
    assert {kind: [f["row"] for f in own] for kind, own in findings.items() if own} == {
        "duplicate": [1],
        "missing_gold": [2],
        "repeated_gold": [3],
        "leaked_gold": [4],
        "in_shots": [5],
    }
    assert "terminal/plan, leaked gold: rows 4" in aptbench("items", "audit", "--items", folder).out


def test_each_flaw_of_built_items_is_found(tmp_path):
    items = shutil.copytree(ROOT / "tests/samples/format-1/items", tmp_path / "items")
    seen = "Step 1: ls -R\nResult: a/b.py a/c.py d.py e.py"

    def write(task, *changes):
        fair = {"query": "Mend it.", "steps": seen, "intent": "Go on.", "answer": "A"}
        fair |= {"choices": "(A) cat a/b.py\n(B) cat a/c.py", "generator": "rules"}
        own = [fair | {"source": {"run": str(n), "step": 2}} | c for n, c in enumerate(changes)]
        (items / f"{task}.jsonl").write_text("\n".join(map(json.dumps, own)))

    write(
        "next_step",
        {},
        {"errors": {"B": ["dropped"]}},
        {"errors": {"B": ["dropped"]}, "generator": "llm:made-it-up"},
        {"choices": "(A) cat a/z.py\n(B) cat a/c.py"},
        {},
        {"source": {"run": "4", "step": 5}, "answer": "B"},
    )
    write("recovery", {}, {"steps": f"{seen}\nStep 2: (no action)\nResult (an error): One action!"})
    write(
        "file_to_change", {"choices": "(A) a/b.py (B) a/c.py"}, {"choices": "(A) a/b.py (B) d.py"}
    )
    golds = ("cat a/b.py", 'transfer(summary="She wants her money back")', 'get(id="X91")')
    write("next_action", *({"answer": gold} for gold in golds))
    lines = audit(items, "--tasks=*/next_*", "--tasks=*/recovery", "--tasks=*/file_to_change")
    assert found(lines, "later_step") == {"agent/next_step": [1, 4]}
    assert found(lines, "not_a_failure") == {"agent/recovery": [1]}
    assert found(lines, "free_text") == {"agent/next_action": [1]}
    assert found(lines, "unseen_value") == {"agent/next_step": [3], "agent/next_action": [2]}
    assert found(lines, "only_directory") == {"agent/file_to_change": [1]}


def test_a_trajectory_is_found_by_part_of_its_text_or_by_its_task(tmp_path):
    runs = outside("trajectories/swe-verified")
    files, [outcomes] = sorted(runs.glob("p*/*.traj.json"))[:6], runs.glob("sb-cli-reports/*")
    flags = ["--outcomes", outcomes, *(f"--trajectories={file}" for file in files)]
    used = list(SuccessfulRuns(list(map(str, files)), [str(outcomes)]))
    (corpus := tmp_path / "corpus").mkdir()
    start = "\n".join(used[1].transcript.agent_texts())[:12_000]
    (corpus / "turns.jsonl").write_text(json.dumps({"text": start}))
    (corpus / "issue.txt").write_text(used[3].transcript.task)
    shutil.copy(sorted(runs.glob("django*/*.traj.json"))[0], corpus)  # the same agent's habits
    exclude = tmp_path / "exclude.json"
    [line] = audit("none", *flags, "--corpus", corpus, "--write-exclude", exclude).values()
    assert (line["task"], line["rows"]) == ("trajectories", len(used))
    assert [(f["row"], f["detail"].split(", in ")[0]) for f in line["findings"]["in_corpus"]] == [
        (1, f"{used[1].name}: the agent's text"),
        (3, f"{used[3].name}: its task"),
    ]
    assert set(read_exclusions(exclude).runs) == {used[1].key, used[3].key}
    assert aptbench("items", "audit", "--items=none", *flags).code == 2


@pytest.mark.slow
def test_planted_items_are_found_however_the_corpus_holds_them(tmp_path):
    items = open_items(str(outside("aptbench")), None)
    by_name = {task.name: items.rows(task) for task in items.tasks}

    def text(task, row):
        return "\n".join(by_name[task][row].values.values())

    across_a_seam = filler(contamination._STRETCH - 300) + text("issue_fix/locate", 7) + filler(999)
    (tmp_path / "one-line.txt").write_text(across_a_seam)
    (tmp_path / "rewrapped").write_text("\r\n".join(text("env_setup/error", 100).upper().split()))
    escaped = json.dumps({"text": text("deepresearch/summ_ans_zh", 50)})
    (tmp_path / "shard.jsonl.gz").write_bytes(gzip.compress(escaped.encode()))
    (tmp_path / "quiz.txt").write_text(by_name["deepresearch/summ_ans_en"][3].question)
    planted = {"env_setup/error": 100, "issue_fix/locate": 7}
    planted |= {"deepresearch/summ_ans_zh": 50, "deepresearch/summ_ans_en": 3}
    questions = {by_name[task][row].question for task, row in planted.items()} - {None}
    # Other steps of a planted trajectory have its question too.
    expected = {
        task: own
        for task, rows in by_name.items()
        if (own := [i.row for i in rows if i.question in questions or planted.get(task) == i.row])
    }
    assert found(audit(items.root, "--corpus", tmp_path), "in_corpus") == expected
    assert sum(map(len, expected.values())) < 12


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.zst", Random(0).randbytes(500)), ("a.txt", "text".encode("utf-16")), ("a.gz", b"text")],
    ids=["binary", "utf-16", "not gzip"],
)
def test_a_corpus_that_cannot_be_read_is_not_called_clean(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    refused = aptbench("items", "audit", "--items=builtin", "--corpus", tmp_path)
    assert (refused.code, name in refused.err) == (2, True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tokens_that_are_read_as_text_get_a_warning(tmp_path, monkeypatch, caplog, name):
    monkeypatch.setattr(log, "_warned", set())
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [*range(128)]}))
    parquet.write_table(pa.table({"ids": [[*range(128)]]}), tmp_path / "a.parquet")
    contamination.corpus_pieces([tmp_path / name], None)
    assert "If those are tokens, they are not searched" in caplog.text


def test_a_corpus_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(contamination, "_STRETCH", 1 << 16)
    items, peaks = open_items("builtin", None), []
    texts = list(map(contamination.item_text, items.rows(items.tasks[0])))
    monkeypatch.setattr(
        contamination, "_indexes", {False: contamination._Index(texts, LetterGrams())}
    )
    for stretches in (4, 64):
        (tmp_path / "text").write_text(filler(1 << 16) * stretches)
        [piece] = contamination.corpus_pieces([tmp_path / "text"], None)
        tracemalloc.start()
        contamination._search(piece)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def planted(row):
    items = open_items("builtin", ["research/answer"])
    item = items.rows(items.tasks[0])[row]
    return "\n".join([filler(3000), *item.values.values(), item.gold, filler(500)])


def test_every_kind_of_corpus_is_read_and_only_leaks_are_excluded(folder, checkpoint, tmp_path):
    def tokens(row, dtype):
        return np.array(tiny_tokenizer()(planted(row))["input_ids"], dtype)

    (corpus := tmp_path / "corpus").mkdir()
    parquet.write_table(
        pa.table({"messages": [[{"content": planted(0)}], []]}), corpus / "a.parquet"
    )
    parquet.write_table(pa.table({"input_ids": [tokens(1, "i4")]}), corpus / "b.parquet")
    (corpus / "c.jsonl.zst").write_bytes(pa.compress(json.dumps(planted(2)).encode(), "zstd"))
    tokens(3, "<u2").tofile(corpus / "megatron.bin")
    tokens(4, "<u4").tofile(corpus / "olmo.npy")
    tokens(5, "<u2").tofile(corpus / "datatrove.ds")
    np.save(corpus / "numpy.npy", tokens(6, "i8"))
    for name in ("megatron.idx", "datatrove.ds.index", "datatrove.ds.metadata"):
        (corpus / name).write_bytes(bytes(40))
    asked = ["--corpus", corpus, "--leaks-only", "--write-exclude", tmp_path / "exclude.json"]
    assert "--tokenizer" in aptbench("items", "audit", "--items", folder, *asked).err
    audit(folder, *asked, "--tokenizer", checkpoint)
    listed = {
        n: [*t.rows] for n, t in read_exclusions(tmp_path / "exclude.json").tasks.items() if t.rows
    }
    assert listed == {"research/answer": [*range(7)]}
    (tokens(3, "<u2") + 600).tofile(corpus / "megatron.bin")
    refused = aptbench("items", "audit", "--items", folder, *asked, "--tokenizer", checkpoint)
    assert "does not hold tokens of this tokenizer" in refused.err


def test_an_interrupted_search_goes_on_with_the_pieces_that_it_lacks(tmp_path, monkeypatch, caplog):
    def interrupt(done, total):
        raise KeyboardInterrupt

    monkeypatch.setattr(contamination, "_PIECE", 3100)  # which cuts the first row
    (corpus := tmp_path / "corpus.txt").write_text(planted(0) + planted(9))
    items, pieces = (
        open_items("builtin", ["research/answer"]),
        contamination.corpus_pieces([corpus], None),
    )
    texts = list(map(contamination.item_text, items.rows(items.tasks[0])))
    with pytest.raises(KeyboardInterrupt):
        contamination.search_corpus(texts, pieces, None, interrupt)
    reports = []
    assert {
        *contamination.search_corpus(texts, pieces, None, lambda *done: reports.append(done))
    } == {0, 9}
    assert len(reports) == len(pieces) - 1 and "Continuing an interrupted search" in caplog.text


@pytest.mark.parametrize("context", [128, 1024])
def test_a_run_is_found_by_any_one_scored_window(context):
    runs = outside("trajectories") / "swe-verified"
    flags = ["--trajectories", runs, "--outcomes", next(runs.glob("sb-cli-reports/*.json"))]
    asked = ["--items=none", *flags, f"--max-context={context}", "--limit=200", "--json"]
    windows = aptbench("items", "prompts", *asked).lines
    used = list(SuccessfulRuns([str(runs)], [str(flags[-1])]))
    texts = [contamination.run_text(row, run) for row, run in enumerate(used)]
    index = contamination._Index(texts, LetterGrams())
    for window in windows:
        parts = index.parts_in(json.dumps(window["prompt"]).encode())
        assert {used[row].name for row, _ in parts} == {window["run"]}


@pytest.mark.parametrize("choice", [[], ["--limit=9"], ["--rows=3:8"]])
def test_excluded_rows_are_left_out_and_the_others_stay(folder, checkpoint, tmp_path, choice):
    audit(folder, "--write-exclude", tmp_path / "exclude.json")
    chosen = ["--items", folder, "--tasks=terminal/plan", "--json", *choice]
    exclude = ["--exclude", tmp_path / "exclude.json"]
    for how in (["--protocol=official"], ["--model", checkpoint]):
        whole = aptbench("items", "prompts", *chosen, *how).lines
        kept = aptbench("items", "prompts", *chosen, *how, *exclude).lines
        assert kept == [line for line in whole if not 1 <= line["row"] <= 5] != whole
    [line] = aptbench("items", "list", *chosen, *exclude, "--model", checkpoint).lines
    assert (line["rows"], line["excluded"], line["asked"]) == (22, 5, len(kept))


def test_an_exclusion_is_counted_and_ends_comparability(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(ItemSet, "is_whole_release", lambda self: True)  # 11 tasks cannot be had
    audit(folder, "--write-exclude", tmp_path / "exclude.json")
    chosen = {"items": folder, "tasks": "terminal/plan", "protocol": "official"}
    whole, less = (
        APTBenchSuite(tiny_tokenizer(), load_settings(chosen, {"exclude": file}), 4096)
        for file in (None, tmp_path / "exclude.json")
    )
    assert (whole.comparable_with_paper, less.comparable_with_paper) == (True, False)
    assert "of 22 rows in 1 tasks, 5 are excluded, 17 are scored" in less.summary()


def test_a_file_made_for_other_items_is_refused(folder, tmp_path):
    audit(folder, "--write-exclude", path := tmp_path / "exclude.json")
    for items, cause in (("builtin", "terminal/plan differ"), (outside("aptbench"), "no task")):
        refused = aptbench("items", "list", "--items", items, "--exclude", path)
        assert (refused.code, cause in refused.err) == (2, True)
    path.write_text("terminal/plan 3")
    assert "is not JSON" in aptbench("items", "list", "--items", folder, "--exclude", path).err

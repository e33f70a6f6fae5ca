import shutil
from collections import Counter

import pytest
from support import ROOT, aptbench

from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.answers import split_options


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "items/builtin", tmp_path / "items")


def prompts(items):
    return aptbench("items", "prompts", "--items", items, "--protocol=official", "--json")


def test_builtin_items_span_the_abilities_and_domains_and_are_well_formed():
    items = open_items("builtin", None)
    rows = [row for task in items.tasks for row in items.rows(task)]
    assert len({str(row.values) for row in rows}) == len(rows) >= 120
    assert len(Counter((row.task.ability, row.task.domain) for row in rows)) == 6
    for row in rows:
        if row.task.answer == "letter":
            assert row.gold in split_options(row.values["CHOICES"])


def test_files_saved_on_windows_give_the_same_prompts(folder):
    for file in folder.rglob("*.*"):
        text = file.read_bytes().replace(b"}\n{", b"}\n\n{") + b"\n"
        file.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert prompts(folder).lines == prompts("builtin").lines


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("terminal/plan.jsonl", b"\n{oops", "plan.jsonl, line 2: not JSON"),
        ("terminal/plan.jsonl", b'{"answer": "A"}', "line 1: the field 'goal' is missing"),
        ("terminal/plan.jsonl", b"[]", "one JSON object"),
        ("terminal/plan.jsonl", b"\n\xe9", "line 2: not UTF-8"),
        ("terminal/plan.jsonl", b"", "no rows"),
        ("terminal/plan.txt", b"Request\n$GOAL$", "no $DONE$"),
        ("tasks.yaml", b"format: 2", "Upgrade"),
        ("tasks.yaml", b"tasks: [{name: a/b}]", "tasks.0.ability"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(folder, name, content, cause):
    (folder / name).write_bytes(content)
    refused = prompts(folder)
    assert refused.code == 2
    assert cause in refused.err

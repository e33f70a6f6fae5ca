"""Questions that the builder must not ask, and builds that give nothing."""

import json
import re

import pytest
from support import json_lines
from trajectories import Run, Turn, as_mini_swe_agent, build, checking_run, contents, rows, save

from aptbench_callback.suites.aptbench.answers import split_options

LISTING = Turn("", "ls -R", "shop/cart.py\nshop/tax.py\nshop/stock.py\nREADME.md")
FOUND = Turn("", 'grep -n "def total" shop/cart.py', "412:def total(items):")


def built(tmp_path, *turns, task="*"):
    run = Run("shop", "Totals in the shop are wrong.", [LISTING, *turns])
    build(save(tmp_path / "runs", run, "mini-swe-agent"), tmp_path / "out")
    return [row for row in rows(tmp_path / "out", task) if row["source"]["step"] > len(turns)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("intent", "command", "is_asked"),
    [
        ("I read shop/tax.py.", "cat shop/tax.py", True),
        ("I search this file for `rounding`.", 'grep -n "rounding" shop/cart.py', True),
        ("I read the tax code.", "cat shop/tax.py", False),
        ("I read shop/tax.py or shop/stock.py.", "cat shop/tax.py", False),
        ("I read the top of shop/tax.py.", "head -n 35 shop/tax.py", False),
        ("I remove shop/tax.py and shop/stock.py.", "rm shop/stock.py shop/tax.py", False),
        ("I commit: Round each of the totals", 'git commit -m "Round each of the totals"', False),
    ],
)
def test_an_exact_answer_follows_from_the_question(tmp_path, intent, command, is_asked):
    asked = built(tmp_path, FOUND, Turn(intent, command, "ok"), task="next_action")
    assert [row["answer"] for row in asked] == [command] * is_asked


def test_the_forms_leave_no_choice_between_two_ways_to_run_a_file(tmp_path):
    turns = [
        Turn("", "pytest shop/tax.py", "ok"),
        Turn("Run shop/cart.py", "python3 shop/cart.py", ""),
    ]
    [row] = built(tmp_path, FOUND, *turns, task="next_action")
    assert row["tools"].split("\n") == ['grep -n "…" …', "python3 …"]


@pytest.mark.parametrize(
    ("command", "is_asked"),
    [
        ("sed -n '410,430p' shop/cart.py", True),
        ("sed -n '90,120p' shop/cart.py", False),
        ("sed -n '410,430p' shop/hidden.py", False),
        ("cat shop/tax.py", False),
    ],
)
def test_a_step_is_asked_for_only_where_the_last_result_points_to_it(tmp_path, command, is_asked):
    asked = built(tmp_path, FOUND, Turn("", command, "ok"), task="next_step")
    assert [split_options(r["choices"])[r["answer"]] for r in asked] == [command] * is_asked


@pytest.mark.parametrize("seed", range(3))
def test_no_wrong_option_is_a_step_that_the_agent_took_later(tmp_path, seed):
    read = Turn("", "sed -n '410,430p' shop/cart.py", "ok")
    later = [FOUND, LISTING, Turn("", "sed -n '410,430p' shop/tax.py", "ok")]
    run = Run("shop", "Totals in the shop are wrong.", [LISTING, FOUND, read, *later])
    build(save(tmp_path / "runs", run), tmp_path / "out", f"--seed={seed}")
    [row] = [row for row in rows(tmp_path / "out", "next_step") if row["source"]["step"] == 3]
    assert not {turn.command for turn in later} & set(split_options(row["choices"]).values())


def conversation(tmp_path, request, *calls, seed=0):
    """Each call is a tool's name, an order's id and the result."""
    messages = [{"role": "user", "content": request}]
    for name, order, result in calls:
        function = {"name": name, "arguments": json.dumps({"order": order})}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
            {"role": "tool", "content": result},
        ]
    (path := tmp_path / "chat.json").write_text(json.dumps(messages))
    build(path, tmp_path / "out", f"--seed={seed}")
    return rows(tmp_path / "out")


@pytest.mark.parametrize(
    ("said", "calls", "is_asked"),
    [
        ("Where is AB1234?", ["get_order"], True),
        ("Where is AB1234, or was it CD5678?", ["get_order"], False),
        ("Wrap AB1234 and insure it.", ["wrap_order", "insure_order"], False),
    ],
)
def test_a_call_is_asked_for_only_if_the_user_leaves_one_choice(tmp_path, said, calls, is_asked):
    asked = conversation(tmp_path, said, *((name, "AB1234", "ok") for name in calls))
    assert any(row["task"] == "agent/next_action" for row in asked) == is_asked


def test_another_id_from_the_same_list_is_no_wrong_option(tmp_path):
    calls = ("list_orders", "ann_lee_42", "AB1234 CD5678 EF9012"), ("get_order", "AB1234", "ok")
    for seed in range(3):
        asked = conversation(tmp_path, "I am ann_lee_42. Check my orders.", *calls, seed=seed)
        [row] = [row for row in asked if "AB1234" in row["steps"] and "choices" in row]
        assert 'get_order(order="ann_lee_42")' in row["choices"]
        assert not re.search(r'get_order\(order="(CD5678|EF9012)', row["choices"])


def test_a_complaint_about_format_is_no_failure_and_is_not_shown(tmp_path):
    run = checking_run(1)
    record = as_mini_swe_agent(run)
    complaint = "Please always provide EXACTLY ONE action in triple backticks, found 0 actions."
    refused = [{"role": "assistant", "content": "Hm."}, {"role": "user", "content": complaint}]
    record["messages"][-6:-6] = refused  # between writing the script and running it
    (path := tmp_path / "run.json").write_text(json.dumps(record))
    build(path, tmp_path / "out")
    [recovery] = rows(tmp_path / "out", "recovery")
    assert "No module named" in recovery["steps"].rpartition("Step ")[2]
    assert max(row["source"]["step"] for row in rows(tmp_path / "out")) > len(run.turns) - 2
    assert not any("EXACTLY ONE" in row["steps"] for row in rows(tmp_path / "out"))


@pytest.mark.parametrize(("others", "is_asked"), [("shop/", True), ("", False)])
def test_the_changed_file_is_not_the_only_one_with_a_directory(tmp_path, others, is_asked):
    listing = Turn("", "ls -R", f"shop/cart.py\n{others}tax.py\n{others}stock.py")
    run = Run("shop", "Mend the totals.", [listing, Turn("", "sed -i 's/a/b/' shop/cart.py", "")])
    build(save(tmp_path / "runs", run), tmp_path / "out")
    assert len(rows(tmp_path / "out", "file_to_change")) == is_asked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        (
            [Turn("", "cat a/b.py", "ok")],
            "1 (its answer holds a value that the question does not show)",
        ),
        ([Turn("", "python <<EOF\nprint(1)\nEOF", "1")], "No step is a one-line call"),
        ([], "1 (the run has no actions)"),
    ],
)
def test_a_build_that_gives_nothing_fails_says_why_and_keeps_the_last_one(tmp_path, turns, cause):
    path = save(tmp_path / "runs", Run("none", "Do nothing much.", turns))
    failed = build(path, tmp_path / "new")
    assert (failed.code, json_lines(failed.out)[0]["items"]) == (2, 0)
    assert cause in failed.err
    assert not (tmp_path / "new").exists()
    build(save(tmp_path / "runs", checking_run(1)), tmp_path / "old")
    before = contents(tmp_path / "old")
    assert "are kept" in build(path, tmp_path / "old").err
    assert contents(tmp_path / "old") == before

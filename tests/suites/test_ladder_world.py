"""The ladder's tasks and checker, played by scripts in place of a model."""

import random
import re
from collections import Counter
from functools import cache
from statistics import mode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aptbench_callback.suites.ladder.problems import Episode
from aptbench_callback.suites.ladder.tiers import TIERS, problem_at
from aptbench_callback.suites.ladder.transcript import (
    as_text,
    ladder_preamble,
    ladder_transcripts,
    shots,
)
from aptbench_callback.suites.ladder.world import ERROR, TOOLS, Call, parse

SEEDS = 50
WITH_TOOLS = [tier for tier in TIERS if tier > 1]


@cache
def problems(tier):
    return [problem_at(tier, row) for row in range(SEEDS * len(TIERS[tier].families))]


def of_family(name):
    return [p for tier in TIERS for p in problems(tier) if p.name.startswith(f"{name}:")]


def solution(problem):
    return [turn.action for turn in problem.solution]


def play(problem, policy):
    episode = Episode(problem)
    while not episode.ended:
        episode.step(policy(episode))
    return episode.failure


def follow(problem, lines):
    return play(problem, lambda episode: lines[len(episode.turns)])


def success(tier, policy):
    return 100 * sum(play(p, policy) is None for p in problems(tier)) / len(problems(tier))


def random_policy(seed, tools=(*TOOLS, "answer")):
    """Well-formed calls, from the names, numbers and fields that it has been shown."""
    draw = random.Random(seed)

    def act(episode):
        shown = as_text(episode.problem, episode.turns)
        words = re.findall(
            r"\b[A-Z][aiou][a-z][aiou]\b(?:\.txt)?|\d+|city|team|desk|boss|coins", shown
        )
        tool = draw.choice(tools)
        count = len(TOOLS[tool].parameters) if tool in TOOLS else 1
        return str(Call(tool, tuple(draw.choices(words, k=count))))

    return act


def copying_policy(calls):
    """Answers with the last observation, after this many random calls. The first is the task."""
    explore = random_policy(0, tools=list(TOOLS))

    def act(episode):
        if len(episode.turns) < calls:
            return explore(episode)
        return f"answer({episode.turns[-1].result if calls else episode.problem.goal.text})"

    return act


def naive_scores(tier):
    commonest = mode([p.goal.answer for p in problems(tier) if p.goal.answer] or ["ok"])
    return {
        "random": success(tier, random_policy(tier)),
        "constant": max(success(tier, lambda _, a=a: f"answer({a})") for a in ("done", commonest)),
        "copy": max(success(tier, copying_policy(calls)) for calls in (0, 1, 2)),
    }


def test_there_are_five_families_a_tier_and_each_seed_is_another_task():
    assert [len(set(tier.families)) for tier in TIERS.values()] == [5] * 6
    texts = [as_text(p, p.solution) for tier in WITH_TOOLS for p in problems(tier)]
    assert len(set(texts)) == len(texts)
    again = problem_at(6, 7)
    assert (again.world, again.solution) == (problems(6)[7].world, problems(6)[7].solution)


@pytest.mark.parametrize("tier", TIERS)
def test_the_solver_scores_100(tier):
    assert success(tier, lambda episode: solution(episode.problem)[len(episode.turns)]) == 100


@pytest.mark.parametrize("tier", WITH_TOOLS)
def test_naive_policies_score_under_5(tier):
    assert max(naive_scores(tier).values()) < 5


def test_each_tier_asks_what_it_says():
    calls = {tier: {len(p.solution) - 1 for p in problems(tier)} for tier in TIERS}
    assert (calls[1], calls[2], calls[3]) == ({0}, {1}, {2})
    assert min(calls[6]) >= 6
    for tier in WITH_TOOLS:
        for problem in problems(tier):
            errors = [turn for turn in problem.solution[:-1] if turn.result.startswith(ERROR)]
            assert len(errors) == (tier == 5)
    assert all(len(problem.sources) >= 2 for problem in problems(5))
    for family in TIERS[4].families:  # so that always taking one side gets 50
        sides = Counter(map(side_taken, of_family(family.__name__)))
        assert list(sides.values()) == [SEEDS // 2] * 2


def side_taken(problem):
    """The last call, with each word replaced by where the task has it."""
    call, words = parse(problem.solution[-2].action), re.findall(r"\w+", problem.goal.text)
    return call.tool, tuple(words.index(a) if a in words else None for a in call.arguments)


@pytest.mark.parametrize("tier", WITH_TOOLS)
def test_a_solver_with_one_step_spoiled_fails_for_that_reason(tier):
    for number, problem in enumerate(problems(tier)):
        lines = solution(problem)
        at = number // 5 % (len(lines) - 1)
        before, call, after = lines[:at], parse(lines[at]), lines[at + 1 :]
        assert follow(problem, [*before, lines[at][:-1], *after]) == "unreadable_call"
        assert follow(problem, [*before, f"re{lines[at]}", *after]) == "unknown_tool"
        assert follow(problem, [*before, "answer(done)"]) == "stopped_early"
        assert follow(problem, [*before, *["add(1, 1)"] * problem.budget]) == "out_of_steps"
        if problem.goal.answer:
            assert follow(problem, [*lines[:-1], "answer(Zed)"]) == "wrong_answer"
        # A script knows the answer, so a spoiled step shows only where the task depends on it.
        if call.tool != "add" and not problem.solution[at].result.startswith(ERROR):
            spoiled = str(Call(call.tool, (*call.arguments[:-1], "Zed")))
            assert follow(problem, [*before, spoiled, *after]) == "wrong_argument"


def test_without_tools_a_call_breaks_the_rule_and_a_wrong_word_is_a_wrong_answer():
    for problem in problems(1):
        assert follow(problem, ["add(1, 1)", *solution(problem)]) == "broken_constraint"
        assert follow(problem, ["answer(Zed)"]) == "wrong_answer"


def break_rule(family, problem):
    """The solver's lines, with the one change that the rule is against."""
    lines, text = solution(problem), problem.goal.text
    if family == "move_team":
        return [*lines[:-1], f"send({text.split()[-2]}, hello)", lines[-1]]
    if family == "collect_dues":
        poor = min(problem.world.people, key=lambda name: int(problem.world.people[name]["coins"]))
        payment = parse(next(line for line in lines if line.startswith("pay")))
        return [*lines[:-1], str(Call("pay", (poor, *payment.arguments[1:]))), lines[-1]]
    if family == "capped_payments":
        payer, payee, _ = parse(lines[1]).arguments
        return [lines[0], f"pay({payer}, {payee}, {problem.solution[0].result})", *lines[3:]]
    return [*lines[:-3], lines[-2], lines[-3], lines[-1]]


@pytest.mark.parametrize("family", [family.__name__ for family in TIERS[6].families])
def test_breaking_a_plans_rule_fails_it(family):
    outcomes = [follow(problem, break_rule(family, problem)) for problem in of_family(family)]
    assert outcomes == ["broken_constraint"] * SEEDS


def test_other_routes_count_but_guesses_and_side_effects_do_not():
    for problem in of_family("moved_file"):  # a slip, and the sum done in the head
        *reads, _, answer = solution(problem)
        assert follow(problem, ["read(nothing)", *reads, answer]) is None
        assert follow(problem, [*reads, "answer(1)"]) == "wrong_answer"
    for problem in of_family("over_threshold"):  # an empty search shows nobody's coins
        assert follow(problem, ["find(coins, many)", *solution(problem)[1:]]) is not None
    for problem in of_family("matching_city"):
        search = f"find(city, {problem.goal.text.partition(',')[0].split()[-1]})"
        assert follow(problem, [search, *solution(problem)[1:]]) is None
    for problem in of_family("swap_desks"):
        lines = solution(problem)
        assert follow(problem, [lines[i] for i in (1, 0, 4, 2, 5, 3, 6)]) is None
    for problem in problems(4):
        assert follow(problem, solution(problem)[1:]) == "stopped_early"
    for problem in of_family("short_of_coins"):
        read, _, *rest = solution(problem)
        assert follow(problem, [read, *rest]) == "stopped_early"
    for problem in of_family("pay_boss"):
        get, pay, answer = solution(problem)
        name = parse(get).arguments[0]
        assert follow(problem, [get, pay, f"set({name}, city, Zed)", answer]) == "wrong_argument"
    for problem in of_family("send_word"):
        send, answer = solution(problem)
        assert follow(problem, [send, send, answer]) == "wrong_argument"


@pytest.mark.parametrize(
    "line",
    [
        "get(Bako, city)",
        "GET(\"bako\" ,'City')",
        "`get(Bako,city)`",
        "Action: get (BAKO, city).",
        'get  (name=" Bako ", field=“city”.)',
    ],
)
def test_case_quotes_and_spaces_do_not_matter(line):
    assert parse(line) == Call("get", ("Bako", "city"))


def test_output_is_never_run(tmp_path):
    line = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for output in (line, f"add({line}, 1)", f"answer({line})"):
        assert follow(problems(2)[0], [output]) == "unreadable_call"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@given(st.integers(0, 249), st.data())
def test_any_output_ends_within_the_budget_and_leaves_the_problem_as_it_was(row, data):
    problem = problems(5)[row]
    words = st.sampled_from([*problem.world.people, "coins", "city", "-5", "9" * 5000, "²", ""])
    calls = st.builds(Call, st.sampled_from(list(TOOLS)), st.lists(words, max_size=3)).map(str)
    episode = Episode(problem)
    while not episode.ended:
        episode.step(data.draw(st.one_of(calls, calls, calls, st.text())))
    assert episode.failure and len(episode.turns) <= problem.budget
    assert problem.world == problem_at(5, row).world


def test_shots_show_every_tool_and_neither_they_nor_training_hold_a_scored_episode():
    assert {parse(line).tool for shot in shots() for line in solution(shot)} == {*TOOLS, "answer"}
    for tier in (2, 3):
        seen = ladder_preamble() + "".join(ladder_transcripts(tier, 250))
        assert not any(as_text(p, p.solution) in seen for p in problems(tier))

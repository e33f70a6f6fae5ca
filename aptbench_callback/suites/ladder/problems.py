"""A problem: how a family of tasks and a seed make one, and how an attempt at it is judged."""

import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from aptbench_callback.suites.ladder.world import SYLLABLES, TOOLS, Call, Cell, World, parse

_WORDS = [(first + second).capitalize() for first in SYLLABLES for second in SYLLABLES]
ANSWER, DONE = "answer", "done"
SPARE_STEPS = 3
_PEOPLE, _WORDS_A_SCENE = 6, 32

Use = Callable[..., str]  # takes a tool's name and arguments, and gives the result


@dataclass(frozen=True)
class Goal:
    """A task, its solver, and what is checked. The checks are never derived from the solver."""

    text: str
    solve: Callable[[Use], object]  # knows only what the text says, and what the tools tell it
    answer: str | None = None  # none where the task asks no question
    changes: dict[Cell, str] = field(default_factory=dict)
    messages: Sequence[tuple[str, str]] = ()
    forbids: Callable[[World, Call], bool] = lambda world, call: False


class Scene:
    """A fresh world. No word is drawn twice, so none can be right by coincidence."""

    def __init__(self, seed: str, branch: bool) -> None:
        self.random = random.Random(seed)
        self.branch = branch  # which way a task with a condition goes
        self._words = self.random.sample(_WORDS, _WORDS_A_SCENE)
        self.names = self.words(_PEOPLE)
        desks = self.random.sample(range(100, 1000), _PEOPLE)
        coins = self.random.sample(range(30, 90), _PEOPLE)
        people = {
            name: {
                "city": self.word(),
                "team": self.word(),
                "desk": str(desks[index]),
                "boss": self.names[(index + 1) % _PEOPLE],
                "coins": str(coins[index]),
            }
            for index, name in enumerate(self.names)
        }
        self.world = World(dict(sorted(people.items())))

    def word(self) -> str:
        return self._words.pop()

    def words(self, count: int) -> list[str]:
        return [self.word() for _ in range(count)]

    def field(self) -> str:
        return self.random.choice(["city", "team"])

    def file(self, text: object) -> str:
        name = f"{self.word()}.txt"
        self.world.files[name] = str(text)
        return name

    def value(self, name: str, field: str) -> str:
        return self.world.people[name][field]

    def coins(self, name: str) -> int:
        return int(self.value(name, "coins"))

    def put(self, name: str, field: str, value: object) -> None:
        self.world.people[name][field] = str(value)

    def team(self, members: Sequence[str]) -> str:
        team = self.word()
        for name in members:
            self.put(name, "team", team)
        return team

    def paid(self, payee: str, amounts: dict[str, int]) -> dict[Cell, str]:
        """The changes that these payments make."""
        after = {payer: self.coins(payer) - amount for payer, amount in amounts.items()}
        after[payee] = self.coins(payee) + sum(amounts.values())
        return {(name, "coins"): str(coins) for name, coins in after.items()}


Family = Callable[[Scene], Goal]


class Turn(NamedTuple):
    action: str
    result: str | None  # none where the action ended the episode


@dataclass(frozen=True)
class Problem:
    name: str  # its family and seed
    goal: Goal
    world: World  # as it starts
    solution: list[Turn]
    sources: set[Cell]  # what the solver looked at. Whoever has not, has guessed.
    budget: int  # of turns


def make_problem(family: Family, seed: int | str, branch: bool) -> Problem:
    name = f"{family.__name__}:{seed}"
    scene = Scene(name, branch)
    goal = family(scene)
    world, solution = deepcopy(scene.world), []

    def use(tool: str, *arguments: object) -> str:
        call = Call(tool, tuple(map(str, arguments)))
        solution.append(Turn(str(call), result := world.perform(call)))
        return result

    found = goal.solve(use)
    solution.append(Turn(str(Call(ANSWER, (str(found) if goal.answer else DONE,))), None))
    return Problem(name, goal, scene.world, solution, world.seen, len(solution) + SPARE_STEPS)


class Failure(StrEnum):
    UNREADABLE_CALL = auto()
    UNKNOWN_TOOL = auto()
    WRONG_ARGUMENT = auto()
    WRONG_ANSWER = auto()
    STOPPED_EARLY = auto()
    OUT_OF_STEPS = auto()
    BROKEN_CONSTRAINT = auto()


class Episode:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.turns: list[Turn] = []
        self.ended = False
        self.failure: Failure | None = None
        self._world = deepcopy(problem.world)
        self._calls: set[str] = set()

    def step(self, output: str) -> None:
        line, result = output.strip().partition("\n")[0].strip(), None
        if (call := parse(line)) is None:
            self.end(Failure.UNREADABLE_CALL)
        elif call.tool == ANSWER:
            self.end(self._judge(call))
        elif call.tool not in TOOLS:
            self.end(Failure.UNKNOWN_TOOL)
        elif self.problem.goal.forbids(self._world, call):
            self.end(Failure.BROKEN_CONSTRAINT)
        else:
            self._calls.add(str(call))
            result = self._world.perform(call)
        self.turns.append(Turn(line, result))
        if not self.ended and len(self.turns) == self.problem.budget:
            self.end(Failure.OUT_OF_STEPS)

    def end(self, failure: Failure | None) -> None:
        self.ended, self.failure = True, failure

    def _judge(self, answer: Call) -> Failure | None:
        """Any route counts: the solver's calls serve only to explain a failure."""
        goal, people, world = self.problem.goal, deepcopy(self.problem.world.people), self._world
        for (name, changed), value in goal.changes.items():
            people[name][changed] = value
        state_is_right = world.people == people and sorted(world.messages) == sorted(goal.messages)
        has_looked = self.problem.sources <= world.seen
        if state_is_right and has_looked:
            if goal.answer is None or " ".join(answer.arguments).split() == goal.answer.split():
                return None
            if answer.arguments != (DONE,):
                return Failure.WRONG_ANSWER
        needed = {turn.action for turn in self.problem.solution[:-1]}
        if self._calls - needed - {str(Call("get", cell)) for cell in self.problem.sources}:
            return Failure.WRONG_ARGUMENT
        if needed - self._calls or not has_looked:
            return Failure.STOPPED_EARLY
        # With the right calls and the wrong state, one of them was made twice.
        return Failure.WRONG_ANSWER if state_is_right else Failure.WRONG_ARGUMENT

"""How a family of tasks and a seed make a problem: a world, a goal, and its solution."""

import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from aptbench_callback.suites.ladder.world import SYLLABLES, Call, Cell, World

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

    @property
    def budget(self) -> int:
        return len(self.solution) + SPARE_STEPS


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
    return Problem(name, goal, scene.world, solution, world.seen)

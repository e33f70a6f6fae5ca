"""The six tiers, and the problem that a family and a seed make."""

from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

from aptbench_callback.suites.ladder.calls import Call
from aptbench_callback.suites.ladder.scene import Family, Goal, Scene
from aptbench_callback.suites.ladder.tier_4 import BRANCHES
from aptbench_callback.suites.ladder.tier_5 import RECOVERIES
from aptbench_callback.suites.ladder.tier_6 import PLANS
from aptbench_callback.suites.ladder.tiers_1_to_3 import CHAINS, NO_TOOL, ONE_CALL
from aptbench_callback.suites.ladder.world import Cell, World

ANSWER, DONE = "answer", "done"
SPARE_STEPS = 3


class Tier(NamedTuple):
    asks: str
    families: list[Family]


TIERS = {
    1: Tier("no tool", NO_TOOL),
    2: Tier("one call", ONE_CALL),
    3: Tier("a chain of two", CHAINS),
    4: Tier("a branch", BRANCHES),
    5: Tier("recovery", RECOVERIES),
    6: Tier("a long plan", PLANS),
}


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


def problem_at(tier: int, row: int, split: str = "test") -> Problem:
    """Rows take the families in turn, and the two ways of a branch in turn."""
    families = TIERS[tier].families
    seed, index = divmod(row, len(families))
    return make_problem(families[index], f"{split}-{seed}", branch=(seed + index) % 2 == 0)

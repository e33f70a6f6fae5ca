"""One attempt at a problem, and the checker that judges it."""

from copy import deepcopy
from enum import StrEnum, auto

from aptbench_callback.suites.ladder.problems import ANSWER, DONE, Problem, Turn
from aptbench_callback.suites.ladder.world import TOOLS, Call, parse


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
            self.end(None if self._is_solved(call) else self._diagnose(call))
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

    def _is_solved(self, answer: Call) -> bool:
        """Any route counts: the solver's calls serve only to explain a failure."""
        expected = self.problem.goal.answer
        right = expected is None or " ".join(answer.arguments).split() == expected.split()
        return right and self._work_is_done()

    def _work_is_done(self) -> bool:
        return self._state_is_right() and self.problem.sources <= self._world.seen

    def _state_is_right(self) -> bool:
        goal, people = self.problem.goal, deepcopy(self.problem.world.people)
        for (name, field), value in goal.changes.items():
            people[name][field] = value
        world = self._world
        return world.people == people and sorted(world.messages) == sorted(goal.messages)

    def _diagnose(self, answer: Call) -> Failure:
        if self._work_is_done() and answer.arguments != (DONE,):
            return Failure.WRONG_ANSWER
        needed = {turn.action for turn in self.problem.solution[:-1]}
        if self._calls - needed - {str(Call("get", cell)) for cell in self.problem.sources}:
            return Failure.WRONG_ARGUMENT
        if needed - self._calls or not self.problem.sources <= self._world.seen:
            return Failure.STOPPED_EARLY
        # With the right calls and the wrong state, one of them was made twice.
        return Failure.WRONG_ANSWER if self._state_is_right() else Failure.WRONG_ARGUMENT

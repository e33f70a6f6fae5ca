"""The places in a run where a question can be asked, and the right answer at each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from aptbench_callback.audit.fairness import creates_file, shows
from aptbench_callback.builder import templates
from aptbench_callback.builder.paths import is_test, paths_in, same_file
from aptbench_callback.builder.templates import TaskTemplate
from aptbench_callback.trajectories.trajectory import Step, Trajectory, is_sound, writes_file

STEP_WIDTH = 300  # characters of a step in an option
_SHORTEST_PLAN, _LONGEST_PLAN = 3, 6
_STATED_ANSWER = re.compile(
    r"<answer>\s*(.+?)\s*</answer>|\\boxed\{([^{}]+)\}"
    r"|(?im:(?:\bfinal answer|^\W*answer)\W*?:[ *]*(.+)$)",
)
_IN_PROSE = re.compile(r"(?im)(?:^|[.,] )the (?:final )?answer is:?[ *]*(.+)$")
_NO_ANSWER = {"done", "ok", "success", "finished", "completed", "complete", "passed"}


@dataclass(frozen=True, slots=True)
class Decision:
    template: TaskTemplate
    run: Trajectory
    position: int  # of the step that was decided on
    shown: int  # the question shows this many steps, and never more than came before
    gold: tuple[str, ...]  # a step, a path or an answer; or the steps of a plan

    @property
    def key(self) -> str:
        return f"{self.template.name}:{self.run.key}:{self.position}"


def decisions(run: Trajectory) -> Iterator[Decision]:
    for position, step in enumerate(run.steps):
        before = run.steps[position - 1] if position else None
        # After a complaint about its format, the agent only says the same thing again.
        if not is_sound(step) or step.batched or (before and not before.action):
            continue
        if fits_one_line(step.action):
            recovers = before and before.failed and not step.failed and before.action != step.action
            choice = templates.RECOVERY if recovers else templates.NEXT_STEP
            for template in (templates.NEXT_ACTION, choice):
                yield Decision(template, run, position, position, (step.action,))
        if not run.continued and (plan := _plan(run.steps[position:])):
            yield Decision(templates.PLAN, run, position, position, plan)
    yield from _file_decision(run)
    if answer := _final_answer(run):
        last = len(run.steps) - 1
        yield Decision(templates.FINAL_ANSWER, run, last, last, (answer,))


def fits_one_line(action: str) -> bool:
    """A step that an option would cut may differ from another only in what was cut."""
    return "\n" not in action and 0 < len(action) <= STEP_WIDTH and not action.startswith("#")


def _plan(rest: list[Step]) -> tuple[str, ...]:
    """All the calls that are left, if none fails and the user says nothing new between them."""
    rest = [step for step in rest if step.action]
    while rest and rest[-1].kind == "reply":
        rest.pop()
    if not _SHORTEST_PLAN <= len(rest) <= _LONGEST_PLAN or any(step.user for step in rest[:-1]):
        return ()
    plan = tuple(
        f"{first} …" if body and creates_file(first) else step.action
        for step in rest
        for first, _, body in [step.action.partition("\n")]
    )
    return plan if all(map(is_sound, rest)) and all(map(fits_one_line, plan)) else ()


def _file_decision(run: Trajectory) -> Iterator[Decision]:
    files = [file for file in run.changed_files if not is_test(file)] or run.changed_files
    if len(files) != 1:  # a second file would be a second right answer
        return
    for opened, step in enumerate(run.steps):
        if step.kind == "call" and any(same_file(files[0], p) for p in paths_in(step.action)):
            edits = (n for n in range(opened, len(run.steps)) if writes_file(run.steps[n].action))
            # The steps that open the file would give it away, so the question ends before them.
            shown = next((n for n in range(opened, 0, -1) if not run.steps[n].batched), 0)
            yield Decision(templates.FILE_TO_CHANGE, run, next(edits, opened), shown, (files[0],))
            return


def _final_answer(run: Trajectory) -> str:
    """One that the agent marked as its answer, or that a tool's output bears out."""
    stated = [found[found.lastindex or 0] for found in _STATED_ANSWER.finditer(run.closing)]
    said = (stated or _IN_PROSE.findall(run.closing) or [run.closing])[-1]
    answer = said.strip(" *`").rstrip(".!").strip(" *`")
    if len(run.steps) < 2 or answer.lower() in {"", *_NO_ANSWER} or "\n" in answer or "]" in answer:
        return ""
    return answer if stated or is_observed(answer, run) else ""


def is_observed(answer: str, run: Trajectory) -> bool:
    return any(shows(step.observation, answer) for step in run.steps[:-1])

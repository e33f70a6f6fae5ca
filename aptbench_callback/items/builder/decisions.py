"""The places in a run where a question can be asked, and the right answer at each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from aptbench_callback.items.builder import forms
from aptbench_callback.items.builder.forms import Form
from aptbench_callback.items.builder.paths import paths_in, same_file
from aptbench_callback.items.builder.text import one_line
from aptbench_callback.items.trajectories.trajectory import (
    Step,
    Trajectory,
    is_sound,
    only_looks,
    writes_file,
)

STEP_WIDTH = 100  # characters of a step in an option
SHORTEST_PLAN, LONGEST_PLAN = 3, 8
_STATED_ANSWER = re.compile(
    r"<answer>\s*(.+?)\s*</answer>|\\boxed\{([^{}]+)\}"
    r"|(?im:(?:\bfinal answer|^\W*answer)\W*?:[ *]*(.+)$)",
)
_IN_PROSE = re.compile(r"(?im)(?:^|[.,] )the (?:final )?answer is:?[ *]*(.+)$")
_NO_ANSWER = {"done", "ok", "success", "finished", "completed", "complete", "passed"}


@dataclass(frozen=True, slots=True)
class Decision:
    form: Form
    run: Trajectory
    position: int  # of the step that was decided on
    shown: int  # the question shows this many steps, and never more than came before
    answer: str = ""  # where the gold is not made of the run's steps

    @property
    def key(self) -> str:
        return f"{self.form.name}:{self.run.key}:{self.position}:{self.answer}"


def decisions(run: Trajectory) -> Iterator[Decision]:
    remaining = sum(map(is_sound, run.steps))
    total = remaining
    for position, step in enumerate(run.steps):
        if is_sound(step) and not step.batched:
            yield Decision(forms.NEXT_ACTION, run, position, position)
            recovers = position > 0 and _recovers(run.steps[position - 1], step)
            yield Decision(forms.RECOVERY if recovers else forms.NEXT_STEP, run, position, position)
            plannable = remaining == total or remaining <= LONGEST_PLAN
            if plannable and remaining >= SHORTEST_PLAN and not run.continued:
                yield Decision(forms.PLAN, run, position, position)
        remaining -= is_sound(step)
    yield from _file_decisions(run)
    if answer := _final_answer(run):
        yield Decision(forms.FINAL_ANSWER, run, len(run.steps) - 1, len(run.steps) - 1, answer)


def summary(step: Step) -> str:
    return one_line(step.action, STEP_WIDTH)


def plan(decision: Decision, longest: int) -> tuple[str, ...]:
    """The rest of the run. Of a long one: its ends, its changes, and what followed them."""
    steps = [step for step in decision.run.steps[decision.position :] if is_sound(step)]

    def importance(index: int) -> tuple[int, int]:
        action, changed = steps[index].action, decision.run.changed_files
        if index in (0, len(steps) - 1):
            return 5, index
        if writes_file(action):
            if not (paths := paths_in(action[:STEP_WIDTH].partition("\n")[0])):
                return 4, index  # an edit of the open file; the last ones are likeliest the fix
            return 4 if any(same_file(a, b) for a in paths for b in changed) else 2, -index
        if only_looks(action):
            return 3 * writes_file(steps[index + 1].action), -index
        return 3 if writes_file(steps[index - 1].action) else 1, -index

    kept = sorted(sorted(range(len(steps)), key=importance)[-longest:])
    return tuple(summary(steps[index]) for index in kept)


def _recovers(before: Step, step: Step) -> bool:
    return bool(before.failed) and not step.failed and before.action != step.action


def _file_decisions(run: Trajectory) -> Iterator[Decision]:
    if not run.changed_files:
        return
    named = [paths_in(step.action) if step.kind == "call" else [] for step in run.steps]
    for file in run.changed_files:
        # The steps that open the file would give it away, so the question ends before them.
        opened = next(
            (n for n, own in enumerate(named) if any(same_file(file, p) for p in own)), None
        )
        if opened is None:
            continue
        edits = (n for n in range(opened, len(named)) if writes_file(run.steps[n].action))
        position = next(edits, opened)
        while opened and run.steps[opened].batched:
            opened -= 1
        yield Decision(forms.FILE_TO_CHANGE, run, position, opened, file)
        return  # a second file would be a second right answer to much the same question


def _final_answer(run: Trajectory) -> str:
    """One that the agent marked as its answer, or that a tool's output bears out."""
    stated = [found[found.lastindex or 0] for found in _STATED_ANSWER.finditer(run.closing)]
    said = (stated or _IN_PROSE.findall(run.closing) or [run.closing])[-1]
    answer = said.strip(" *`").rstrip(".!").strip(" *`")
    if len(run.steps) < 2 or answer.lower() in {"", *_NO_ANSWER} or "\n" in answer or "]" in answer:
        return ""
    return answer if stated or is_observed(answer, run) else ""


def is_observed(answer: str, run: Trajectory) -> bool:
    whole = re.compile(rf"(?<![A-Za-z0-9]){re.escape(answer)}(?![A-Za-z0-9])")
    return any(whole.search(step.observation) for step in run.steps[:-1])

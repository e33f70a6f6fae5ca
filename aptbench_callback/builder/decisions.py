"""What can be asked of a run: each task's template, the places to ask, and the right answers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from aptbench_callback.audit.fairness import creates_file, shows
from aptbench_callback.items.tasks import PLACEHOLDER, Ability, AnswerKind, Task
from aptbench_callback.suites.aptbench.answers import TERMINATORS
from aptbench_callback.trajectories.trajectory import Step, Trajectory, is_sound, writes_file

_FIELDS = {"TASK": "query"} | {n.upper(): n for n in ("steps", "tools", "intent", "choices")}
_CONTEXT = "Task: $TASK$\nSteps so far:\n$STEPS$"
_NEW_TOKENS = {"letter": 10, "command": 80, "phrase": 48}
_PATH = re.compile(
    r"(?<![\w./:@-])(?:\.{0,2}/)?((?:[\w.-]+/)*[\w-]+(?:\.[\w-]+)*\.[A-Za-z]\w{0,4})\b"
)
_PATCHED = re.compile(r"(?m)^diff --git a/(\S+) b/\S+\n(?!new file)")
_WORKSPACE = re.compile(r"^(?:testbed|workspace|app|repo|[\w.-]+__[\w.-]+|[ab])/")
STEP_WIDTH = 300  # characters of a step in an option
_SHORTEST_PLAN, _LONGEST_PLAN = 3, 6
_STATED_ANSWER = re.compile(
    r"<answer>\s*(.+?)\s*</answer>|\\boxed\{([^{}]+)\}"
    r"|(?im:(?:\bfinal answer|^\W*answer)\W*?:[ *]*(.+)$)",
)
_IN_PROSE = re.compile(r"(?im)(?:^|[.,] )the (?:final )?answer is:?[ *]*(.+)$")
_NO_ANSWER = {"done", "ok", "success", "finished", "completed", "complete", "passed"}


class TaskTemplate:
    def __init__(self, name: str, ability: Ability, answer: AnswerKind, request: str, ending: str):
        self.name, self.ability, self.answer = name, ability, answer
        self.request = request  # the first line of each shot, and of the query
        self.query = f"{request}\n{_CONTEXT}\n{ending}"
        self.new_tokens = _NEW_TOKENS[answer]
        self.task = Task(
            name=f"agent/{name}",
            ability=ability,
            domain="agent",
            answer=answer,
            template=f"{name}.txt",
            rows=f"{name}.jsonl",
            fields={blank: _FIELDS[blank] for blank in PLACEHOLDER.findall(self.query)},
            new_tokens=self.new_tokens,
        )

    def prompt(self, fields: dict[str, str]) -> str:
        return PLACEHOLDER.sub(lambda found: fields.get(_FIELDS[found[1]], ""), self.query)

    def shot(self, fields: dict[str, str]) -> str:
        answered = self.prompt(fields) + fields["answer"] + TERMINATORS[self.answer]
        # A line that starts as the first one does would be read as the start of another shot.
        return answered.replace(f"\n{self.request}", f"\n {self.request}").rstrip("\n") + "\n\n"


def _choice(name: str, ability: Ability, request: str, chosen: str) -> TaskTemplate:
    return TaskTemplate(name, ability, "letter", request, f"Options: $CHOICES$\nThe {chosen} is (")


NEXT_ACTION = TaskTemplate(
    "next_action",
    "action",
    "command",
    "Write the agent's next command or call, in one of the forms that are listed.",
    "Forms:\n$TOOLS$\nIntent: $INTENT$\nNext action:\n",
)
NEXT_STEP = _choice("next_step", "planning", "Choose the agent's best next step.", "best next step")
PLAN = _choice(
    "plan", "planning", "Choose the plan that takes the agent to the end of its task.", "best plan"
)
FILE_TO_CHANGE = _choice(
    "file_to_change", "atomic", "Choose the file that the agent must change.", "file to change"
)
RECOVERY = _choice(
    "recovery",
    "atomic",
    "The agent's last step failed. Choose its best next step.",
    "best next step",
)
FINAL_ANSWER = TaskTemplate(
    "final_answer", "atomic", "phrase", "Give the agent's final answer, briefly.", "The answer is ["
)
TEMPLATES = (NEXT_STEP, PLAN, NEXT_ACTION, FILE_TO_CHANGE, RECOVERY, FINAL_ANSWER)


def paths_in(text: str) -> list[str]:
    """Without the sandbox's own folder, so that a file has one name."""
    found = _PATH.findall(text.replace("/./", "/"))
    return list(dict.fromkeys(_WORKSPACE.sub("", _WORKSPACE.sub("", path)) for path in found))


def same_file(first: str, second: str) -> bool:
    return f"/{first}".endswith(f"/{second}") or f"/{second}".endswith(f"/{first}")


def is_test(path: str) -> bool:
    return bool(re.search(r"(?i)(?<![a-z])(?:tests?|spec)(?![a-z])", path))


def changed_files(run: Trajectory) -> list[str]:
    """Those that were there before the run. Its patch knows best; else its edits name them."""
    if "diff --git " in run.patch:
        return [path for name in _PATCHED.findall(run.patch) for path in paths_in(name)]
    changed: list[str] = []
    named: list[str] = []
    created: list[str] = []
    for step in run.steps:
        paths = paths_in(" ".join(step.action.split("\n")[:2])[:300])
        if paths and is_sound(step) and writes_file(step.action):
            path = paths[-1] if "sed " in step.action[:100] else paths[0]
            if creates_file(step.action) and not any(same_file(path, n) for n in named):
                created.append(path)
            elif not any(same_file(path, other) for other in created + changed):
                changed.append(path)
        named += paths
    return changed


class Decision(NamedTuple):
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
            choice = RECOVERY if recovers else NEXT_STEP
            for template in (NEXT_ACTION, choice):
                yield Decision(template, run, position, position, (step.action,))
        if not run.continued and (plan := _plan(run.steps[position:])):
            yield Decision(PLAN, run, position, position, plan)
    yield from _file_decision(run)
    if answer := _final_answer(run):
        last = len(run.steps) - 1
        yield Decision(FINAL_ANSWER, run, last, last, (answer,))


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
            yield Decision(FILE_TO_CHANGE, run, next(edits, opened), shown, (files[0],))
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

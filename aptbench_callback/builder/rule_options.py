"""Wrong options by seeded rules, which need no model.

A step is not wrong just because the agent chose another. So each rule makes one that the
question shows to be wrong: it was just taken, is about something else, or lacks what it needs.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import PurePosixPath
from random import Random

from aptbench_callback.audit.arguments import ID, Argument, arguments, tool_of, values
from aptbench_callback.audit.fairness import creates_file, free_text, mentions, shows
from aptbench_callback.builder import decisions
from aptbench_callback.builder.decisions import fits_one_line, is_test, paths_in, same_file
from aptbench_callback.builder.options import MOST_WRONG, Drawn, Error, Option, grow
from aptbench_callback.builder.questions import Question, just_taken
from aptbench_callback.builder.secrets import REDACTED
from aptbench_callback.trajectories.trajectory import Trajectory, is_sound, only_looks

_DRAWS = 6  # sets of options for each question, among which `Balancer` chooses
_TRIES = 8
_OTHER_RUNS = 8
_FAR = 100  # lines


class RuleGenerator:
    name, is_costly = "rules", False

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def propose(self, questions: Sequence[Question], others: Sequence[Trajectory]) -> list[Drawn]:
        return [self._draws(question, others) for question in questions]

    def _draws(self, question: Question, others: Sequence[Trajectory]) -> Drawn:
        decision, rng = question.decision, Random(f"{self._seed}:{question.decision.key}")
        if decision.template is decisions.FILE_TO_CHANGE:
            files = _other_files(question)
            return [rng.sample(files, min(len(files), MOST_WRONG)) for _ in range(_DRAWS)]
        sampled = rng.sample(others, min(len(others), _OTHER_RUNS))
        errors = _Errors(question, [r for r in sampled if r.cluster != decision.run.cluster], rng)
        degrade = errors.in_plan if decision.template is decisions.PLAN else errors.in_step
        drawn = [grow(question.gold, degrade, rng, _TRIES) for _ in range(2 * _DRAWS)]
        is_hard = cache(question.is_hard)
        drawn.sort(key=lambda wrong: -sum(map(is_hard, wrong)))
        return drawn[:_DRAWS] if any(map(is_hard, drawn[0])) else "matching words finds its gold"


class _Errors:
    def __init__(self, question: Question, others: Sequence[Trajectory], rng: Random) -> None:
        run, position = question.decision.run, question.decision.position
        self._question, self._rng = question, rng
        self._whole_run = "\n".join(
            [run.task, *(f"{s.thought}\n{s.action}\n{s.observation}\n{s.user}" for s in run.steps)]
        )
        elsewhere = [call for other in others for call in _calls(other)]
        elsewhere = rng.sample(elsewhere, min(len(elsewhere), 40))
        self._foreign = [a for c in elsewhere for a in values(c) if a.value not in self._whole_run]
        unknown = {a for a in self._foreign if _is_distinctive(a)}
        self._steps: dict[Error, list[str]] = {
            "repeated": [
                step
                for step in just_taken(question.decision)
                if fits_one_line(step) and REDACTED not in step and mentions(question.text, step)
            ],
            "irrelevant": [
                c for c in elsewhere if unknown.intersection(values(c)) and not creates_file(c)
            ],
            "wrong_tool": _wrong_tools(question, [*_calls(run), *elsewhere]),
        }
        # What the agent is done with: it is not in the last step, nor in any but a clean-up later.
        later = [step.action for step in run.steps[position + 1 :] if step.action[:3] != "rm "]
        in_use = "\n".join([question.latest, *question.gold.steps, *later])
        known = [a for call in _calls(run) for a in values(call)]
        known += [Argument("path", path, 0) for path in paths_in(question.text)[:40]]
        self._finished = [
            a
            for a in known
            if shows(question.text, a.value) and PurePosixPath(a.value).name not in in_use
        ]
        self._real = {*_calls(run), *elsewhere}
        self._ids = list(dict.fromkeys(ID.findall(question.text)))

    def in_step(self, parent: Option) -> Option | None:
        """A real step from elsewhere, or the parent with a wrong argument: the gold has such
        a twin no more often than any other step."""
        kinds = [kind for kind, steps in self._steps.items() if steps]
        if kinds and self._rng.random() < 0.5:
            kind = self._rng.choice(kinds)
            return Option((self._rng.choice(self._steps[kind]),), (kind,))
        if step := self._change_argument(parent.steps[0], is_gold=not parent.errors):
            return Option((step,), tuple(dict.fromkeys((*parent.errors, "wrong_argument"))))
        return None

    def in_plan(self, parent: Option) -> Option | None:
        kinds: list[Error] = ["dropped", "reordered", "wrong_argument", "irrelevant"]
        kind, steps = self._rng.choice(kinds), list(parent.steps)
        # The last step stays: a plan that does not end in `submit` is wrong at a glance.
        index = self._rng.randrange(len(steps) - 1)
        step, touched = steps[index], {steps[index]}
        needing = [n for n in range(index + 1, len(steps) - 1) if self._needs(steps[n], step)]
        if kind == "dropped" and needing and creates_file(step):
            del steps[index]
        elif kind == "reordered" and needing:
            steps[index], steps[needing[0]] = steps[needing[0]], step
        elif kind == "wrong_argument" and (wrong := self._change_argument(step, is_gold=False)):
            steps[index] = wrong
        elif kind == "irrelevant" and self._steps[kind]:  # before the step, or in its place
            steps[index : index + self._rng.randrange(2)] = [self._rng.choice(self._steps[kind])]
        else:
            return None
        touched.add(steps[index])
        if touched & parent.touched:
            return None
        errors = tuple(dict.fromkeys((*parent.errors, kind)))
        return Option(tuple(steps), errors, parent.touched | touched)

    def _needs(self, later: str, earlier: str) -> bool:
        """Whether one step uses a new file that the other makes, or removes one that it uses."""
        shared = set(paths_in(later)) & set(paths_in(earlier))
        decision = self._question.decision
        before = "\n".join(step.action for step in decision.run.steps[: decision.position])
        is_new = creates_file(earlier) and any(path not in before for path in shared)
        return is_new or bool(shared and later.startswith("rm "))

    def _change_argument(self, step: str, *, is_gold: bool) -> str | None:
        own = arguments(step)
        # A new file could as well have another name, and `head -n 20` is as good as `-n 10`.
        changeable = [a for a in own if a.kind not in ("word", "number") or a.name]
        if is_gold and not changeable:
            changeable = [a for a in own if a.kind == "word"][-1:]
        if not changeable or creates_file(step):
            return None
        argument = self._rng.choice(changeable)
        # The question leaves no doubt about this argument. Lines belong to one file.
        cues = [argument, *(a for a in own if a.kind == "lines" and argument.kind == "path")]
        is_settled = is_gold and any(map(self._question.points_to, cues))
        if argument.kind in ("lines", "number"):
            value = self._other_numbers(argument) if is_settled else None
        else:
            value = self._other_value(argument, is_settled, step in self._real)
        return argument.replace_in(step, value) if value else None

    def _other_value(self, argument: Argument, is_settled: bool, is_real: bool) -> str | None:
        """Values that the question shows come first, or matching words would find the gold."""

        def alike(pool: Sequence[Argument]) -> list[str]:
            same = (a for a in pool if (a.kind, a.name) == (argument.kind, argument.name))
            return [a.value for a in same if _spelling(a) == _spelling(argument)]

        shown = alike(self._finished) if is_settled else []
        # A user's id for an order's. Not back again, which could give another good order's id.
        if is_real and argument.name and ID.fullmatch(argument.value):
            shown += [id_ for id_ in self._ids if id_.isupper() != argument.value.isupper()]
        if shown and self._rng.random() < 0.7:
            return self._rng.choice(shown)
        if foreign := alike(self._foreign):
            return self._rng.choice(foreign)
        return self._made_up(argument.value)

    def _made_up(self, value: str) -> str | None:
        """For a run that has no others beside it: one word or digit changed, to name nothing."""
        parts = list(re.finditer(r"[a-z]{3,}|\d", value.removesuffix(PurePosixPath(value).suffix)))
        if not parts:
            return None
        part = parts[-1]
        words = re.findall(r"\b[a-z]{4,}\b", self._question.fields["query"])
        pool = words if part[0].isalpha() else "0123456789"
        made = value[: part.start()] + self._rng.choice(pool or "x") + value[part.end() :]
        is_new = made not in (self._question.latest if made in words else self._whole_run)
        return made if is_new else None

    def _other_numbers(self, argument: Argument) -> str | None:
        numbers = [int(number) for number in re.findall(r"\d+", argument.value)]
        gap, avoided = 1, numbers
        if argument.kind == "lines":
            gap = _FAR + abs(numbers[1] - numbers[0])
            avoided = numbers + self._question.line_numbers
        start = self._rng.randint(1, 2 * numbers[0] + 3 * gap)
        if "." in argument.value or any(abs(start - number) < gap for number in avoided):
            return None
        return re.sub(r"\d+", lambda old: str(int(old[0]) + start - numbers[0]), argument.value)


def _calls(run: Trajectory) -> list[str]:
    calls = dict.fromkeys(step.action for step in run.steps if is_sound(step))
    return [c for c in calls if fits_one_line(c) and REDACTED not in c and not free_text(c)]


def _is_distinctive(argument: Argument) -> bool:
    """Unlike `setup.py` or `verify_fix.py`, which any run could have use for."""
    if argument.kind == "path":
        return "/" in argument.value.strip("./")
    return len(argument.value) >= 12 or bool(ID.fullmatch(argument.value))


def _spelling(argument: Argument) -> tuple[bool, str]:
    """Values that agree in this can stand in for each other without looking out of place."""
    if argument.kind == "path":
        return "/" in argument.value, PurePosixPath(argument.value).suffix
    return " " in argument.value, "".join(sorted(set(argument.value) & set("\"'\\|;,*")))


def _wrong_tools(question: Question, calls: Sequence[str]) -> list[str]:
    """The gold's file, given to a tool that reads what was just written, or that runs or removes
    source which the agent only reads. Without these, the last step's words point to the gold."""
    gold, decision = question.gold.text, question.decision
    if len(paths := [a.value for a in values(gold) if a.kind == "path"]) != 1:
        return []
    [path], steps = paths, decision.run.steps
    last = steps[decision.position - 1].action.partition("\n")[0] if decision.position else ""
    is_new = creates_file(last) and shows(last, path)
    is_source = "/" in path and PurePosixPath(path).suffix and not is_test(path)
    was_made = any(creates_file(step.action) and path in step.action[:100] for step in steps)
    if not (is_source and not was_made if only_looks(gold) else is_new):
        return []
    by_tool = {
        tool_of(call): own[0].replace_in(call, path)
        for call in calls
        for own in [arguments(call)]
        if [a.kind for a in own] == ["path"] and only_looks(call) != only_looks(gold)
    }
    return list(by_tool.values())


def _other_files(question: Question) -> list[Option]:
    """Files like the gold that the question shows. One that the task names, or that the agent
    opened, might have served as well."""
    gold, run = question.gold.text, question.decision.run
    opened = [*run.changed_files, *(path for step in run.steps for path in paths_in(step.action))]

    def kind(path: str) -> tuple[str, str, bool]:
        top, slash, _ = path.partition("/")
        return PurePosixPath(path).suffix, top if slash else "", is_test(path)

    return [
        Option((path,), ("wrong_argument",))
        for path in paths_in(question.text)
        if kind(path) == kind(gold) and not mentions(run.task, PurePosixPath(path).name)
        if not any(same_file(path, other) for other in opened)
    ]

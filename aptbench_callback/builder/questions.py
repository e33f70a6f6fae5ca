"""Writes a decision as a question within the token budget, and refuses an unfair one."""

import re
from collections.abc import Sequence

from aptbench_callback.audit.arguments import (
    ID,
    Argument,
    arguments,
    form_of,
    is_call,
    tool_of,
    values,
)
from aptbench_callback.audit.fairness import creates_file, free_text, mentions, shows, unseen_value
from aptbench_callback.builder import decisions
from aptbench_callback.builder.decisions import Decision, fits_one_line, is_observed, paths_in
from aptbench_callback.builder.options import MOST_WRONG, Option
from aptbench_callback.builder.secrets import REDACTED
from aptbench_callback.trajectories.text import CountTokens, shorten
from aptbench_callback.trajectories.trajectory import Step, is_sound, only_looks, writes_file

LEAKED = "the question would hold its answer"
TOO_LONG = "it does not fit --max-tokens"
_UNSEEN = "its answer holds a value that the question does not show"
_UNDETERMINED = "the question does not point to one answer"
_SLACK = 16  # a BOS, and tokens that merge otherwise where two texts meet
_LEAST_CONTEXT = 48
_BRIEF = 240  # characters of an action or a result that is not the latest
_CONCLUSION = 200  # characters at the end of a thought, where it says what comes next
_MOST_FORMS = 6
_LINE_NUMBER = re.compile(r"(?m)(?:^ *|\w:|\bline )(\d+)(?:[:,\t-]|$)")
_NEAR = 20  # lines


class LeftOut(Exception):
    """A decision gives no item. The message says why."""


class Question:
    def __init__(self, decision: Decision, fields: dict[str, str], room: int, latest: str) -> None:
        self.decision, self.gold = decision, Option(decision.gold)
        self.fields = fields  # all but the options and the answer
        self.text = "\n".join(fields.values())
        self.room = room  # tokens left for the options
        self.latest = latest  # what the last step brought, as it is shown; or else the task
        self.line_numbers = [int(n) for n in _LINE_NUMBER.findall(latest) if len(n) < 9]

    def is_hard(self, option: Option) -> bool:
        """Like the gold, it is no repeat, and all its values are in the question."""
        unseen = unseen_value(self.text, option.steps[:-1] or option.steps)
        return not unseen and option.errors != ("repeated",)

    def points_to(self, argument: Argument) -> bool:
        """Whether the last step names this value, or a line in or just before this range."""
        if argument.kind != "lines":
            return shows(self.latest, argument.value)
        first, last = map(int, re.findall(r"\d+", argument.value))
        return any(first - _NEAR <= number <= last for number in self.line_numbers)


class QuestionWriter:
    def __init__(self, count: CountTokens, max_tokens: int) -> None:
        self.count, self._max_tokens = count, max_tokens

    def write(self, decision: Decision) -> Question:
        template, run, gold = decision.template, decision.run, Option(decision.gold).text
        steps = run.steps[: decision.shown]
        if REDACTED in gold:
            raise LeftOut("its answer held a secret")
        if template.answer != "letter" and self.count(gold) + 2 > template.new_tokens:
            raise LeftOut("its answer is too long to match exactly")
        room = self._max_tokens - _SLACK - template.new_tokens - self.count(template.prompt({}))
        extra = {}
        if template is decisions.NEXT_ACTION:
            thought = " ".join(run.steps[decision.position].thought.split())
            _require_predictable(decision, thought[-_CONCLUSION:])  # first, as it is quick
            extra["tools"] = _forms(decision)
            extra["intent"] = self._fit(thought or "(not stated)", room // 3)
        for_options = 0
        if template.answer == "letter":
            each = max(self.count(gold), 32) * 5 // 4 + 4
            for_options = min((MOST_WRONG + 1) * each, room * 2 // 3)
        context = room - for_options - sum(map(self.count, extra.values()))
        if context < _LEAST_CONTEXT:
            raise LeftOut(TOO_LONG)
        task = self._fit(run.task, context // 2 if steps else context - 16)
        history = self._history(steps, context - self.count(task))
        fields = {"query": task, "steps": "\n".join(history) or "(none)", **extra}
        latest = history[-1] if history else task
        if steps and not (steps[-1].failed or writes_file(steps[-1].action)):
            latest = latest.split("\nResult: ", 1)[-1]  # the file being read is nothing new
        question = Question(decision, fields, self.room_after(decision, fields), latest)
        if question.room < 0:
            raise LeftOut(TOO_LONG)
        _require_fair(question)
        return question

    def room_after(self, decision: Decision, fields: dict[str, str]) -> int:
        prompt = decision.template.prompt(fields)
        return self._max_tokens - _SLACK // 4 - decision.template.new_tokens - self.count(prompt)

    def _history(self, steps: Sequence[Step], room: int) -> list[str]:
        """The latest steps that fit, and the last of them at most length."""
        blocks: list[str] = []
        brief = max(_BRIEF, room // max(1, len(steps)))
        room -= 16  # for the line that counts the others
        for number in range(len(steps), 0, -1):
            if not (step := steps[number - 1]).action:
                continue
            if blocks:
                block = _block(number, step, _BRIEF, shorten(step.observation, brief))
            else:
                share = room if number == 1 else room * 2 // 3
                width = max(_BRIEF, share)
                left = share - self.count(_block(number, step, width, "")) - 4
                block = _block(number, step, width, self._fit(step.observation, left))
            room -= self.count(block) + 1
            if room < 0:
                if not blocks:
                    raise LeftOut(TOO_LONG)
                blocks.append(f"[… steps 1 to {number} left out …]")
                break
            blocks.append(block)
        return blocks[::-1]

    def _fit(self, text: str, tokens: int) -> str:
        short, characters = text, len(text)
        while characters and (needed := self.count(short)) > tokens:
            characters = max(0, int(characters * 0.95 * tokens / max(1, needed)))
            short = shorten(text, characters)
        return short


def _block(number: int, step: Step, width: int, observation: str) -> str:
    action = shorten(step.action, width)
    user = f"\nUser: {shorten(step.user, width)}" if step.user else ""
    if step.kind == "reply":
        return f"Step {number}, a reply: {' '.join(action.split())}{user}"
    result = "Result (an error)" if step.failed else "Result"
    return f"Step {number}: {action}\n{result}: {observation or '(no output)'}{user}"


def _forms(decision: Decision) -> str:
    """How this agent writes its tools, so that flags and names need no guessing."""
    actions = [s.action for s in decision.run.steps if is_sound(s) and fits_one_line(s.action)]
    # A command with a range or a count is another way to do what a plain one does.
    usable = [a for a in actions if is_call(a) or 0 < len(values(a)) == len(arguments(a)) <= 2]
    by_use: dict[object, str] = {}
    for action in (decision.gold[0], *usable):
        # `python FILE` and `pytest FILE` could both be meant, so only one of them is listed.
        use = only_looks(action), tuple(argument.kind for argument in values(action))
        by_use.setdefault(tool_of(action) if is_call(action) else use, form_of(action))
    by_tool = {tool_of(form): form for form in reversed(list(by_use.values())[:_MOST_FORMS])}
    return "\n".join(sorted(by_tool.values()))


def _require_predictable(decision: Decision, intent: str) -> None:
    """For an exact match, each value must follow from the intent, the user or the last step."""
    [gold], run, position = decision.gold, decision.run, decision.position
    if ";" in gold or gold.count("&&") > gold.startswith("cd "):
        raise LeftOut("its answer is not one command")
    if free_text(gold):
        raise LeftOut("its answer needs free text word for word")
    last = run.steps[position - 1] if position else Step("", user=run.task)
    request = f"{last.action}\n{last.user}" if last.user else ""
    # The file that the last step wrote, or the only one that it found.
    source = last.action.partition("\n")[0] if creates_file(last.action) else last.observation
    at_hand = source if len(paths_in(source)) == 1 and intent else ""
    blanks = [argument for argument in arguments(gold) if argument.kind != "word"]
    stated = [
        a
        for a in blanks
        if shows(intent, a.value)
        or (is_call(gold) and (_singles_out(last.user, a.value) or _singles_out(request, a.value)))
        or (a.kind == "path" and shows(at_hand, a.value))
    ]
    carried = [a for a in blanks if _last_used(run.steps[:position], a) == {a.value}]
    in_any_order = not is_call(gold) and len({a.kind for a in blanks}) < len(blanks)
    hedges = not is_call(gold) and bool(re.search(r"\bor\b", intent))
    if not stated or {*blanks} - {*stated, *carried} or in_any_order or hedges:
        raise LeftOut(_UNDETERMINED)
    # Nothing says in which order to make several changes that the user asked for together.
    changes = [s.kind == "call" and not only_looks(s.action) for s in run.steps[position:][:2]]
    if is_call(gold) and not intent and changes == [True, True]:
        raise LeftOut(_UNDETERMINED)
    # Another look-up that the same words ask for could as well come first.
    asked_for = [
        step
        for step in run.steps[position + 1 :]
        if only_looks(step.action) and step.action != gold and values(step.action)
        if not unseen_value(f"{intent}\n{request}", [step.action])
    ]
    if asked_for and only_looks(gold):
        raise LeftOut(_UNDETERMINED)


def _singles_out(text: str, value: str) -> bool:
    """Whether the text names the value, and if that is an id, no other one like it."""
    alike = {i for i in ID.findall(text) if (len(i), i.isupper()) == (len(value), value.isupper())}
    return shows(text, value) and not (ID.fullmatch(value) and alike - {value})


def _last_used(steps: Sequence[Step], like: Argument) -> set[str]:
    """The values of this kind in the latest call that had any: the file or record in use."""
    for step in reversed(steps):
        used = arguments(step.action.partition("\n")[0]) if step.kind == "call" else ()
        if found := {a.value for a in used if (a.kind, a.name) == (like.kind, like.name)}:
            return found if like.kind == "path" or like.name else set()
    return set()


def _require_fair(question: Question) -> None:
    decision, template, gold = question.decision, question.decision.template, question.gold.text
    if template is decisions.FINAL_ANSWER:
        replies = [s.action for s in decision.run.steps[: decision.shown] if s.kind == "reply"]
        if mentions("\n".join([question.fields["query"], *replies]), gold):
            raise LeftOut(LEAKED)
        if is_observed(gold, decision.run) and gold not in question.fields["steps"]:
            raise LeftOut(_UNSEEN)
    elif template is decisions.FILE_TO_CHANGE:
        if not shows(question.text, gold):
            raise LeftOut(_UNSEEN)
    # Every plan ends with the same step, which is often the scaffold's word for "submit".
    elif unseen_value(question.text, decision.gold[:-1] or decision.gold):
        raise LeftOut(_UNSEEN)
    elif template is decisions.NEXT_ACTION:
        if mentions(question.text, gold) or f"`{gold}`" in question.fields["intent"]:
            raise LeftOut(LEAKED)
    elif template is not decisions.PLAN:
        own = arguments(gold)
        words = [a for a in own if a.kind == "word"][-1:]
        ranges = [a for a in own if a.kind == "lines"]
        follows = any(map(question.points_to, ranges or values(gold) or words))
        if not follows or not all(map(question.points_to, ranges)):
            raise LeftOut(_UNDETERMINED)
        if gold in just_taken(decision):
            raise LeftOut("the agent repeated a step for nothing")


def just_taken(decision: Decision) -> list[str]:
    """The calls since anything last changed. To make one again would tell nothing new."""
    taken = []
    for step in reversed(decision.run.steps[: decision.shown]):
        if step.kind == "call" and step.action:
            taken.append(step.action)
            if not only_looks(step.action):
                break
    return taken

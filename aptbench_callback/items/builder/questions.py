"""Words a decision as a question that fits the token budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from aptbench_callback.items.audit.leaks import mentions
from aptbench_callback.items.builder import forms
from aptbench_callback.items.builder.decisions import (
    LONGEST_PLAN,
    SHORTEST_PLAN,
    Decision,
    is_observed,
    plan,
    summary,
)
from aptbench_callback.items.builder.options import MOST_WRONG, Option
from aptbench_callback.items.builder.paths import creates_file, paths_in
from aptbench_callback.items.builder.secrets import REDACTED
from aptbench_callback.items.builder.text import CountTokens, one_line, shorten
from aptbench_callback.items.trajectories.trajectory import Step, is_sound

LEAKED = "the question would hold its answer"
TOO_LONG = "it does not fit --max-tokens"
_SLACK = 16  # a BOS, and tokens that merge otherwise where two texts meet
_LEAST_CONTEXT = 48
_BRIEF = 240  # characters of an observation that is not the latest


class LeftOut(Exception):
    """A decision gives no item. The message says why."""


@dataclass(frozen=True)
class Question:
    decision: Decision
    fields: dict[str, str]  # all but the options and the answer
    gold: Option
    room: int  # tokens left for the options

    @property
    def text(self) -> str:
        return "\n".join(self.fields.values())


class Wording:
    def __init__(self, count: CountTokens, max_tokens: int) -> None:
        self.count, self._max_tokens = count, max_tokens

    def question(self, decision: Decision) -> Question:
        form, run, gold = decision.form, decision.run, self._gold(decision)
        room = self._max_tokens - _SLACK - form.new_tokens - self.count(form.prompt({}))
        extra = {}
        if form is forms.NEXT_ACTION:
            thought = " ".join(run.steps[decision.position].thought.split()) or "(not stated)"
            extra["intent"] = self._fit(thought, room // 3)
        for_options = 0
        if form.answer == "letter":
            each = max(self.count(gold.text), 32) * 5 // 4 + 4
            for_options = min((MOST_WRONG + 1) * each, room * 2 // 3)
        context = room - for_options - sum(map(self.count, extra.values()))
        if context < _LEAST_CONTEXT:
            raise LeftOut(TOO_LONG)
        steps = run.steps[: decision.shown]
        task = self._fit(run.task, context // 2 if steps else context - 16)
        fields = {"query": task, "steps": self._history(steps, context - self.count(task)), **extra}
        question = Question(decision, fields, gold, self.room_after(decision, fields))
        if question.room < 0:
            raise LeftOut(TOO_LONG)
        _require_fair(question)
        return question

    def room_after(self, decision: Decision, fields: dict[str, str]) -> int:
        form = decision.form
        return self._max_tokens - _SLACK // 4 - form.new_tokens - self.count(form.prompt(fields))

    def _gold(self, decision: Decision) -> Option:
        form, step = decision.form, decision.run.steps[decision.position]
        if form is forms.PLAN:
            longest = min(max(self._max_tokens // 300, SHORTEST_PLAN), LONGEST_PLAN)
            gold, steps = Option(plan(decision, longest)), decision.run.steps
            is_outline = len(gold.steps) < sum(map(is_sound, steps[decision.position :]))
            if is_outline and any(map(is_sound, steps[: decision.position])):
                raise LeftOut(TOO_LONG)  # only the whole run is asked for in outline
        elif form is forms.NEXT_ACTION:
            gold = Option((step.action.partition("\n")[0].strip(),))
            # Scoring cuts a command at a `;`.
            if ";" in gold.text or gold.text.startswith("#") or gold.text.endswith("("):
                raise LeftOut("its first line is not one command")
        else:
            gold = Option((decision.answer or summary(step),))
        if REDACTED in gold.text:
            raise LeftOut("its answer held a secret")
        if form.answer != "letter" and self.count(gold.text) + 2 > form.new_tokens:
            raise LeftOut("its answer is too long to match exactly")
        return gold

    def _history(self, steps: Sequence[Step], room: int) -> str:
        """The latest steps that fit, and the last of them at most length."""
        blocks: list[str] = []
        brief = max(_BRIEF, room // max(1, len(steps)))
        room -= 16  # for the line that counts the others
        for number in range(len(steps), 0, -1):
            step = steps[number - 1]
            if blocks:
                block = _block(number, step, shorten(step.observation, brief))
            else:
                share = room if number == 1 else room * 2 // 3
                left = share - self.count(_block(number, step, "")) - 4
                block = _block(number, step, self._fit(step.observation, left))
            room -= self.count(block) + 1
            if room < 0:
                if not blocks:
                    raise LeftOut(TOO_LONG)
                blocks.append(f"[… steps 1 to {number} left out …]")
                break
            blocks.append(block)
        return "\n".join(reversed(blocks)) or "(none)"

    def _fit(self, text: str, tokens: int) -> str:
        short, characters = text, len(text)
        while characters and (needed := self.count(short)) > tokens:
            characters = max(0, int(characters * 0.95 * tokens / max(1, needed)))
            short = shorten(text, characters)
        return short


def _block(number: int, step: Step, observation: str) -> str:
    if step.kind == "reply":
        return f"Step {number}, a reply: {one_line(step.action, _BRIEF)}\n{observation}".rstrip()
    result = "Result (an error)" if step.failed else "Result"
    action = shorten(step.action, _BRIEF) or "(no action)"
    return f"Step {number}: {action}\n{result}: {observation or '(no output)'}"


def _require_fair(question: Question) -> None:
    decision, gold = question.decision, question.gold.text
    if decision.form is forms.NEXT_ACTION and (
        mentions(question.text, gold) or f"`{gold}`" in question.fields["intent"]
    ):
        raise LeftOut(LEAKED)
    if decision.form is forms.NEXT_ACTION and creates_file(gold):
        names = [PurePosixPath(path).name for path in paths_in(gold)[:1]]
        if any(name not in question.text for name in names):
            raise LeftOut("its answer is a file name that the agent made up")
    if decision.form is forms.FINAL_ANSWER:
        replies = [s.action for s in decision.run.steps[: decision.shown] if s.kind == "reply"]
        if mentions("\n".join([question.fields["query"], *replies]), gold):
            raise LeftOut(LEAKED)
        if is_observed(gold, decision.run) and gold not in question.fields["steps"]:
            raise LeftOut("the evidence for its answer does not fit --max-tokens")

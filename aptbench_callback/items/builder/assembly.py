"""Turns one task's decisions into rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, islice
from random import Random
from typing import Any, Protocol

from aptbench_callback.items.audit.leaks import mentions, squash
from aptbench_callback.items.builder.balance import Balance
from aptbench_callback.items.builder.decisions import Decision
from aptbench_callback.items.builder.options import FEWEST_WRONG, MOST_WRONG, Option
from aptbench_callback.items.builder.questions import LEAKED, TOO_LONG, LeftOut, Question, Wording
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.items.trajectories.trajectory import Trajectory

_BATCH = 64
_SETS_WEIGHED = 12
_LETTERS = "ABCDEF"


class Generator(Protocol):
    name: str

    def propose(
        self, questions: Sequence[Question], others: Sequence[Trajectory]
    ) -> list[list[list[Option]] | str]:
        """For each question: one or more sets of wrong options, or why there are none.
        Irrelevant steps may be taken from `others`."""


@dataclass(frozen=True)
class Row:
    run: Trajectory
    fields: dict[str, Any]


class Assembly:
    def __init__(self, wording: Wording, generator: Generator, rng: Random) -> None:
        self._wording, self._generator, self._balance = wording, generator, Balance(rng)
        self._asked: set[str] = set()
        self.left_out: Counter[str] = Counter()

    def questions(self, decisions: Iterable[Decision]) -> Iterator[Question]:
        for decision in decisions:
            try:
                question = self._wording.question(decision)
            except LeftOut as reason:
                self.left_out[str(reason)] += 1
                continue
            if (text := short_hash(squash(question.text))) in self._asked:
                self.left_out["another item has the same question"] += 1
                continue
            self._asked.add(text)
            yield question

    def rows(self, questions: Iterable[Question], others: Sequence[Trajectory]) -> Iterator[Row]:
        remaining = iter(questions)
        while batch := list(islice(remaining, _BATCH)):
            if batch[0].decision.form.answer != "letter":
                yield from (
                    self._row(question, {"answer": question.gold.text}) for question in batch
                )
                continue
            for question, drawn in zip(batch, self._generator.propose(batch, others), strict=True):
                try:
                    yield self._choice_row(question, drawn)
                except LeftOut as reason:
                    self.left_out[str(reason)] += 1

    def _choice_row(self, question: Question, drawn: list[list[Option]] | str) -> Row:
        if isinstance(drawn, str):
            raise LeftOut(drawn)
        options = dict(zip(_LETTERS, self._choose(question, drawn), strict=False))
        choices = "\n".join(f"({letter}) {option.text}" for letter, option in options.items())
        if self._wording.room_after(question.decision, question.fields | {"choices": choices}) < 0:
            raise LeftOut(TOO_LONG)
        answer = next(letter for letter, option in options.items() if not option.errors)
        errors = {letter: option.errors for letter, option in options.items() if option.errors}
        return self._row(question, {"choices": choices, "answer": answer, "errors": errors})

    def _choose(self, question: Question, drawn: list[list[Option]]) -> list[Option]:
        """As many wrong options as fit, give nothing away, and keep the task balanced."""
        size = cache(lambda option: self._wording.count(f"\n(A) {option.text}"))
        is_quoted = cache(lambda option: mentions(question.text, option.text))
        gold, reason = question.gold, "too few wrong options could be made"
        for count in range(MOST_WRONG, FEWEST_WRONG - 1, -1):
            sets = [subset for wrong in drawn for subset in combinations(wrong, count)]
            fitting = [s for s in sets if sum(map(size, (gold, *s))) <= question.room]
            fair = [s for s in fitting if not is_quoted(gold) or any(map(is_quoted, s))]
            weighed = fair[:: len(fair) // _SETS_WEIGHED or 1]
            if options := self._balance.choose(gold, weighed):
                return options
            if sets:
                reason = (
                    "a shortcut would find its gold" if fair else LEAKED if fitting else TOO_LONG
                )
        raise LeftOut(reason)

    def _row(self, question: Question, answers: dict[str, Any]) -> Row:
        decision, run = question.decision, question.decision.run
        source = {"file": run.source, "run": run.id, "format": run.format}
        about = {
            "cluster": run.cluster,
            "source": source | {"step": decision.position + 1},
            "generator": self._generator.name if "choices" in answers else None,
        }
        return Row(run, question.fields | answers | about)

"""What the model reads: the tools, some solved tasks, and its own episode so far."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from aptbench_callback.backends.base import Stop, Tokens, as_tokens
from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.suites.codec import Codec
from aptbench_callback.suites.ladder import tiers
from aptbench_callback.suites.ladder.problems import ANSWER, DONE, Problem, Turn, make_problem
from aptbench_callback.suites.ladder.world import TOOLS, Call

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INSTRUCTIONS = "\n".join(
    [
        "Solve each task with these tools. Each action is one call and nothing else.",
        *(f"{Call(name, tool.parameters)}: {tool.purpose}" for name, tool in TOOLS.items()),
        f"{ANSWER}(text): ends the task, with the value alone, or {DONE} if it asks for none",
    ]
)
# Between them, these show every tier and every tool.
_SHOWN = (
    tiers.set_field,
    tiers.swap_desks,
    tiers.locked_person,
    tiers.anyone_there,
    tiers.pick_word,
    tiers.pay_boss,
    tiers.look_up,
)
# Some chat templates print today's date, which would make each day's prompts differ.
_FIXED_DATE = "{% macro strftime_now(format) %}2025-01-01{% endmacro %}"
Position = tuple[Problem, Sequence[Turn]]  # a problem, and the turns so far


@cache
def shots() -> list[Problem]:
    return [make_problem(family, "shot", branch=True) for family in _SHOWN]


def as_text(problem: Problem, turns: Sequence[Turn]) -> str:
    labels = {"user": "", "assistant": "Action: "}
    return "".join(f"{labels[m['role']]}{m['content']}\n" for m in _messages(problem, turns))


@cache
def ladder_preamble() -> str:
    """The tools and solved tasks that every plain prompt of the ladder begins with."""
    solved = [as_text(shot, shot.solution) for shot in shots()]
    return "\n".join([_INSTRUCTIONS + "\n", *solved, ""])


def ladder_transcripts(tier: int, count: int) -> list[str]:
    """Solved episodes of a tier, from 1 to 6, on seeds that are never scored."""
    if tier not in tiers.TIERS:
        raise UsageError(f"The ladder's tiers are 1 to {len(tiers.TIERS)}, not {tier!r}.")
    problems = (tiers.problem_at(tier, row, split="train") for row in range(count))
    return [as_text(problem, problem.solution) + "\n" for problem in problems]


class Plain:
    reply = " {}\n"  # an action, as it would follow a prompt

    def __init__(self, codec: Codec) -> None:
        self._codec, self.stop = codec, codec.stop("command")

    def prompts(self, positions: Sequence[Position]) -> list[Tokens]:
        texts = [f"{ladder_preamble()}{as_text(*at)}Action:" for at in positions]
        return self._codec.prompts(texts)


class Chat:
    """The same turns as messages. There is no system message, which some templates refuse."""

    reply = "{}"

    def __init__(self, codec: Codec, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not tokenizer.chat_template:
            raise UsageError("chat: the tokenizer has no chat template. Leave chat out.")
        self._tokenizer = tokenizer
        self._shots = [message for shot in shots() for message in _messages(shot, shot.solution)]
        self._shots[0]["content"] = f"{_INSTRUCTIONS}\n\n{self._shots[0]['content']}"
        # The token that ends a turn need not be the tokenizer's EOS.
        special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        ends, line = special.intersection(self._prompt(shots()[0], [])), codec.stop("command")
        self.stop = Stop(line.tokens | ends, lambda new: new[-1] in ends or line.settled(new))

    def prompts(self, positions: Sequence[Position]) -> list[Tokens]:
        return [self._prompt(*position) for position in positions]

    def _prompt(self, problem: Problem, turns: Sequence[Turn]) -> Tokens:
        try:
            text = self._tokenizer.apply_chat_template(
                self._shots + _messages(problem, turns),
                chat_template=_FIXED_DATE + self._tokenizer.get_chat_template(),
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
        except Exception as error:  # a template can raise anything
            raise UsageError(f"chat: the chat template fails: {describe(error)}") from error
        return as_tokens(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _messages(problem: Problem, turns: Sequence[Turn]) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": f"Task: {problem.goal.text}"}]
    for action, result in turns:
        messages.append({"role": "assistant", "content": action})
        if result is not None:
            messages.append({"role": "user", "content": f"Result: {result}"})
    return messages

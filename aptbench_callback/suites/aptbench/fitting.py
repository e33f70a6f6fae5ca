"""Which rows of a task fit the window, with how many shots, and what to ask about each."""

from collections.abc import Callable
from dataclasses import dataclass, field

from aptbench_callback.backends.base import Request, Tokens
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.tasks import Item, Task, Template, render, render_without_options
from aptbench_callback.suites.aptbench.answers import TERMINATORS, split_options
from aptbench_callback.suites.codec import ByteCounter, Codec

OFFICIAL_LONGEST = 120_000
# Shots and query are counted apart. Tokens can merge where they meet, by far fewer than this.
_SEAM = 16
# Tokenising takes 200 bytes a character, so of a longer text only as much is read as is needed.
_LONG_CHARACTERS = 1_000_000
_SPARE_TOKENS = 1000  # read beyond those, since the tokens near a cut differ from the whole text's

Continuations = dict[str, tuple[int, ...]]


@dataclass
class Fit:
    """A row's standing in the window. A metric is asked for unless `skips` names it."""

    item: Item
    shots: int
    options: dict[str, str]  # by letter
    skips: dict[str, str] = field(default_factory=dict)
    # What follows the prompt: the gold text, or each letter.
    after_prompt: Continuations = field(default_factory=dict)
    # Options' texts, by letter, after a prompt that does not list them.
    after_bare_prompt: Continuations = field(default_factory=dict)
    bare_prompt: Tokens | None = None
    # Of the gold text or an option's, where its tokens do not spell all of it.
    lost_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def has_accuracy(self) -> bool:
        return "accuracy" not in self.skips

    @property
    def has_bpb(self) -> bool:
        return self.item.task.has_bpb and "bpb" not in self.skips

    def count_lost_bytes(self, counter: ByteCounter) -> None:
        texts = self.after_bare_prompt if self.item.task.answer == "letter" else self.after_prompt
        for name, tokens in texts.items():
            if lost := counter.lost(scored_text(self.item, self.options.get(name)), tokens):
                self.lost_bytes[name] = lost

    def size(self, name: str) -> int:
        """The bytes that the tokens of "gold", or of a letter's option, spell."""
        text = scored_text(self.item, self.options.get(name))
        return len(text.encode()) - self.lost_bytes.get(name, 0)


def scored_text(item: Item, option: str | None = None) -> str:
    """The text whose bits and bytes are counted."""
    if option is not None:
        return f" {option}\n"
    return item.gold.strip() + TERMINATORS[item.task.answer]


class Fitter:
    def __init__(
        self, task: Task, template: Template, codec: Codec, settings: Settings, window: int
    ) -> None:
        self._task, self._template, self._codec, self._window = task, template, codec, window
        self._official = settings.protocol == "official"
        self._rank_options = settings.rank_options
        prefixes = ["".join(template.shots[:count]) for count in range(len(template.shots) + 1)]
        lengths = [len(tokens) for tokens in codec.prompts(prefixes)]
        self._shot_lengths = [length - lengths[0] for length in lengths]

    def fit(self, items: list[Item]) -> list[Fit]:
        longest = min(self._window, OFFICIAL_LONGEST) if self._official else self._window
        texts = [self._start(render(self._template, item, 0), longest) for item in items]
        queries = self._codec.prompts(texts)
        fits = [self._fit(item, len(query)) for item, query in zip(items, queries, strict=True)]
        if self._task.answer == "letter" and self._task.has_bpb:
            texts = [
                self._start(render_without_options(self._template, item), self._window)
                for item in items
            ]
            for fit, prompt in zip(fits, self._codec.prompts(texts), strict=True):
                self._fit_options(fit, prompt)
        return fits

    def prompt(self, item: Item, shots: int) -> tuple[str, Tokens]:
        text = render(self._template, item, shots)
        half = OFFICIAL_LONGEST // 2
        [tokens] = self._codec.prompts(
            [self._without_middle(text, half) if self._official else text]
        )
        if self._official and len(tokens) > OFFICIAL_LONGEST:
            text = self._codec.decode(tokens[:half] + tokens[-half:])  # as the reference does
            [tokens] = self._codec.prompts([text])
        return text, tokens

    def request(self, fit: Fit, prompt: Tokens) -> Request:
        return Request(
            prompt,
            continuations=tuple(fit.after_prompt.values()),
            max_new_tokens=self._task.budget if fit.has_accuracy else 0,
            stop=self._codec.stop(self._task.answer),
        )

    def _start(self, text: str, tokens: int) -> str:
        """The text, or if it is very long, a start of it that has more than this many tokens."""
        return text[: self._characters(text, tokens, lambda count: text[:count])]

    def _without_middle(self, text: str, tokens: int) -> str:
        """A text that starts and ends with the same tokens, this many at each end."""
        start = self._start(text, tokens)
        end = len(text) - self._characters(text, tokens, lambda count: text[-count:])
        end = max(text.rfind(gap, 0, end) for gap in " \n")  # a word's tokens depend on its start
        return start + text[end:] if end > len(start) else text

    def _characters(self, text: str, tokens: int, part: Callable[[int], str]) -> int:
        count = 2 * (tokens + _SPARE_TOKENS)
        while len(text) > max(count, _LONG_CHARACTERS):
            if len(self._codec.prompts([part(count)])[0]) > tokens + _SPARE_TOKENS:
                return count
            count *= 2
        return len(text)

    def _fit(self, item: Item, query_length: int) -> Fit:
        def needs(shots: int, more: int) -> int:
            length = self._shot_lengths[shots] + query_length
            if self._official:
                length = min(length, OFFICIAL_LONGEST)
            if abs(length + more - self._window) <= _SEAM:
                length = len(self.prompt(item, shots)[1])
            return length + more

        shots, budget = len(self._template.shots), self._task.budget
        while shots and not self._official and needs(shots, budget) > self._window:
            shots -= 1
        fit = Fit(item, shots, split_options(item.values.get("CHOICES", "")))
        self._require(fit, "accuracy", needs(shots, budget))
        if self._task.answer == "letter":
            letters = self._spell(fit, "gold_prob", {letter: letter for letter in fit.options})
            longest = max([budget, *map(len, letters.values())])
            if letters and self._require(fit, "gold_prob", needs(shots, longest)):
                fit.after_prompt = letters
        elif self._task.has_bpb:
            gold = self._spell(fit, "bpb", {"gold": scored_text(item)})
            if gold and self._require(fit, "bpb", needs(shots, len(gold["gold"]))):
                fit.after_prompt = gold
        return fit

    def _fit_options(self, fit: Fit, prompt: Tokens) -> None:
        texts = {letter: scored_text(fit.item, option) for letter, option in fit.options.items()}
        wanted = {"bpb": {letter: texts[letter] for letter in texts if letter == fit.item.gold}}
        if self._rank_options:
            wanted["rank"] = texts
        for metric, by_letter in wanted.items():
            spelled = self._spell(fit, metric, by_letter)
            longest = max(map(len, spelled.values()), default=0)
            if spelled and self._require(fit, metric, len(prompt) + longest):
                fit.bare_prompt, fit.after_bare_prompt = prompt, spelled

    def _spell(self, fit: Fit, metric: str, texts: dict[str, str]) -> Continuations:
        """The texts' tokens, or nothing and a reason in `skips`."""
        if self._task.answer == "letter" and fit.item.gold not in fit.options:
            fit.skips[metric] = "the gold letter is not among the options"
            return {}
        spelled = {
            name: self._codec.continuation(self._start(text, self._window)) or ()
            for name, text in texts.items()
        }
        if not all(spelled.values()):
            fit.skips[metric] = "the tokenizer cannot spell the answer"
            return {}
        return spelled

    def _require(self, fit: Fit, metric: str, tokens: int) -> bool:
        if tokens > self._window:
            texts = (self._template.query, scored_text(fit.item), *fit.item.values.values())
            needs = "needs at least" if sum(map(len, texts)) > _LONG_CHARACTERS else "needs"
            fit.skips[metric] = f"{needs} {tokens:,} tokens, and the window is {self._window:,}"
        return tokens <= self._window

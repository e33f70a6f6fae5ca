"""The items of a run with their requests, made once and asked at every step."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from aptbench_callback.backends.base import Request, Tokens, added_tokens
from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.exclusions import excluded_rows
from aptbench_callback.items.item_sets import ItemSet
from aptbench_callback.items.tasks import (
    ABILITIES,
    Item,
    Task,
    Template,
    render,
    render_without_options,
    short_hash,
)
from aptbench_callback.suites.aptbench.answers import TERMINATORS, options_of
from aptbench_callback.suites.base import BPB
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
        self, task: Task, template: Template, codec: Codec, settings: Settings, max_context: int
    ) -> None:
        self._task, self._template, self._codec, self._max_context = (
            task,
            template,
            codec,
            max_context,
        )
        self._official = settings.protocol == "official"
        self._rank_options = settings.rank_options
        prefixes = ["".join(template.shots[:count]) for count in range(len(template.shots) + 1)]
        lengths = [len(tokens) for tokens in codec.prompts(prefixes)]
        self._shot_lengths = [length - lengths[0] for length in lengths]

    def fit(self, items: list[Item]) -> list[Fit]:
        longest = min(self._max_context, OFFICIAL_LONGEST) if self._official else self._max_context
        texts = [self._start(render(self._template, item, 0), longest) for item in items]
        queries = self._codec.prompts(texts)
        fits = [self._fit(item, len(query)) for item, query in zip(items, queries, strict=True)]
        if self._task.answer == "letter" and self._task.has_bpb:
            texts = [
                self._start(render_without_options(self._template, item), self._max_context)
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
            stop=self._codec.stop(self._task.answer, self._task.letters),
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
            if abs(length + more - self._max_context) <= _SEAM:
                length = len(self.prompt(item, shots)[1])
            return length + more

        shots, budget = len(self._template.shots), self._task.budget
        while shots and not self._official and needs(shots, budget) > self._max_context:
            shots -= 1
        fit = Fit(item, shots, options_of(item))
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
            name: self._codec.continuation(self._start(text, self._max_context)) or ()
            for name, text in texts.items()
        }
        if not all(spelled.values()):
            fit.skips[metric] = "the tokenizer cannot spell the answer"
            return {}
        return spelled

    def _require(self, fit: Fit, metric: str, tokens: int) -> bool:
        if tokens > self._max_context:
            texts = (self._template.query, scored_text(fit.item), *fit.item.values.values())
            needs = "needs at least" if sum(map(len, texts)) > _LONG_CHARACTERS else "needs"
            fit.skips[metric] = (
                f"{needs} {tokens:,} tokens, and the window is {self._max_context:,}"
            )
        return tokens <= self._max_context


@dataclass(frozen=True)
class PlannedItem:
    fit: Fit
    prompt_hash: str | None
    requests: dict[str, Request]  # "prompt", and "bare" for the prompt without options
    cut_prompt: str | None  # the prompt, where the official length rule may have changed it


@dataclass(frozen=True)
class TaskPlan:
    task: Task
    total: int  # rows in the task
    excluded: int  # of those, the rows that the `exclude` setting leaves out
    candidates: int  # the other rows within the `rows` setting
    fit_accuracy: int
    fit_bpb: int
    shots: Counter[int]  # rows that fit, by the shots that they keep
    items: list[PlannedItem]

    def requests(self) -> Iterator[Request]:
        return (request for item in self.items for request in item.requests.values())


def plan_tasks(
    items: ItemSet, codec: Codec, settings: Settings, max_context: int
) -> list[TaskPlan]:
    excluded = excluded_rows(settings.exclude, items)
    return [
        _plan_task(items, task, excluded[task.name], codec, settings, max_context)
        for task in items.tasks
    ]


def limited(items: Sequence[Item], limit: int | None) -> list[Item]:
    """What `limit` picks where everything fits."""
    return sorted(spread(items)[:limit], key=lambda item: item.row)


def spread(items: Sequence[Item]) -> list[Item]:
    """A fixed shuffle that takes one row from each cluster before a second from any."""
    shuffled = sorted(items, key=lambda item: short_hash(f"{item.task.name}:{item.row}"))
    taken: Counter[str] = Counter()
    turn = {}
    for item in shuffled:
        turn[item.row] = taken[item.cluster]
        taken[item.cluster] += 1
    return sorted(shuffled, key=lambda item: (turn[item.row], item.cluster))


def require_some_fit(plans: Sequence[TaskPlan]) -> None:
    if any(plan.excluded for plan in plans) and not any(plan.items for plan in plans):
        raise UsageError("exclude leaves none of the selected items. Widen tasks, rows or limit.")
    if not any(plan.candidates for plan in plans):
        raise UsageError(
            f"rows selects nothing: the largest task has {max(p.total for p in plans):,}."
        )
    if not any(plan.fit_accuracy or plan.fit_bpb for plan in plans):
        fit = next(item.fit for plan in plans for item in plan.items)
        raise UsageError(
            f"No selected item fits. For example, {fit.item.task.name} row {fit.item.row} "
            f"{fit.skips['accuracy']}. Raise max_context if the model was trained that long, "
            f"{'use protocol=fit, ' if fit.shots else ''}or choose other tasks "
            "(see `aptbench items list --model MODEL`)."
        )


def cost(requests: Iterable[Request]) -> int:
    """The most tokens that these requests compute, with each shared prefix counted once."""
    return sum(added_tokens(list(requests)).values())


def thin_coverage(plans: Sequence[TaskPlan]) -> list[str]:
    """A warning for each ability and metric with a task of which under half fits."""
    warnings = []
    for ability in dict.fromkeys([*ABILITIES, *(p.task.ability or p.task.domain for p in plans)]):
        own = [p for p in plans if (p.task.ability or p.task.domain) == ability and p.candidates]
        for key, counts in {
            ability: {p.task.name: (p.fit_accuracy, p.candidates) for p in own},
            ability + BPB: {p.task.name: (p.fit_bpb, p.candidates) for p in own if p.task.has_bpb},
        }.items():
            fit, rows = (sum(count[side] for count in counts.values()) for side in (0, 1))
            # By task as well, since each task weighs the same in the score.
            if thin := [f"{name} {n:,}/{of:,}" for name, (n, of) in counts.items() if n < of / 2]:
                warnings.append(
                    f"{fit:,} of {rows:,} rows fit the window for {key}, and under half in "
                    f"{', '.join(thin)}. Those are the short rows, and no fair sample of the rest."
                )
    return warnings


def _plan_task(
    items: ItemSet,
    task: Task,
    excluded: frozenset[int],
    codec: Codec,
    settings: Settings,
    max_context: int,
) -> TaskPlan:
    rows = items.rows(task)
    if task.answer == "letter" and not any(row.gold in options_of(row) for row in rows):
        raise UsageError(
            f"{items.path(task.rows)}: no row's gold is the letter of one of its options. Write "
            'the options as "(A) … (B) …", and the gold as "A".'
        )
    fitter = Fitter(task, items.template(task), codec, settings, max_context)
    fits = fitter.fit(rows[settings.row_slice])
    # Picked first, so that an exclusion never brings another row in or puts one out.
    picked = [fit for fit in _pick(fits, settings.limit) if fit.item.row not in excluded]
    fits = [fit for fit in fits if fit.item.row not in excluded]
    return TaskPlan(
        task=task,
        total=len(rows),
        excluded=len(excluded),
        candidates=len(fits),
        fit_accuracy=sum(fit.has_accuracy for fit in fits),
        fit_bpb=sum(fit.has_bpb for fit in fits),
        shots=Counter(fit.shots for fit in fits if fit.has_accuracy),
        items=[_plan_item(fitter, fit, settings) for fit in picked],
    )


def _pick(fits: list[Fit], limit: int | None) -> list[Fit]:
    """Rows that fit for every metric first, then those that fit for one, then the rest."""

    def standing(fit: Fit) -> tuple[bool, bool]:
        return not fit.has_accuracy, not fit.has_bpb

    order: list[Item] = []
    for tier in sorted(set(map(standing, fits))):
        order += spread([fit.item for fit in fits if standing(fit) == tier])
    picked = {item.row for item in order[:limit]}
    return [fit for fit in fits if fit.item.row in picked]


def _plan_item(fitter: Fitter, fit: Fit, settings: Settings) -> PlannedItem:
    if settings.likelihood_only:  # only now, so that rows and shots are those of a full evaluation
        fit.skips.setdefault("accuracy", "likelihood_only is set")
    requests, prompt_hash, cut_prompt = {}, None, None
    if fit.has_accuracy or fit.after_prompt:
        text, tokens = fitter.prompt(fit.item, fit.shots)
        requests["prompt"], prompt_hash = fitter.request(fit, tokens), short_hash(text)
        cut_prompt = text if len(tokens) > OFFICIAL_LONGEST // 2 else None
    if fit.bare_prompt:
        requests["bare"] = Request(fit.bare_prompt, tuple(fit.after_bare_prompt.values()))
    return PlannedItem(fit, prompt_hash, requests, cut_prompt)

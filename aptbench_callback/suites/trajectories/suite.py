"""Scores the agent's text in windows of successful runs, with one forward pass a window."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from aptbench_callback.backends.base import Request, Response, Tokens, as_tokens
from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.exclusions import read_exclusions
from aptbench_callback.items.probes import BREAK, Part, Text
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.base import Ask, Key, Suite, bits
from aptbench_callback.suites.codec import ByteCounter, Codec
from aptbench_callback.suites.scoring import score_keys
from aptbench_callback.suites.trajectories.windows import (
    GAP,
    SMALLEST_BUDGET,
    Span,
    Window,
    choose_windows,
)
from aptbench_callback.trajectories.successful_runs import SuccessfulRuns
from aptbench_callback.trajectories.trajectory import AGENT_KINDS

TASK = "trajectory"
_CONTROL = "trajectory/observation_bpb"
# Each metric of a record, and the kinds of span that it sums.
_METRICS = {
    "gold": AGENT_KINDS,
    "action": ("action", "edit"),
    "edit": ("edit",),
    "observation": ("observation",),
}
# Without `limit`, as many windows as hold this many tokens, so that memory has a bound.
_DEFAULT_TOKENS, _DEFAULT_WINDOWS = 2**21, 256


def _key(name: str, metric: str, text: str) -> Key:
    role = {"is_control": True} if name == _CONTROL else {"control": _CONTROL}
    key = Key.bits_per_byte(name, TASK, f"{metric}_bits", f"{metric}_bytes", **role)
    return replace(key, meaning=f"predicting {text}", headline=True, featured=True)


@dataclass(frozen=True)
class EncodedWindow:
    window: Window
    text: str
    tokens: Tokens
    spans: list[tuple[Span, range]]  # each with the positions of its tokens
    unspelled: int  # spans that are left out

    def request(self) -> Request:
        first, end = self.spans[0][1].start, self.spans[-1][1].stop
        return Request(self.tokens[:first], (tuple(self.tokens[first:end]),))

    def lost_bytes(self, counter: ByteCounter) -> Counter[str]:
        """By kind of span."""
        lost = Counter[str]()
        for (start, end, kind), places in self.spans:
            tokens = self.tokens[places.start : places.stop]
            lost[kind] += counter.lost(self.text[start:end], tokens)
        return +lost

    def metrics(self, response: Response, lost: Counter[str]) -> dict[str, float]:
        [logprobs], first = response.logprobs, self.spans[0][1].start
        metrics: dict[str, float] = {}
        for name, kinds in _METRICS.items():
            if own := [(span, places) for span, places in self.spans if span.kind in kinds]:
                scored = "".join(self.text[span.start : span.end] for span, _ in own)
                metrics[f"{name}_bits"] = bits([logprobs[i - first] for _, p in own for i in p])
                metrics[f"{name}_bytes"] = len(scored.encode()) - sum(lost[kind] for kind in kinds)
        return metrics


class WindowPlan(NamedTuple):
    chosen: dict[int, Window]  # by row
    total: int  # of windows
    runs: SuccessfulRuns
    warnings: list[str]


class TrajectorySuite(Suite):
    """Its records hold no text, as users' runs may hold secrets."""

    name = "trajectories"
    order = 20
    keys = (
        _key("trajectory_bpb", "gold", "what agents wrote"),
        _key("trajectory/action_bpb", "action", "agents' commands"),
        _key("trajectory/edit_bpb", "edit", "agents' last edits"),
        _key(_CONTROL, "observation", "the results of tools"),
    )
    primary_keys = ("trajectory_bpb",)
    note = (
        "trajectory/edit_bpb scores each run's last edit. That only stands in for the decisive "
        "action, the first after which the task's tests pass."
    )

    @classmethod
    def enabled(cls, settings: Settings) -> bool:
        return bool(settings.trajectories)

    @classmethod
    def check(cls, settings: Settings) -> None:
        next(iter(SuccessfulRuns(settings.trajectories or [], settings.outcomes)))

    def __init__(self, tokenizer: Any, settings: Settings, max_context: int):
        self._tokenizer, self._codec, self._context = tokenizer, Codec(tokenizer), max_context
        chosen, self.total, self.runs, warnings = plan_windows(settings, max_context)
        self.windows: dict[int, EncodedWindow] = {}
        recut = unspelled = 0
        for row, planned in chosen.items():
            parts = list(self._fit(planned, max_context))
            recut += parts[0].window != planned
            unspelled += sum(part.unspelled for part in parts)
            parts = [part for part in parts if part.spans]
            parts.sort(key=lambda part: not part.window.holds("edit"))
            # Further parts take new rows, so that other rows stay as under other tokenizers.
            for number, part in enumerate(parts[:1] if settings.limit else parts):
                self.windows[self.total if number else row] = part
                self.total += number > 0
        if not self.windows:
            raise UsageError("trajectories: the tokenizer cannot spell the runs' text.")
        if recut:
            warnings.append(
                f"trajectories: {recut:,} of {len(chosen):,} windows were too long under this "
                "tokenizer and were cut again, so other tokenizers may score other text."
            )
        if unspelled:
            warnings.append(
                f"trajectories: {unspelled:,} messages are not scored, as the tokenizer cannot "
                "spell them."
            )
        if settings.early_stop.rule:
            self._require_key(settings.early_stop.plain_key)
        counter = ByteCounter(self._codec)
        self._lost = {row: own.lost_bytes(counter) for row, own in self.windows.items()}
        self.warnings = warnings + counter.warnings(self.name)

    def summary(self) -> str:
        runs = len({own.window.run for own in self.windows.values()})
        return (
            f"{len(self.windows):,} of {self.total:,} windows, "
            f"from {runs:,} of {self.runs.used:,} successful agent runs"
        )

    def questions(self) -> dict[str, dict[int, str]]:
        """Where each is from, and none of its text."""
        sources = {}
        for row, own in self.windows.items():
            run, task = own.window.run, self.runs.task_ids[own.window.run]
            task = "" if task in run else f", task {task}"
            sources[row] = f"{run}{task}, from turn {own.window.first_turn + 1}"
        return {TASK: sources}

    def texts(self) -> Iterator[Text]:
        for row, own in self.windows.items():
            spans, text = [span for span, _ in own.spans], own.text
            written = BREAK.join(text[a:b] for a, b, kind in spans if kind in AGENT_KINDS)
            shown = BREAK.join(text[a:b] for a, b, kind in spans if kind not in AGENT_KINDS)
            task = own.window.head[-1].text.replace(GAP, BREAK) if own.window.head else ""
            parts = [Part([written], least=4), Part([written, task + BREAK + shown])]
            yield Text(TASK, row, own.window.cluster, parts)

    def identity(self) -> Iterator[bytes]:
        yield self.name.encode()
        for row, own in self.windows.items():
            yield ascii((row, own.window.cluster, own.spans)).encode() + own.tokens.tobytes()
            if self._lost[row]:
                yield ascii(sorted(self._lost[row].items())).encode()

    def requests(self) -> list[Request]:
        return [own.request() for own in self.windows.values()]

    def run(self, ask: Ask) -> list[ItemRecord]:
        return [
            ItemRecord(
                suite=self.name,
                task=TASK,
                row=row,
                cluster=own.window.cluster,
                prompt_hash=short_hash(ascii((own.text, [tuple(span) for span, _ in own.spans]))),
                prompt_tokens=len(own.tokens),
                metrics=own.metrics(response, self._lost[row]),
            )
            for (row, own), response in zip(self.windows.items(), ask(self.requests()), strict=True)
        ]

    def scores(self, records: Sequence[ItemRecord]) -> dict[str, Score]:
        return score_keys(self.keys, records, {TASK: self.total})

    def _require_key(self, name: str) -> None:
        found = {span.kind for own in self.windows.values() for span, _ in own.spans}
        for key, kinds in zip(self.keys, _METRICS.values(), strict=True):
            if key.name == name and found.isdisjoint(kinds):
                raise UsageError(
                    f"early_stop.key: the windows hold no {kinds[0]}, so there will be no {name}."
                )

    def _fit(self, window: Window, budget: int) -> Iterator[EncodedWindow]:
        """The window, or smaller ones where the estimate of its tokens was too low."""
        encoded = self._encode(window)
        if len(encoded.tokens) <= self._context:
            yield encoded
            return
        if budget <= SMALLEST_BUDGET:
            raise _too_short(self._context)
        budget = max(SMALLEST_BUDGET, int(0.95 * budget * self._context / len(encoded.tokens)))
        for part in window.cut(budget):
            yield from self._fit(part, budget)

    def _encode(self, window: Window) -> EncodedWindow:
        """A token is scored if it lies wholly in a span, so that no part of a label is."""
        text, spans = window.render()
        tokens, ends = self._tokenize(text, spans)
        scored, unspelled = [], 0
        for span in spans:
            start = ends[min(bisect_left(ends, span.start), len(ends) - 1)]
            places = range(bisect_right(ends, start), bisect_right(ends, span.end))
            own = tokens[places.start : places.stop]
            if self._codec.has_unknown(text[span.start : span.end], own):
                unspelled += 1
            elif places:
                scored.append((Span(start, ends[places[-1]], span.kind), places))
        return EncodedWindow(window, text, as_tokens(tokens), scored, unspelled)

    def _tokenize(self, text: str, spans: list[Span]) -> tuple[list[int], list[int]]:
        """The tokens, with any BOS, and the character at which each ends."""
        if getattr(self._tokenizer, "is_fast", False):
            found = self._tokenizer(text, return_offsets_mapping=True, verbose=False)
            ends = [end for _, end in found["offset_mapping"]]
            while not ends[-1]:  # an EOS that the tokenizer adds
                ends.pop()
            return found["input_ids"][: len(ends)], list(accumulate(ends, max))
        # Other tokenizers give no offsets, so each span is tokenized on its own.
        cuts = [place for span in spans for place in (span.start, span.end)]
        tokens = self._codec.prompts([text[: cuts[0]]])[0].tolist()
        ends = [cuts[0]] * len(tokens)
        for start, end in pairwise(cuts):
            own = self._codec.continuation(text[start:end]) or (self._tokenizer.unk_token_id,)
            tokens += own
            ends += [end] * len(own)
        return tokens, ends


def plan_windows(settings: Settings, context: int) -> WindowPlan:
    if context < 2 * SMALLEST_BUDGET:
        raise _too_short(context)
    runs = SuccessfulRuns(settings.trajectories or [], settings.outcomes)
    excluded = read_exclusions(Path(settings.exclude)).runs if settings.exclude else {}
    limit = settings.limit or max(_DEFAULT_WINDOWS, _DEFAULT_TOKENS // context)
    chosen, total, cut = choose_windows(runs, context, limit, settings.row_slice, excluded)
    if not chosen:
        raise UsageError("trajectories: exclude and rows leave no window to score.")
    warnings = [f"trajectories: {runs.account()}"] if runs.has_problems else []
    if runs.left_out_text.of_agent:
        warnings.append(f"trajectories: {runs.left_out_text.account()}")
    elif runs.left_out_text.other:
        logger.info(f"trajectories: {runs.left_out_text.account()}")
    if cut:
        counts = ", ".join(f"{label} {count:,}" for label, count in cut.most_common())
        logger.info(f"trajectories: Characters cut to fit the context, by label: {counts}.")
    if len(chosen) == limit < total and not settings.limit:
        warnings.append(
            f"trajectories: {limit:,} of {total:,} windows are scored. Set limit to change that."
        )
    return WindowPlan(chosen, total, runs, warnings)


def _too_short(context: int) -> UsageError:
    return UsageError(
        f"trajectories: a context of {context:,} tokens cannot hold a task and a turn. "
        "Raise max_context; 1,024 is enough."
    )

"""The APTBench suite."""

import math
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from typing import Any, Self

from scipy.special import softmax

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.config.settings import OFFICIAL_ITEMS, Settings
from aptbench_callback.items.item_sets import official_manifest, open_items, select
from aptbench_callback.items.probes import Text
from aptbench_callback.items.tasks import render
from aptbench_callback.store.results import APTBENCH, ItemRecord, Score
from aptbench_callback.suites.aptbench.answers import (
    Rouge,
    extract,
    is_correct,
    row_text,
    shots_text,
)
from aptbench_callback.suites.aptbench.plan import (
    Fit,
    PlannedItem,
    plan_tasks,
    require_some_fit,
    thin_coverage,
)
from aptbench_callback.suites.aptbench.scores import (
    describe_key,
    possible_keys,
    score_aggregates,
    score_tasks,
)
from aptbench_callback.suites.base import BPB, Ask, Key, Suite, bits
from aptbench_callback.suites.codec import ByteCounter, Codec

# Raise this whenever the same responses would give other scores.
_SCORING_VERSION = 1


class APTBenchSuite(Suite):
    name = APTBENCH
    order = 0
    primary_keys = ("overall" + BPB, "overall", "tool" + BPB, "math" + BPB)

    @classmethod
    def enabled(cls, settings: Settings) -> bool:
        return settings.items != "none"

    @classmethod
    def check(cls, settings: Settings) -> None:
        if (
            settings.mode != "export" or settings.items not in OFFICIAL_ITEMS
        ):  # or `watch` downloads
            open_items(settings.items, settings.tasks)

    @classmethod
    def key(cls, name: str) -> Key:
        return describe_key(name)

    @classmethod
    def expected_keys(cls, settings: Settings) -> list[str]:
        if settings.items in OFFICIAL_ITEMS:  # known without the download
            names = possible_keys(select(official_manifest(settings.items).tasks, settings.tasks))
        else:
            names = possible_keys(open_items(settings.items, settings.tasks).tasks)
        likelihoods = (BPB, ":gold_prob", ":rank")
        return [n for n in names if n.endswith(likelihoods) or not settings.likelihood_only]

    def __init__(self, tokenizer: Any, settings: Settings, max_context: int):
        items, codec = open_items(settings.items, settings.tasks), Codec(tokenizer)
        self.plans = plan_tasks(items, codec, settings, max_context)
        require_some_fit(self.plans)
        self.warnings = thin_coverage(self.plans)
        self._items, self._codec = items, codec
        self._planned = [item for plan in self.plans for item in plan.items]
        counter = ByteCounter(codec)
        for planned in self._planned:
            planned.fit.count_lost_bytes(counter)
        self.warnings = [*self.warnings, *counter.warnings(self.name)]
        official = settings.protocol == "official"
        self._rouge = None
        if any(task.has_rouge for task in items.tasks):
            self._rouge = Rouge(items.rouge_tokenizer if official else None)
        self.comparable_with_paper = (
            official
            and not settings.likelihood_only
            and all(len(p.items) == p.fit_accuracy == p.total for p in self.plans if p.task.ability)
            and items.is_whole_release()
        )

    @classmethod
    def task_of(cls, name: str) -> str:
        return name

    def tasks(self) -> list[str]:
        return [plan.task.name for plan in self.plans]

    def only(self, tasks: Collection[str]) -> Self:
        part = copy(self)
        part.plans = [plan for plan in self.plans if plan.task.name in tasks]
        part._planned = [item for plan in part.plans for item in plan.items]
        if not any(plan.task.has_rouge for plan in part.plans):
            part._rouge = None
        return part

    def lacks(self, task: str, records: Sequence[ItemRecord]) -> bool:
        """A fingerprint leaves out the clusters, the rows that do not fit, and `rank_options`."""
        fits = [planned.fit for planned in self._planned if planned.fit.item.task.name == task]
        asked = [(fit.item.row, fit.item.cluster, len(fit.after_bare_prompt) > 1) for fit in fits]
        return asked != [(r.row, r.cluster, "rank_correct" in r.metrics) for r in records]

    def summary(self) -> str:
        shots = [item.fit.shots for item in self._planned if item.fit.has_accuracy]
        kept = f" ({sum(shots) / len(shots):.1f} shots on average)" if shots else ""
        excluded = sum(plan.excluded for plan in self.plans)
        left_out = f"{excluded:,} are excluded, " if excluded else ""
        return (
            f"of {sum(plan.total for plan in self.plans):,} rows in {len(self.plans)} tasks, "
            f"{left_out}{len(shots):,} are scored for accuracy{kept} and "
            f"{sum(item.fit.has_bpb for item in self._planned):,} for bits per byte"
        )

    def method_fields(self) -> dict[str, Any]:
        manifest, comparable = self._items.manifest, self.comparable_with_paper
        return {"items": manifest.name, "note": manifest.note, "comparable_with_paper": comparable}

    def questions(self) -> dict[str, dict[int, str]]:
        found = {}
        for plan in self.plans:
            template = self._items.template(plan.task)
            asked = (planned.fit.item for planned in plan.items if planned.requests)
            found[plan.task.name] = {item.row: render(template, item, 0) for item in asked}
        return found

    def texts(self) -> Iterator[Text]:
        for plan in self.plans:
            yield shots_text(self._items.template(plan.task))
            yield from (row_text(planned.fit.item) for planned in plan.items if planned.requests)

    def identity(self) -> Iterator[bytes]:
        yield f"aptbench {_SCORING_VERSION} {self._rouge and self._rouge.name}".encode()
        for planned in self._planned:
            fit, item, task = planned.fit, planned.fit.item, planned.fit.item.task
            about: tuple[Any, ...] = (
                task.name,
                task.ability,
                task.domain,
                task.long,
                task.answer,
                task.budget,
            )
            about += (task.letters,) * bool(task.letters)
            gold = (item.row, item.gold, fit.options.get(item.gold), fit.has_accuracy, fit.has_bpb)
            for request in planned.requests.values():
                yield ascii((*about, *gold)).encode() + request.prompt.tobytes()
            if fit.lost_bytes:
                yield ascii(fit.lost_bytes).encode()

    def run(self, ask: Ask) -> list[ItemRecord]:
        responses = iter(ask(self.requests()))
        return [
            self._record(planned, {name: next(responses) for name in planned.requests})
            for planned in self._planned
        ]

    def scores(self, records: Sequence[ItemRecord]) -> dict[str, Score]:
        totals = {plan.task.name: plan.total for plan in self.plans}
        aggregates = score_aggregates(records, totals, self._items.manifest.tasks)
        return aggregates | score_tasks(records, totals)

    def requests(self) -> list[Request]:
        return [request for plan in self.plans for request in plan.requests()]

    def _record(self, planned: PlannedItem, responses: dict[str, Response]) -> ItemRecord:
        fit, item = planned.fit, planned.fit.item
        record = ItemRecord(
            suite=self.name,
            task=item.task.name,
            row=item.row,
            cluster=item.cluster,
            prompt_hash=planned.prompt_hash,
            prompt_tokens=max((len(r.prompt) for r in planned.requests.values()), default=None),
            shots=fit.shots if planned.prompt_hash else None,
            gold=item.gold,
            metrics=_chance(fit) | _likelihoods(fit, responses),
            skips=fit.skips,
        )
        if fit.has_accuracy:
            record.output = self._codec.decode(responses["prompt"].generated)
            record.prediction = prediction = extract(
                item.task.answer, record.output, item.task.letters
            )
            record.metrics["correct"] = float(is_correct(item.task.answer, prediction, item.gold))
            record.metrics["unreadable"] = float(not prediction)
            if self._rouge and item.task.has_rouge:
                record.metrics["rouge1"] = self._rouge.score(prediction, item.gold)
        return record


def _chance(fit: Fit) -> dict[str, float]:
    kind, count = fit.item.task.answer, len(fit.options)
    if not kind.startswith("letter"):
        return {"chance": 0.5} if kind == "verdict" else {}
    if not set(fit.item.gold.split(",")) <= set(fit.options):
        return {"chance": 0.0}
    return {"chance": 1 / (count if kind == "letter" else 2**count - 1)}


def _likelihoods(fit: Fit, responses: dict[str, Response]) -> dict[str, float]:
    item, metrics = fit.item, {}
    if fit.after_prompt and item.task.answer == "letter":
        shares = softmax([math.fsum(logprobs) for logprobs in responses["prompt"].logprobs])
        metrics["gold_prob"] = float(shares[list(fit.after_prompt).index(item.gold)])
    elif fit.after_prompt:
        metrics["gold_bits"] = bits(responses["prompt"].logprobs[0])
        metrics["gold_bytes"] = fit.size("gold")
    if fit.after_bare_prompt:
        costs = dict(zip(fit.after_bare_prompt, map(bits, responses["bare"].logprobs), strict=True))
        sizes = {letter: fit.size(letter) for letter in costs}
        metrics |= {"gold_bits": costs[item.gold], "gold_bytes": sizes[item.gold]}
        if len(costs) > 1:
            best = min(costs, key=lambda letter: costs[letter] / sizes[letter])
            metrics["rank_correct"] = float(best == item.gold)
    return metrics

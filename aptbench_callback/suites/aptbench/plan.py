"""The items of a run with their requests, made once and asked at every step."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from aptbench_callback.backends.base import Request, added_tokens
from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.exclusions import excluded_rows
from aptbench_callback.items.item_sets import ItemSet
from aptbench_callback.items.tasks import ABILITIES, Item, Task, short_hash
from aptbench_callback.suites.aptbench.answers import split_options
from aptbench_callback.suites.aptbench.fitting import OFFICIAL_LONGEST, Fit, Fitter
from aptbench_callback.suites.base import BPB
from aptbench_callback.suites.codec import Codec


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


def plan_tasks(items: ItemSet, codec: Codec, settings: Settings, window: int) -> list[TaskPlan]:
    excluded = excluded_rows(settings.exclude, items)
    return [
        _plan_task(items, task, excluded[task.name], codec, settings, window)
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
    for ability in ABILITIES:
        own = [plan for plan in plans if plan.task.ability == ability and plan.candidates]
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
    window: int,
) -> TaskPlan:
    rows = items.rows(task)
    if task.answer == "letter" and not any(
        row.gold in split_options(row.values["CHOICES"]) for row in rows
    ):
        raise UsageError(
            f"{items.path(task.rows)}: no row's gold is the letter of one of its options. Write "
            'the options as "(A) … (B) …", and the gold as "A".'
        )
    fitter = Fitter(task, items.template(task), codec, settings, window)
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

"""`aptbench items …`"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple

import typer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.cli.audit import audit
from aptbench_callback.cli.flags import JsonFlag, Layers, with_settings
from aptbench_callback.cli.output import print_json, print_table, print_text
from aptbench_callback.config.loading import choose_context, load_settings
from aptbench_callback.config.settings import FIT_CONTEXT, Settings
from aptbench_callback.items.exclusions import excluded_rows
from aptbench_callback.items.item_sets import ItemSet, OfficialManifest, open_items
from aptbench_callback.items.tasks import render
from aptbench_callback.suites.aptbench.plan import (
    TaskPlan,
    cost,
    limited,
    plan_tasks,
    thin_coverage,
)
from aptbench_callback.suites.codec import Codec
from aptbench_callback.suites.trajectories.suite import (
    TASK,
    TrajectorySuite,
    WindowPlan,
    plan_windows,
)
from aptbench_callback.trajectories.successful_runs import (
    SuccessfulRuns,
    fetch_set,
    pinned_sets,
    require_sources,
)

app = typer.Typer(help="Download and inspect items.", no_args_is_help=True)
app.command()(audit)
Model = Annotated[
    str | None, typer.Option(help="A folder or hub model, for its tokenizer and context length.")
]
_HEADINGS = {"fit": "rows that fit", "fit_bpb": "fit for bpb", "shots": "shots kept: rows"}
Line = dict[str, Any]


class _LoadedModel(NamedTuple):
    """All that these commands need of a model."""

    tokenizer: Any
    context: int


@app.command()
@with_settings("items")
def fetch(layers: Layers, as_json: JsonFlag = False) -> None:
    """Download the official items and public trajectories, check them, and print their folders."""
    settings, items = _open(layers)
    require_sources(settings.trajectories or [])
    sets = {n: str(fetch_set(n)) for n in settings.trajectories or [] if n in pinned_sets()}
    folder = str(items.root) if items.tasks else None
    if not (folder or sets):
        raise UsageError(f"Nothing to download. The public sets are {', '.join(pinned_sets())}.")
    if as_json:
        line = {"folder": folder, "tasks": [task.name for task in items.tasks]}
        print_json(line | ({"trajectories": sets} if sets else {}))
    else:
        print(*filter(None, [folder, *sets.values()]), sep="\n")


@app.command("list")
@with_settings("items", "prompts")
def list_tasks(layers: Layers, model: Model = None, as_json: JsonFlag = False) -> None:
    """List the tasks. With --model: the rows that fit, the shots kept, and the cost in tokens."""
    settings, items = _open(layers)
    loaded = _load(model, settings) if model else None
    lines = _task_lines(items, settings, loaded) if items.tasks else []
    if settings.trajectories:
        lines.append(_trajectory_line(settings, loaded))
    if as_json:
        for line in lines:
            print_json(line)
        return
    hidden = ("invalid_percent", *(("domain", "answer") if model else ()))
    shown = [key for key in lines[0] if key not in hidden]
    faulted = [line for line in lines if line.get("invalid_percent")]
    rows = [
        [line["task"] + "*" * (line in faulted), *(_cell(line.get(key)) for key in shown[1:])]
        for line in lines
    ]
    print_table([_HEADINGS.get(key, key) for key in shown], rows)
    if model:
        print(f"These cost at most {sum(line['tokens'] for line in lines):,} tokens an evaluation.")
    if faulted:
        shares = ", ".join(f"{line['invalid_percent']}% of {line['task']}" for line in faulted)
        print(f"* An outside audit (arXiv:2610.10478) calls these questions invalid: {shares}.")
    if items.manifest.note:
        print_text(items.manifest.note)


@app.command()
@with_settings("items", "prompts")
def prompts(layers: Layers, model: Model = None, as_json: JsonFlag = False) -> None:
    """Print what the model sees, and which parts of a trajectory are scored."""
    settings, items = _open(layers)
    loaded = _load(model, settings) if model else None
    for line in chain(
        _item_prompts(items, settings, loaded) if items.tasks else (),
        _trajectory_prompts(settings, loaded) if settings.trajectories else (),
    ):
        title = f"=== {line['task']} row {line['row']}"
        if as_json:
            print_json(line)
        elif "spans" in line:
            print_text(f"{title} ({line['run']})\n{_with_margin(line)}")
        else:
            skipped = f" (skipped: {line['skipped']})" if line["skipped"] else ""
            print_text(f"{title}{skipped}\n{line['prompt'] or ''}")


def _task_lines(items: ItemSet, settings: Settings, loaded: _LoadedModel | None) -> list[Line]:
    lines: list[Line] = [
        {"task": task.name, "ability": task.ability, "domain": task.domain, "answer": task.answer}
        for task in items.tasks
    ]
    if loaded is None:
        for line, task in zip(lines, items.tasks, strict=True):
            line["rows"] = len(items.rows(task))
    else:
        plans = _plan(items, settings, loaded)
        for line, plan in zip(lines, plans, strict=True):
            line |= {
                "rows": plan.total,
                "fit": plan.fit_accuracy,
                "fit_bpb": plan.fit_bpb if plan.task.has_bpb else None,
                "shots": dict(sorted(plan.shots.items(), reverse=True)),
                "asked": sum(bool(item.requests) for item in plan.items),
                "tokens": cost(plan.requests()),
            }
        for warning in thin_coverage(plans):
            logger.warning(warning)
    excluded = excluded_rows(settings.exclude, items)
    for line in lines:
        if settings.exclude:
            line["excluded"] = len(excluded[line["task"]])
        if isinstance(items.manifest, OfficialManifest):
            line["invalid_percent"] = items.manifest.invalid_percent.get(line["task"])
    return lines


def _trajectory_line(settings: Settings, loaded: _LoadedModel | None) -> Line:
    line: Line = {"task": TASK, "ability": None, "domain": None, "answer": None}
    if loaded is None:
        return line | {"rows": _planned_windows(settings).total}
    suite = _trajectory_suite(settings, loaded)
    line |= {"rows": suite.total, "fit": None, "fit_bpb": suite.total, "shots": {}}
    return line | {"asked": len(suite.windows), "tokens": cost(suite.requests())}


def _trajectory_prompts(settings: Settings, loaded: _LoadedModel | None) -> Iterator[Line]:
    if loaded is None:
        shown = [(row, w.run, *w.render()) for row, w in _planned_windows(settings).chosen.items()]
    else:
        windows = _trajectory_suite(settings, loaded).windows.items()
        shown = [(row, w.window.run, w.text, [span for span, _ in w.spans]) for row, w in windows]
    for row, run, text, spans in shown:
        line = {"task": TASK, "row": row, "prompt": text, "skipped": None, "run": run}
        yield line | {"spans": [span._asdict() for span in spans]}


def _planned_windows(settings: Settings) -> WindowPlan:
    plan = plan_windows(settings, settings.max_context or FIT_CONTEXT)
    _log_runs(plan.runs, plan.warnings)
    return plan


def _trajectory_suite(settings: Settings, loaded: _LoadedModel) -> TrajectorySuite:
    suite = TrajectorySuite(loaded.tokenizer, settings, loaded.context)
    _log_runs(suite.runs, suite.warnings)
    return suite


def _log_runs(runs: SuccessfulRuns, warnings: Sequence[str]) -> None:
    if not runs.has_problems:  # or else a warning says it
        logger.info(f"trajectories: {runs.account()}")
    for warning in warnings:
        logger.warning(warning)


def _with_margin(window: Line) -> str:
    """Each line of the text, after the name of what it is scored as."""
    spans, lines, start = list(window["spans"]), [], 0
    for line in window["prompt"].split("\n")[:-1]:
        while spans and spans[0]["end"] <= start:
            del spans[0]
        start += len(line) + 1
        kind = spans[0]["kind"] if spans and spans[0]["start"] < start else ""
        lines.append(f"{kind:>11} | {line}")
    return "\n".join(lines)


def _item_prompts(
    items: ItemSet, settings: Settings, loaded: _LoadedModel | None
) -> Iterator[Line]:
    if loaded is None and (settings.protocol == "fit" or settings.max_context):
        raise UsageError(
            "What fits depends on the tokenizer: give --model. "
            "Or give --protocol official, and no --max-context, for the paper's prompts."
            + " Give --items none for the trajectories alone."
            * bool(settings.trajectories)
        )
    excluded = excluded_rows(settings.exclude, items)
    if count := sum(map(len, excluded.values())):
        logger.info(f"{count:,} rows are excluded.")
    lines = _fitted_prompts(items, settings, loaded) if loaded else _whole_prompts(items, settings)
    return (line for line in lines if line["row"] not in excluded[line["task"]])


def _whole_prompts(items: ItemSet, settings: Settings) -> Iterator[Line]:
    chosen = [items.rows(task)[settings.row_slice] for task in items.tasks]
    if not any(chosen):
        raise UsageError(f"rows: no task has a row in {settings.rows}.")
    for task, rows in zip(items.tasks, chosen, strict=True):
        template = items.template(task)
        for item in limited(rows, settings.limit):
            prompt = render(template, item, len(template.shots))
            yield {"task": task.name, "row": item.row, "prompt": prompt, "skipped": None}


def _fitted_prompts(items: ItemSet, settings: Settings, loaded: _LoadedModel) -> Iterator[Line]:
    for plan in _plan(items, settings, loaded):
        template = items.template(plan.task)
        for planned in plan.items:
            fit = planned.fit
            # Under `fit`, a row that does not fit has no prompt. The paper's prompt always exists.
            exists = planned.prompt_hash or settings.protocol == "official"
            yield {
                "task": plan.task.name,
                "row": fit.item.row,
                "prompt": planned.cut_prompt or render(template, fit.item, fit.shots)
                if exists
                else None,
                "skipped": fit.skips.get("accuracy"),
            }


def _open(layers: Layers) -> tuple[Settings, ItemSet]:
    settings = load_settings(*layers)
    if settings.items == "none" and not settings.trajectories:
        raise UsageError("items=none leaves nothing to show. Give --trajectories too.")
    return settings, open_items(settings.items, settings.tasks)


def _load(model: str, settings: Settings) -> _LoadedModel:
    from aptbench_callback.weights.checkpoint_sources import locate
    from aptbench_callback.weights.model_config import load_config, model_context
    from aptbench_callback.weights.tokenizer import load_tokenizer

    folder, trusted = locate(model, weights=False), settings.trust_remote_code
    has_config = (folder / "config.json").exists()
    longest = model_context(load_config(folder, trusted)) if has_config else None
    return _LoadedModel(load_tokenizer(folder, trusted), choose_context(settings, longest))


def _plan(items: ItemSet, settings: Settings, loaded: _LoadedModel) -> list[TaskPlan]:
    return plan_tasks(items, Codec(loaded.tokenizer), settings, loaded.context)


def _cell(value: Any) -> str:
    if value and isinstance(value, dict):
        return ", ".join(f"{shots}: {rows:,}" for shots, rows in value.items())
    return f"{value:,}" if isinstance(value, int) else value or "none"

"""`aptbench items …`"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.cli.audit import audit
from aptbench_callback.cli.flags import JsonFlag, Layers, with_settings
from aptbench_callback.config.settings import Settings

if TYPE_CHECKING:
    from aptbench_callback.items.item_sets import ItemSet
    from aptbench_callback.suites.aptbench.plan import TaskPlan

app = typer.Typer(help="Download and inspect items.", no_args_is_help=True)
app.command()(audit)
Model = Annotated[
    str | None, typer.Option(help="A folder or hub model, for its tokenizer and window.")
]
_HEADINGS = {"fit": "rows that fit", "fit_bpb": "fit for bpb", "shots": "shots kept: rows"}


@app.command()
@with_settings("items")
def fetch(layers: Layers, as_json: JsonFlag = False) -> None:
    """Download the official items, check them, and print their folder."""
    from aptbench_callback.cli import output

    _, items = _open(layers)
    if as_json:
        output.print_json({"folder": str(items.root), "tasks": [t.name for t in items.tasks]})
    else:
        print(items.root)


@app.command("list")
@with_settings("items", "prompts")
def list_tasks(layers: Layers, model: Model = None, as_json: JsonFlag = False) -> None:
    """List the tasks. With --model: the rows that fit, the shots kept, and the cost in tokens."""
    from aptbench_callback.base.log import logger
    from aptbench_callback.cli import output
    from aptbench_callback.items.exclusions import excluded_rows
    from aptbench_callback.suites.aptbench.plan import cost, thin_coverage

    settings, items = _open(layers)
    lines: list[dict[str, Any]] = [
        {"task": task.name, "ability": task.ability, "domain": task.domain, "answer": task.answer}
        for task in items.tasks
    ]
    if model is None:
        for line, task in zip(lines, items.tasks, strict=True):
            line["rows"] = len(items.rows(task))
    else:
        plans = _plan(items, settings, model)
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
    if settings.exclude:
        excluded = excluded_rows(settings.exclude, items)
        for line in lines:
            line["excluded"] = len(excluded[line["task"]])
    if as_json:
        for line in lines:
            output.print_json(line)
        return
    shown = [key for key in lines[0] if not (model and key in ("domain", "answer"))]
    rows = [[_cell(line[key]) for key in shown] for line in lines]
    output.print_table([_HEADINGS.get(key, key) for key in shown], rows)
    if model:
        print(f"These cost at most {sum(line['tokens'] for line in lines):,} tokens an evaluation.")
    if items.manifest.note:
        output.print_text(items.manifest.note)


@app.command()
@with_settings("items", "prompts")
def prompts(layers: Layers, model: Model = None, as_json: JsonFlag = False) -> None:
    """Print what the model sees."""
    from aptbench_callback.base.log import logger
    from aptbench_callback.cli import output
    from aptbench_callback.items.exclusions import excluded_rows

    settings, items = _open(layers)
    if model is None and (settings.protocol == "fit" or settings.max_context):
        raise UsageError(
            "What fits depends on the tokenizer: give --model. "
            "Or give --protocol official, and no --max-context, for the paper's prompts."
        )
    excluded = excluded_rows(settings.exclude, items)
    if count := sum(map(len, excluded.values())):
        logger.info(f"{count:,} rows are excluded.")
    for line in (
        _fitted_prompts(items, settings, model) if model else _whole_prompts(items, settings)
    ):
        if line["row"] in excluded[line["task"]]:
            continue
        if as_json:
            output.print_json(line)
        else:
            skipped = f" (skipped: {line['skipped']})" if line["skipped"] else ""
            output.print_text(
                f"=== {line['task']} row {line['row']}{skipped}\n{line['prompt'] or ''}"
            )


def _whole_prompts(items: "ItemSet", settings: Settings) -> Iterator[dict[str, Any]]:
    from aptbench_callback.items.prompts import render
    from aptbench_callback.suites.aptbench.plan import limited

    chosen = [items.rows(task)[settings.row_slice] for task in items.tasks]
    if not any(chosen):
        raise UsageError(f"rows: no task has a row in {settings.rows}.")
    for task, rows in zip(items.tasks, chosen, strict=True):
        template = items.template(task)
        for item in limited(rows, settings.limit):
            prompt = render(template, item, len(template.shots))
            yield {"task": task.name, "row": item.row, "prompt": prompt, "skipped": None}


def _fitted_prompts(items: "ItemSet", settings: Settings, model: str) -> Iterator[dict[str, Any]]:
    from aptbench_callback.items.prompts import render

    for plan in _plan(items, settings, model):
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


def _open(layers: Layers) -> tuple[Settings, "ItemSet"]:
    from aptbench_callback.config.loading import load_settings
    from aptbench_callback.items.item_sets import open_items

    settings = load_settings(*layers)
    return settings, open_items(settings.items, settings.tasks)


def _plan(items: "ItemSet", settings: Settings, model: str) -> list["TaskPlan"]:
    from aptbench_callback.config.loading import choose_window
    from aptbench_callback.suites.aptbench.plan import plan_tasks
    from aptbench_callback.suites.codec import Codec
    from aptbench_callback.weights.loading import load_config, load_tokenizer, locate, model_window

    folder, trusted = locate(model, weights=False), settings.trust_remote_code
    has_config = (folder / "config.json").exists()
    window = choose_window(
        settings, model_window(load_config(folder, trusted)) if has_config else None
    )
    return plan_tasks(items, Codec(load_tokenizer(folder, trusted)), settings, window)


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{shots}: {rows:,}" for shots, rows in value.items())
    return f"{value:,}" if isinstance(value, int) else value or "none"

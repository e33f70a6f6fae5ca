"""`aptbench items audit`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from aptbench_callback.audit.checks import TaskAudit, audit_task
from aptbench_callback.audit.contamination import corpus_pieces, item_text, run_text, search_corpus
from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.cli.flags import JsonFlag, Layers, named_tokenizer, with_settings
from aptbench_callback.cli.output import print_json, print_table, print_text, progress_bar
from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.exclusions import Exclusions, TaskExclusions, digest
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.answers import shots_text
from aptbench_callback.trajectories.successful_runs import SuccessfulRuns

_ROWS_SHOWN = 12


@with_settings("items")
def audit(
    layers: Layers,
    corpus: Annotated[
        list[Path] | None,
        typer.Option(help="Training data to search: a file, a folder, or -. Repeatable."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A folder or hub model, for a corpus of tokens.")
    ] = None,
    leaks_only: Annotated[
        bool, typer.Option("--leaks-only", help="Report and exclude only what the corpus holds.")
    ] = False,
    write_exclude: Annotated[
        Path | None, typer.Option(help="Write the rows with findings here, for `exclude`.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check items for duplicates, unfair golds, shortcuts and overlap with training text."""
    settings = load_settings(*layers)
    if write_exclude and write_exclude.is_dir():
        raise UsageError(f"--write-exclude takes a file, and {write_exclude} is a folder.")
    if leaks_only and not corpus:
        raise UsageError("--leaks-only needs a --corpus to look in.")
    items = open_items(settings.items, settings.tasks)
    if not items.tasks and not (corpus and settings.trajectories):
        raise UsageError("There is nothing to audit. Give --items, or --trajectories and --corpus.")
    rows = {task.name: items.rows(task) for task in items.tasks}
    audits = {
        t.name: TaskAudit(t.name, len(rows[t.name]))
        if leaks_only
        else audit_task(items, t, rows[t.name])
        for t in items.tasks
    }
    runs: list[tuple[str, str, str]] = []  # the name, the hash and the cluster of each
    if corpus:
        loaded = named_tokenizer(tokenizer) if tokenizer else None
        pieces = corpus_pieces(corpus, loaded)
        texts = [item_text(item) for own in rows.values() for item in own]
        texts += [shots_text(items.template(task)) for task in items.tasks]
        if settings.trajectories:
            for run in SuccessfulRuns(settings.trajectories, settings.outcomes):
                texts.append(run_text(len(runs), run))
                runs.append((run.name, run.key, run.cluster))
            audits["trajectories"] = TaskAudit("trajectories", len(runs))
        with progress_bar("Searching", "MiB") as progress:
            places = search_corpus(texts, pieces, loaded, progress)
        for own in audits.values():
            own.findings["in_corpus"] = {}
        for index, place in sorted(places.items()):
            task, row, *_ = texts[index]
            name = "" if task in rows else f"{runs[row][0]}: "
            audits[task].findings["in_corpus"][row] = name + place
    elif settings.trajectories:
        logger.info("Trajectories are audited only for contamination: give --corpus.")
    if as_json:
        for own in audits.values():
            print_json(_line(own))
    else:
        _print([*audits.values()])
    if write_exclude:
        tasks = {n: TaskExclusions(digest=digest(rows[n]), rows=audits[n].reasons()) for n in rows}
        found = [runs[row] for row in audits["trajectories"].reasons()] if runs else []
        left_out = {key: ["in_corpus"] for _, key, _ in found}
        clusters = sorted({cluster for *_, cluster in found})
        Exclusions(tasks=tasks, runs=left_out, clusters=clusters).write(write_exclude)
        count = sum(len(own.reasons()) for own in audits.values())
        logger.info(f"Rows listed: {count:,}. To leave them out, set exclude to {write_exclude}.")


def _line(own: TaskAudit) -> dict[str, Any]:
    return {
        "task": own.name,
        "rows": own.rows,
        "findings": {
            kind: [{"row": row, "detail": seen} for row, seen in found.items()]
            for kind, found in own.findings.items()
        },
        "letters": own.letters,
        "chance": own.chance,
        "shortcuts": own.shortcuts,
        "strong_shortcuts": own.strong_shortcuts(),
    }


def _print(audits: Sequence[TaskAudit]) -> None:
    counts = [[own.name, f"{own.rows:,}", f"{len(own.reasons()):,}"] for own in audits]
    print_table(["task", "rows", "with findings"], counts)
    print()
    for own in audits:
        for kind, found in own.findings.items():
            if rows := [str(row) for row in found]:
                rest = f" and {len(rows) - _ROWS_SHOWN:,} more" * (len(rows) > _ROWS_SHOWN)
                shown = ", ".join(rows[:_ROWS_SHOWN]) + rest
                print_text(f"{own.name}, {kind.replace('_', ' ')}: rows {shown}")
        if own.name == "trajectories":  # a run's number says nothing without its file
            for place in list(own.findings["in_corpus"].values())[:_ROWS_SHOWN]:
                print_text(f"  {place}")
        if own.letters:
            letters = ", ".join(f"{letter} {count:,}" for letter, count in own.letters.items())
            print_text(f"{own.name}, gold letters: {letters}")
    if choices := [own for own in audits if own.shortcuts]:
        strong = [own.strong_shortcuts() for own in choices]
        table = [["chance", *(f"{own.chance:.1f}" for own in choices)]]
        for name in choices[0].shortcuts:
            marked = zip(choices, strong, strict=True)
            cells = [f"{own.shortcuts[name]:.1f}{' !' * (name in names)}" for own, names in marked]
            table.append([name.replace("_", " "), *cells])
        print()
        print_table(["without the question", *(own.name for own in choices)], table)
        if any(strong):
            print("! beats chance by 7 points or more, and by more than luck would.")

"""`aptbench items audit`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from aptbench_callback.audit.checks import TaskAudit, audit_task
from aptbench_callback.audit.contamination import (
    CorpusSearch,
    Probes,
    corpus_files,
    item_probes,
    run_probes,
)
from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.cli.flags import JsonFlag, Layers, with_settings
from aptbench_callback.cli.output import print_json, print_table, print_text
from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.exclusions import Exclusions, TaskExclusions, digest
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.trajectories.successful_runs import SuccessfulRuns

_ROWS_SHOWN = 12


@with_settings("items")
def audit(
    layers: Layers,
    corpus: Annotated[
        list[Path] | None,
        typer.Option(help="Training text to search: a file, a folder, or -. Repeatable."),
    ] = None,
    write_exclude: Annotated[
        Path | None, typer.Option(help="Write the rows with findings here, for `exclude`.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check items for duplicates, unfair golds, shortcuts and overlap with training text."""
    settings, files = load_settings(*layers), corpus_files(corpus or [])
    if write_exclude and write_exclude.is_dir():
        raise UsageError(f"--write-exclude takes a file, and {write_exclude} is a folder.")
    items = open_items(settings.items, settings.tasks)
    if not items.tasks and not (files and settings.trajectories):
        raise UsageError("There is nothing to audit. Give --items, or --trajectories and --corpus.")
    rows = {task.name: items.rows(task) for task in items.tasks}
    audits = [audit_task(items, task, rows[task.name]) for task in items.tasks]
    probes = [item_probes(item) for own in rows.values() for item in own] if files else []
    runs: list[tuple[str, str]] = []  # the name and the hash of each
    if settings.trajectories and files:
        for run in SuccessfulRuns(settings.trajectories, settings.outcomes):
            runs.append((run.name, run.key))
            probes.append(run_probes(run.transcript))
        audits.append(TaskAudit("trajectories", len(runs)))
    elif settings.trajectories:
        logger.info("Trajectories are audited only for contamination: give --corpus.")
    if files:
        _search(audits, probes, files)
    found = audits[-1].findings["in_corpus"] if runs else {}
    found |= {row: f"{runs[row][0]}: {place}" for row, place in found.items()}
    if as_json:
        for own in audits:
            print_json(_line(own))
    else:
        _print(audits)
    if write_exclude:
        tasks = {
            own.name: TaskExclusions(digest=digest(rows[own.name]), rows=own.reasons())
            for own in audits[: len(rows)]
        }
        left_out = {runs[row][1]: ["in_corpus"] for row in found}
        Exclusions(tasks=tasks, runs=left_out).write(write_exclude)
        count = sum(len(own.reasons()) for own in audits)
        logger.info(f"Rows listed: {count:,}. To leave them out, set exclude to {write_exclude}.")


def _search(audits: Sequence[TaskAudit], probes: list[Probes], files: Sequence[Path]) -> None:

    search, console = CorpusSearch(probes), Console(stderr=True)
    for file in track(files, "Searching", console=console, disable=not console.is_terminal):
        search.read(file)
    rows = [(own, row) for own in audits for row in range(own.rows)]
    for own in audits:
        own.findings["in_corpus"] = {}
    for index, place in sorted(search.found.items()):
        own, row = rows[index]
        own.findings["in_corpus"][row] = place
    logger.info(f"Searched {search.bytes_read:,} bytes. Rows found: {len(search.found):,}.")
    if search.too_short:
        logger.warning(f"Rows too short to look for: {search.too_short:,}.")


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

"""`aptbench items audit`"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aptbench_callback.cli.flags import JsonFlag, Layers, with_settings

if TYPE_CHECKING:
    from aptbench_callback.items.audit.checks import TaskAudit

_ROWS_SHOWN = 12


@with_settings("items")
def audit(
    layers: Layers,
    corpus: Annotated[
        list[Path] | None,
        typer.Option(
            help="Training text to look for items in: a file, a folder, or -. Repeatable."
        ),
    ] = None,
    write_exclude: Annotated[
        Path | None, typer.Option(help="Write the rows with findings here, for `exclude`.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check items for duplicates, leaks, shortcuts and overlap with training text."""
    from aptbench_callback.base.errors import UsageError
    from aptbench_callback.base.log import logger
    from aptbench_callback.cli import output
    from aptbench_callback.config.loading import load_settings
    from aptbench_callback.items.audit.checks import audit_task
    from aptbench_callback.items.audit.corpus import corpus_files
    from aptbench_callback.items.exclusions import Exclusions, TaskExclusions, digest
    from aptbench_callback.items.item_sets import open_items

    settings, files = load_settings(*layers), corpus_files(corpus or [])
    if write_exclude and write_exclude.is_dir():
        raise UsageError(f"--write-exclude takes a file, and {write_exclude} is a folder.")
    items = open_items(settings.items, settings.tasks)
    audits = [audit_task(task, items.template(task), items.rows(task)) for task in items.tasks]
    if files:
        _search(audits, files)
    if as_json:
        for own in audits:
            output.print_json(_line(own))
    else:
        _print(audits)
    if write_exclude:
        tasks = {
            a.task.name: TaskExclusions(digest=digest(a.rows), rows=a.reasons()) for a in audits
        }
        Exclusions(tasks=tasks).write(write_exclude)
        count = sum(len(task.rows) for task in tasks.values())
        logger.info(f"To leave these {count:,} rows out, set exclude to {write_exclude}.")


def _search(audits: Sequence["TaskAudit"], files: Sequence[Path]) -> None:
    from rich.console import Console
    from rich.progress import track

    from aptbench_callback.base.log import logger
    from aptbench_callback.items.audit.corpus import CorpusSearch

    rows = [(own, item) for own in audits for item in own.rows]
    search, console = CorpusSearch([item for _, item in rows]), Console(stderr=True)
    for file in track(files, "Searching", console=console, disable=not console.is_terminal):
        search.read(file)
    for own in audits:
        own.findings["in_corpus"] = {}
    for index, place in sorted(search.found.items()):
        own, item = rows[index]
        own.findings["in_corpus"][item.row] = place
    logger.info(f"Found {len(search.found):,} items in {search.bytes_read:,} bytes of text.")
    if search.too_short:
        logger.warning(f"{search.too_short:,} items are too short to look for.")


def _line(own: "TaskAudit") -> dict[str, Any]:
    return {
        "task": own.task.name,
        "rows": len(own.rows),
        "findings": {
            kind: [{"row": row, "detail": seen} for row, seen in found.items()]
            for kind, found in own.findings.items()
        },
        "letters": own.letters,
        "chance": own.chance,
        "shortcuts": own.shortcuts,
        "strong_shortcuts": own.strong_shortcuts(),
    }


def _print(audits: Sequence["TaskAudit"]) -> None:
    from aptbench_callback.cli.output import print_table, print_text

    kinds = list(audits[0].findings)
    counts = [[len(own.rows), *map(len, own.findings.values())] for own in audits]
    print_table(
        ["task", "rows", *(kind.replace("_", " ") for kind in kinds)],
        [[a.task.name, *(f"{n:,}" for n in row)] for a, row in zip(audits, counts, strict=True)],
    )
    print()
    for own in audits:
        for kind, found in own.findings.items():
            if rows := [str(row) for row in found]:
                shown = ", ".join(rows[:_ROWS_SHOWN] + ["…"] * (len(rows) > _ROWS_SHOWN))
                print_text(f"{own.task.name}, {kind.replace('_', ' ')}: rows {shown}")
        if own.letters:
            letters = ", ".join(f"{letter} {count:,}" for letter, count in own.letters.items())
            print_text(f"{own.task.name}, gold letters: {letters}")
    if choices := [own for own in audits if own.shortcuts]:
        strong = [own.strong_shortcuts() for own in choices]
        table = [["chance", *(f"{own.chance:.1f}" for own in choices)]]
        for name in choices[0].shortcuts:
            marked = zip(choices, strong, strict=True)
            cells = [f"{own.shortcuts[name]:.1f}{' !' * (name in names)}" for own, names in marked]
            table.append([name.replace("_", " "), *cells])
        print()
        print_table(["without the question", *(own.task.name for own in choices)], table)
        if any(strong):
            print("! beats chance by 7 points or more, and by more than luck would.")

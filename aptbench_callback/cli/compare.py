"""`aptbench compare` and `aptbench report`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.cli.flags import JsonFlag
from aptbench_callback.cli.output import print_json, print_paragraphs, print_table, print_text
from aptbench_callback.reports import verdicts as words
from aptbench_callback.reports.results_tables import comparison_lines, usual_changes
from aptbench_callback.reports.run_report import Report
from aptbench_callback.stats.compare import Comparison, largest_changes
from aptbench_callback.stats.curves import open_mixes
from aptbench_callback.trackers.console import number

app = typer.Typer()

Alignment = Literal["step", "tokens", "final"]
Runs = Annotated[
    list[str], typer.Argument(help="Run folders, RUN@STEP, or NAME=GLOB for the seeds of a mix.")
]
By = Annotated[
    Alignment, typer.Option(case_sensitive=False, help="What lines evaluations up between runs.")
]
Key = Annotated[str | None, typer.Option(help="The primary key. Default: overall_bpb.")]
NetOf = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="Also give each relative gain beyond that of this control."),
]
Exclude = Annotated[
    Path | None, typer.Option(help="Leave out the items in this file, as `items audit` writes it.")
]
Last = Annotated[int, typer.Option(min=1, help="The last common evaluations to average.")]


@app.command()
def compare(
    runs: Runs,
    by: By = "step",
    key: Key = None,
    last: Last = 3,
    net_of: NetOf = None,
    exclude: Exclude = None,
    changes: Annotated[
        int | None, typer.Option(min=0, help="List the items that changed most. For steps: 10.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say which of two runs or mixes is better, or rank more of them."""
    mixes = open_mixes(runs)
    if changes and len(mixes) > 2:
        raise UsageError("--changes is for two runs or mixes.")
    comparison = Comparison(mixes, by=by, key=key, last=last, net_of=net_of, exclude=exclude)
    changes = usual_changes(comparison) if changes is None else changes
    if not as_json:
        return _print_comparison(comparison, changes)
    for note in comparison.notes():
        logger.info(note)
    for line in comparison_lines(comparison, changes):
        print_json(line)


@app.command()
def report(
    runs: Runs,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The HTML file, or a PNG or SVG file alone.")
    ] = Path("report.html"),
    by: By = "step",
    key: Key = None,
    last: Last = 3,
    net_of: NetOf = None,
    exclude: Exclude = None,
    title: Annotated[str, typer.Option(help="A title for the page and its picture.")] = "",
    as_json: JsonFlag = False,
) -> None:
    """Write the answer, curves, tasks and items as an offline page, and its picture as a PNG."""
    made = Report(open_mixes(runs), by=by, key=key, last=last, net_of=net_of, exclude=exclude)
    picture = made.write(output, title)
    if as_json:
        print_json({"file": str(output), "picture": picture and str(picture)})
    else:
        print_paragraphs([made.answer.headline, *made.answer.lines])
        print_text(f"Wrote {' and '.join(dict.fromkeys(map(str, [output, picture or output])))}.")


def _print_comparison(comparison: Comparison, changes: int) -> None:
    headline, lines = words.answer(comparison)
    print_paragraphs([headline, *lines])
    if len(comparison.mixes) == 2:
        print_paragraphs(["", words.legend(comparison)])
    for table in words.tables(comparison):
        print()
        print_table(*table)
    changed = largest_changes(comparison, changes) if changes else []
    if changes:
        print("\nThe items that changed most:" if changed else "\nNo item changed.")
    for change in changed:
        (a, b), scores = change.records, (number(comparison.key, n) for n in (change.a, change.b))
        print_paragraphs(["", "{}: from {} to {}".format(change.title, *scores)])
        asked = " ".join(change.question.split()) * (a.gold is not None)
        asked = asked if len(asked) <= 240 else f"{asked[:80]} … {asked[-160:]}"
        names = ("question", "right answer", "A said", "B said")
        texts = zip(names, (asked, a.gold, a.prediction, b.prediction), strict=True)
        print_paragraphs([f"  {name}: {words.brief(text, 250)}" for name, text in texts if text])
    if notes := comparison.notes():
        print_paragraphs(["", *notes])

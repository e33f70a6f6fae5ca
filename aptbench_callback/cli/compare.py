"""`aptbench compare` and `aptbench report`"""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.cli.flags import JsonFlag
from aptbench_callback.cli.output import print_json, print_paragraphs, print_table, print_text
from aptbench_callback.reports import verdicts as words
from aptbench_callback.reports.run_report import Report
from aptbench_callback.stats.compare import Comparison, Verdict, largest_changes
from aptbench_callback.stats.curves import open_mixes
from aptbench_callback.trackers.console import number

app = typer.Typer()


class Alignment(StrEnum):
    step = "step"
    tokens = "tokens"
    final = "final"


Runs = Annotated[
    list[str], typer.Argument(help="Run folders, or NAME=GLOB for the seeds of one mix.")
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
    by: By = Alignment.step,
    key: Key = None,
    last: Last = 3,
    net_of: NetOf = None,
    exclude: Exclude = None,
    changes: Annotated[
        int, typer.Option(min=0, help="Also list this many items that changed most.")
    ] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Say which of two runs or mixes is better, or rank more of them."""
    mixes = open_mixes(runs)
    if len(mixes) < 2:
        raise UsageError("Name at least two runs or mixes.")
    if changes and len(mixes) > 2:
        raise UsageError("--changes is for two runs or mixes.")
    comparison = Comparison(mixes, by=by.value, key=key, last=last, net_of=net_of, exclude=exclude)
    (comparison_json if as_json else comparison_text)(comparison, changes)


@app.command()
def report(
    runs: Runs,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The HTML file, or a PNG or SVG file alone.")
    ] = Path("report.html"),
    by: By = Alignment.step,
    key: Key = None,
    last: Last = 3,
    net_of: NetOf = None,
    exclude: Exclude = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the answer, curves, tasks and items as an offline page, and its picture as a PNG."""
    made = Report(open_mixes(runs), by=by.value, key=key, last=last, net_of=net_of, exclude=exclude)
    picture = made.write(output)
    if as_json:
        print_json({"file": str(output), "picture": picture and str(picture)})
    else:
        print_paragraphs([made.answer.headline, *made.answer.lines])
        print_text(f"Wrote {' and '.join(dict.fromkeys(map(str, [output, picture or output])))}.")


def comparison_text(comparison: Comparison, changes: int) -> None:
    headline, lines = words.answer(comparison)
    print_paragraphs([headline, *lines])
    if len(comparison.mixes) == 2:
        print_paragraphs(["", words.legend(comparison)])
    for table in words.tables(comparison):
        print()
        print_table(*table)
    if found := _changes(comparison, changes):
        rows = [
            [
                f"{change['task']}, row {change['row']}",
                *(number(comparison.key, change[side]) for side in "ab"),
                *(
                    words.brief(change[text], 60)
                    for text in ("gold", "prediction_a", "prediction_b")
                ),
            ]
            for change in found
        ]
        print()
        print_table(["changed most", "A", "B", "right answer", "A said", "B said"], rows)
    if notes := comparison.notes():
        print_paragraphs(["", *notes])


def comparison_json(comparison: Comparison, changes: int) -> None:
    for note in (notes := comparison.notes()):
        logger.info(note)
    steps = comparison.recent_steps
    if len(comparison.mixes) > 2:
        for rank, standing in enumerate(comparison.ranking(), start=1):
            line = {"rank": rank, "name": standing.mix.name, "seeds": len(standing.mix.seeds)}
            line |= {"key": comparison.key, "steps": steps, "score": standing.score}
            line |= {"ties": standing.names("unclear"), "better_than": standing.names("b")}
            against = {other.name: _verdict_json(verdict) for other, verdict in standing.against}
            line["leaks"] = _leaks_json(comparison)
            print_json(
                line | {"about": words.about([standing]), "against": against, "notes": notes}
            )
        return
    recent = {
        verdict.key: _verdict_json(verdict) | {"steps": steps} for verdict in comparison.recent()
    }
    for point, verdicts in zip(comparison.lined, comparison.by_point(), strict=True):
        for verdict in verdicts:
            line = {"step": point[0].step, "tokens": point[0].tokens, **_verdict_json(verdict)}
            line["names"] = [mix.name for mix in comparison.mixes]
            if point is comparison.lined[-1]:
                line["recent"] = recent[verdict.key]
                if verdict.key == comparison.key:
                    line |= {"notes": notes, "changes": _changes(comparison, changes)}
                    line["leaks"] = _leaks_json(comparison)
            print_json(line)


def _leaks_json(comparison: Comparison) -> dict[str, Any]:
    gap = comparison.gap_on_leaked(0, 1) if len(comparison.mixes) == 2 else None
    counts = {"left_out": len(comparison.leaked), "unchecked_runs": comparison.unchecked_runs()}
    return counts | {"difference": gap}


def _verdict_json(verdict: Verdict) -> dict[str, Any]:
    return {name: value for name, value in asdict(verdict).items() if name != "net" or value}


def _changes(comparison: Comparison, count: int) -> list[dict[str, Any]]:
    return [
        {
            **change.records[0].model_dump(include={"task", "row", "gold"}),
            "a": change.a,
            "b": change.b,
            "prediction_a": change.records[0].prediction,
            "prediction_b": change.records[1].prediction,
        }
        for change in (largest_changes(comparison, count) if count else [])
    ]

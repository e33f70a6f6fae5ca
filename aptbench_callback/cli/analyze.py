"""`aptbench analyze`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from aptbench_callback.base.log import logger
from aptbench_callback.cli.flags import JsonFlag
from aptbench_callback.cli.output import print_json, print_paragraphs, print_table
from aptbench_callback.reports.analysis import Analysis, Correlation, write_analysis
from aptbench_callback.reports.models import gather

app = typer.Typer()


@app.command()
def analyze(
    inputs: Annotated[list[Path], typer.Argument(help="Run folders, and CSV files of scores.")],
    against: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The downstream score to predict.")
    ] = None,
    max_prompt_tokens: Annotated[
        int, typer.Option(min=1, help="Also correlate runs without prompts of more tokens.")
    ] = 16384,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Plot it all in this HTML file.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Correlate scores with a downstream score and with size, as the paper does."""
    analysis = Analysis(gather(inputs, max_prompt_tokens), against)
    if output:
        write_analysis(output, analysis)
    if as_json:
        return _print_json(analysis)
    for table in (analysis.correlation_table(), analysis.placement_table()):
        if table.rows:
            print_table(*table)
            print()
    plots = f"Wrote {output}." if output else "For plots, add --output analysis.html."
    print_paragraphs([*analysis.notes, plots])


def _print_json(analysis: Analysis) -> None:
    for note in analysis.notes:
        logger.info(note)
    for finding in analysis.findings:
        line = {"key": finding.key, "source": "aptbench" if finding.is_ours else "table"}
        downstream = _fields(finding.downstream) or {"n": 0, "pearson": None, "spearman": None}
        places = analysis.places(finding.key)
        print_json(line | downstream | {"size": _fields(finding.size), "places": places})


def _fields(correlation: Correlation | None) -> dict[str, Any] | None:
    if correlation is None:
        return None
    fields: dict[str, Any] = {"n": correlation.n}
    for name, found in {"pearson": correlation.pearson, "spearman": correlation.spearman}.items():
        fields |= {name: found.value, f"{name}_low": found.low, f"{name}_high": found.high}
    return fields

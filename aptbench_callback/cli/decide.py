"""Commands that draw conclusions from run folders. None of them imports torch."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.cli.flags import JsonFlag, Layers, Run, with_settings

app = typer.Typer()


class Alignment(StrEnum):
    step = "step"
    tokens = "tokens"
    final = "final"


class PlotAxis(StrEnum):
    step = "step"
    tokens = "tokens"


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
Last = Annotated[int, typer.Option(min=1, help="The last common evaluations to average.")]


@app.command()
def compare(
    runs: Runs,
    by: By = Alignment.step,
    key: Key = None,
    last: Last = 3,
    net_of: NetOf = None,
    changes: Annotated[
        int, typer.Option(min=0, help="Also list this many items that changed most.")
    ] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Say which of two runs or mixes is better, or rank more of them."""
    from aptbench_callback.cli import conclusions
    from aptbench_callback.stats.compare import Comparison
    from aptbench_callback.stats.curves import open_mixes

    mixes = open_mixes(runs)
    if len(mixes) < 2:
        raise UsageError("Name at least two runs or mixes.")
    if changes and len(mixes) > 2:
        raise UsageError("--changes is for two runs or mixes.")
    comparison = Comparison(mixes, by=by.value, key=key, last=last, net_of=net_of)
    (conclusions.comparison_json if as_json else conclusions.comparison_text)(comparison, changes)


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
    as_json: JsonFlag = False,
) -> None:
    """Write the answer, curves, tasks and items as an offline page, and its picture as a PNG."""
    from aptbench_callback.cli.output import print_json, print_paragraphs, print_text
    from aptbench_callback.reports.run_report import Report
    from aptbench_callback.stats.curves import open_mixes

    made = Report(open_mixes(runs), by=by.value, key=key, last=last, net_of=net_of)
    picture = made.write(output)
    if as_json:
        print_json({"file": str(output), "picture": picture and str(picture)})
    else:
        print_paragraphs([made.answer.headline, *made.answer.lines])
        print_text(f"Wrote {' and '.join(dict.fromkeys(map(str, [output, picture or output])))}.")


@app.command()
def forecast(
    source: Annotated[
        Path, typer.Argument(metavar="RUN_OR_CSV", help="A run folder, or a CSV file of its curve.")
    ],
    key: Annotated[str | None, typer.Option(help="The score. Default: overall_bpb.")] = None,
    step_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A CSV file's column of steps.")
    ] = None,
    rate_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Its column of learning rates.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Forecast a score at the end of the learning-rate schedule, with a 95% interval."""
    from aptbench_callback.cli.conclusions import print_forecast
    from aptbench_callback.reports.curve_table import read_history
    from aptbench_callback.reports.verdicts import chosen_key, few_tasks
    from aptbench_callback.stats.curves import like_curves
    from aptbench_callback.stats.forecast import history_of
    from aptbench_callback.store.run_folder import RunFolder

    if source.is_dir():
        if step_column or rate_column:
            raise UsageError("--step-column and --rate-column are for a CSV file.")
        [curve] = like_curves([RunFolder.open(source)])
        key = chosen_key(curve, key)
        tasks = few_tasks(*curve.evaluations[-1].scores[key].task_counts)
        print_forecast(history_of(curve, key), tasks, as_json)
    else:
        history = read_history(source, key or "overall_bpb", step_column, rate_column)
        print_forecast(history, "", as_json)


@app.command()
@with_settings("stop")
def replay(run: Run, layers: Layers, as_json: JsonFlag = False) -> None:
    """Show where a stop rule would have ended a run. Flags override the run's own settings."""
    from aptbench_callback.cli import conclusions
    from aptbench_callback.config.loading import load_settings
    from aptbench_callback.stats.curves import like_curves
    from aptbench_callback.stats.stopping import baseline_for, looks
    from aptbench_callback.store.run_folder import RunFolder

    [curve] = like_curves([RunFolder.open(run)])
    training = curve.run.last_training()
    # A new threshold replaces the run's own, of either kind: the forecast rule takes only one.
    thresholds = dict.fromkeys(["early_stop.target", "early_stop.min_delta"])
    unset = thresholds if thresholds.keys() & layers[-1].keys() else None
    settings = load_settings(training.settings if training else None, unset, *layers)
    if settings.early_stop.rule is None:
        raise UsageError("This run had no stop rule. Name one with --early-stop-rule.")
    found = list(looks(curve, settings, baseline_for(curve, settings)))
    conclusions.print_looks(found, settings.early_stop, curve, as_json)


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
    from aptbench_callback.cli import conclusions
    from aptbench_callback.reports.analysis import Analysis
    from aptbench_callback.reports.models import gather

    analysis = Analysis(gather(inputs, max_prompt_tokens), against)
    if output:
        from aptbench_callback.reports.analysis_page import write_analysis

        write_analysis(output, analysis)
    if as_json:
        conclusions.analysis_json(analysis)
    else:
        conclusions.analysis_text(analysis, output)


@app.command()
def workspace(
    entity: Annotated[str, typer.Option(help="The W&B team or user.")],
    project: Annotated[str, typer.Option(help="The W&B project.")],
    by: Annotated[PlotAxis, typer.Option(case_sensitive=False, help="The x axis.")] = PlotAxis.step,
    loss: Annotated[str, typer.Option(help="The key of your loss.")] = "train/loss",
    loss_axis: Annotated[str | None, typer.Option(help="Its x axis. Default: Trainer's.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the charts only.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Add a W&B workspace with loss and the abilities side by side."""
    from aptbench_callback.cli.output import only_ours_on_stdout, print_json, print_table
    from aptbench_callback.trackers.wandb.workspace import build_workspace, save_workspace

    with only_ours_on_stdout():
        built = build_workspace(entity, project, by=by.value, loss=loss, loss_axis=loss_axis)
        url = None if dry_run else save_workspace(built)
    charts = [{"section": s.name, "x": p.x, "y": p.y} for s in built.sections for p in s.panels]
    if as_json:
        print_json({"url": url, "charts": charts})
    elif url:
        print(url)
    else:
        print_table(
            ["section", "x", "y"], [[c["section"], c["x"], ", ".join(c["y"])] for c in charts]
        )

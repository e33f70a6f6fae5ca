"""`aptbench forecast` and `aptbench replay`"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.cli.flags import JsonFlag, Layers, Run, with_settings
from aptbench_callback.cli.output import print_json, print_paragraphs, print_table
from aptbench_callback.config.loading import load_settings
from aptbench_callback.config.settings import EarlyStopSettings
from aptbench_callback.reports.curve_table import read_history
from aptbench_callback.reports.verdicts import chosen_key, few_tasks, forecast_answer
from aptbench_callback.stats.curves import Curve, like_curves
from aptbench_callback.stats.forecast import Forecast, NoForecastError, history_of
from aptbench_callback.stats.stopping import baseline_for, looks
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.console import number

app = typer.Typer()
_MEASURES = {
    "plateau": ["gain a period", "at most"],
    "target": ["recent mean", "at worst"],
    "futility": ["lead over the baseline", "at most"],
    "forecast": ["forecast end", "at best"],
}
_FORECAST_LINES = 10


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
    data_changes: Annotated[
        list[int] | None,
        typer.Option(metavar="STEP", min=1, help="Where the data changes. Repeatable."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Forecast a score at the end of the learning-rate schedule, with a 95% interval."""
    if source.is_dir():
        if step_column or rate_column:
            raise UsageError("--step-column and --rate-column are for a CSV file.")
        [curve] = like_curves([RunFolder.open(source)])
        key = chosen_key(curve, key)
        tasks = few_tasks(*curve.evaluations[-1].scores[key].task_counts)
        history = history_of(curve, key)
    else:
        history, tasks = read_history(source, key or "overall_bpb", step_column, rate_column), ""
    history = replace(history, data_changes=data_changes or history.data_changes)
    if history.is_finished:
        step, value = history.steps[-1], history.values[-1]
        note = f"The run has ended, so this is its score at step {step:,} and not a forecast."
        if as_json:
            line = {"key": history.key, "step": step, "value": value, "low": value, "high": value}
            print_json(line | {"notes": [note]})
        else:
            print_paragraphs([f"{history.key}{tasks} ended at {number(history.key, value)}.", note])
        return
    forecast = Forecast(history)
    if as_json:
        for point in forecast.path(_FORECAST_LINES):
            print_json({"key": history.key, **point._asdict(), "notes": forecast.notes()})
    else:
        headline, lines = forecast_answer(forecast, tasks)
        print_paragraphs([headline, *lines])


@app.command()
@with_settings("stop")
def replay(run: Run, layers: Layers, as_json: JsonFlag = False) -> None:
    """Show where a stop rule would have ended a run. Flags override the run's own settings."""
    [curve] = like_curves([RunFolder.open(run)])
    training = curve.run.last_training()
    # A new threshold replaces the run's own, of either kind: the forecast rule takes only one.
    thresholds = dict.fromkeys(["early_stop.target", "early_stop.min_delta"])
    unset = thresholds if thresholds.keys() & layers[-1].keys() else None
    settings = load_settings(training.settings if training else None, unset, *layers)
    if settings.early_stop.rule is None:
        raise UsageError("This run had no stop rule. Name one with --early-stop-rule.")
    rule, found = settings.early_stop, list(looks(curve, settings, baseline_for(curve, settings)))
    stop = next((look for look in found if look.stops), None)
    found = [look for look in found if not stop or look.step <= stop.step]
    if as_json:
        for look in found:
            line = {"rule": rule.rule, "key": rule.key, **asdict(look)}
            del line["open"], line["in_doubt"]
            print_json(line | {"reason": look.reason if look.stops else None})
        return
    if not found:
        reason = _why_no_look(rule, curve)
        print_paragraphs([f"The {rule.rule} rule would not have looked. {reason}"])
        return
    rows = [
        [str(look.step), f"{look.value:#.4g}", "not known" if look.open else f"{look.bound:#.4g}"]
        for look in found
    ]
    print_table(["step", *_MEASURES[rule.rule or ""]], rows)
    last = curve.evaluations[-1]
    subject = f"The {rule.rule} rule on {rule.key}"
    subject += few_tasks(*last.scores[rule.key].task_counts)
    outcome = [f"{subject} would not have stopped this run."]
    if stop:
        outcome = [f"{subject} would have stopped this run.", stop.reason]
        if last.step > stop.step:
            score = number(rule.key, last.scores[rule.key].value)
            outcome.append(f"The run went on to step {last.step}, where {rule.key} was {score}.")
    elif any(look.open for look in found):
        outcome.append("It cannot stop a run while the learning-rate decay's gain is not known.")
    if doubted := [str(look.step) for look in found if look.in_doubt]:
        outcome.append(
            f"It could not stop the run at step {', '.join(doubted)}: the data was still to "
            "change, or an earlier forecast had missed the latest scores."
        )
    print_paragraphs(["", *outcome])


def _why_no_look(rule: EarlyStopSettings, curve: Curve) -> str:
    if rule.rule == "forecast":
        history = history_of(curve, rule.key)
        try:
            Forecast(history.up_to(history.end - 1))
        except NoForecastError as error:
            return str(error)
    return "Too few evaluations count."

"""What `compare`, `forecast`, `replay` and `analyze` print."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aptbench_callback.base.log import logger
from aptbench_callback.cli.output import print_json, print_paragraphs, print_table
from aptbench_callback.config.settings import EarlyStopSettings
from aptbench_callback.reports import verdicts as words
from aptbench_callback.stats.compare import Comparison, Verdict, largest_changes
from aptbench_callback.stats.curves import Curve
from aptbench_callback.stats.forecast import Forecast, History, NoForecastError, history_of
from aptbench_callback.stats.stopping import Look
from aptbench_callback.trackers.console import number

if TYPE_CHECKING:
    from aptbench_callback.reports.analysis import Analysis
    from aptbench_callback.reports.correlations import Correlation

_MEASURES = {
    "plateau": ["gain a window", "at most"],
    "target": ["recent mean", "at worst"],
    "futility": ["lead over the baseline", "at most"],
    "forecast": ["forecast end", "at best"],
}
_FORECAST_LINES = 10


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
            print_json(line)


def _verdict_json(verdict: Verdict) -> dict[str, Any]:
    return {name: value for name, value in asdict(verdict).items() if name != "net" or value}


def print_forecast(history: History, tasks: str, as_json: bool) -> None:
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
        headline, lines = words.forecast_answer(forecast, tasks)
        print_paragraphs([headline, *lines])


def print_looks(
    looks: Sequence[Look], rule: EarlyStopSettings, curve: Curve, as_json: bool
) -> None:
    stop = next((look for look in looks if look.stops), None)
    looks = [look for look in looks if not stop or look.step <= stop.step]
    if as_json:
        for look in looks:
            line = {"rule": rule.rule, "key": rule.key, **asdict(look)}
            del line["open"]
            print_json(line | {"reason": look.reason if look.stops else None})
        return
    if not looks:
        print_paragraphs(
            [f"The {rule.rule} rule would not have looked. {_why_no_look(rule, curve)}"]
        )
        return
    rows = [
        [str(look.step), f"{look.value:#.4g}", "not known" if look.open else f"{look.bound:#.4g}"]
        for look in looks
    ]
    print_table(["step", *_MEASURES[rule.rule or ""]], rows)
    last = curve.evaluations[-1]
    subject = f"The {rule.rule} rule on {rule.key}"
    subject += words.few_tasks(*last.scores[rule.key].task_counts)
    outcome = [f"{subject} would not have stopped this run."]
    if stop:
        outcome = [f"{subject} would have stopped this run.", stop.reason]
        if last.step > stop.step:
            score = number(rule.key, last.scores[rule.key].value)
            outcome.append(f"The run went on to step {last.step}, where {rule.key} was {score}.")
    elif any(look.open for look in looks):
        outcome.append("It cannot stop a run while the learning-rate decay's gain is not known.")
    print_paragraphs(["", *outcome])


def _why_no_look(rule: EarlyStopSettings, curve: Curve) -> str:
    if rule.rule == "forecast":
        history = history_of(curve, rule.key)
        try:
            Forecast(history.up_to(history.end - 1))
        except NoForecastError as error:
            return str(error)
    return "Too few evaluations count."


def analysis_text(analysis: "Analysis", page: Path | None) -> None:
    for table in (analysis.correlation_table(), analysis.placement_table()):
        if table.rows:
            print_table(*table)
            print()
    plots = f"Wrote {page}." if page else "For plots, add --output analysis.html."
    print_paragraphs([*analysis.notes, plots])


def analysis_json(analysis: "Analysis") -> None:
    for note in analysis.notes:
        logger.info(note)
    for finding in analysis.findings:
        line = {"key": finding.key, "source": "aptbench" if finding.is_ours else "table"}
        downstream = _fields(finding.downstream) or {"n": 0, "pearson": None, "spearman": None}
        places = analysis.places(finding.key)
        print_json(line | downstream | {"size": _fields(finding.size), "places": places})


def _fields(correlation: "Correlation | None") -> dict[str, Any] | None:
    if correlation is None:
        return None
    fields: dict[str, Any] = {"n": correlation.n}
    for name, found in {"pearson": correlation.pearson, "spearman": correlation.spearman}.items():
        fields |= {name: found.value, f"{name}_low": found.low, f"{name}_high": found.high}
    return fields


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

"""`aptbench show`, whose tables and lines `eval` and `watch` print too."""

import io
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, NamedTuple

import typer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.cli.flags import JsonFlag, Run
from aptbench_callback.cli.output import print_json, print_paragraphs, print_table, print_text
from aptbench_callback.reports.results_tables import load_results, to_csv
from aptbench_callback.reports.verdicts import without_empty_columns
from aptbench_callback.store.results import LEAKED, MERGED, Evaluation, ItemRecord, Score
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.base import UNREADABLE, Key
from aptbench_callback.suites.registry import featured_keys, key_info, suite_of, suites_of
from aptbench_callback.trackers.console import Table, log_line, merged_line, score_details

app = typer.Typer()
_MARKERS = "*+ox#"  # one for each curve of a chart
_TABLE_COLUMNS = 100


class _Curve(NamedTuple):
    key: Key
    values: dict[int, float]  # by step


@app.command()
def show(
    run: Run,
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the scores as CSV.")] = False,
    records: Annotated[
        bool, typer.Option("--items", help="With --csv: print the item records instead.")
    ] = False,
) -> None:
    """Print a run's evaluations."""
    if (as_json and as_csv) or (records and not as_csv):
        raise UsageError("Give --json, or --csv, or --csv with --items.")
    folder = RunFolder.open(run)
    if as_csv:
        results = load_results(run)
        text = to_csv(results.items if records else results.scores)
        if sys.stdout.isatty():
            print_text(text)
        else:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8", newline="")
            sys.stdout.write(text)
    elif as_json:
        for evaluation in folder.evaluations():
            print_evaluation_json(folder, evaluation)
    else:
        print_run(folder)


def print_log_line(run: RunFolder, evaluation: Evaluation) -> None:
    print_text(log_line(evaluation, {}))


def print_evaluation_json(run: RunFolder, evaluation: Evaluation, plain_keys: bool = False) -> None:
    """`plain_keys` is for a line that stands alone, which has no other series to be joined to."""
    name_of = str if plain_keys else evaluation.curve_name
    scores = {name_of(key): score for key, score in evaluation.scores.items()}
    items = run.items_unless_damaged(evaluation)
    lost = ["The file with its items is missing or damaged."] if scores and not items else []
    hidden = {"format", "scores", "method", "suffixes", "tasks", "weights_id"}
    hidden |= {name for name in ("forecast", "merged") if not getattr(evaluation, name)}
    print_json(
        {
            **evaluation.model_dump(exclude=hidden),
            **(evaluation.method.model_dump(exclude={"items"}) if evaluation.method else {}),
            "remarks": [*evaluation.remarks, *lost],
            "item_set": evaluation.method and evaluation.method.items,
            "scores": {key: score.value for key, score in scores.items()},
            "details": {key: _details_json(score) for key, score in scores.items()},
            "items": [_item_json(item) for item in items],
        }
    )


def print_scores(evaluation: Evaluation) -> None:
    assert evaluation.method is not None
    method, scores = evaluation.method, evaluation.scores
    print_paragraphs([f"Step {evaluation.step}: {method.describe()}."])
    print_text(f"Fingerprint {method.fingerprint}.\n")
    tables = {suite: table for suite in suites_of(method) if (table := suite.table(scores))}
    untabled = (name for name in scores if MERGED in name or suite_of(name, method) not in tables)
    keys = [key_info(name, method) for name in untabled]
    keys = [key for key in keys if not key.diagnostic]
    # Means have long coverage and tasks have long names, so one table would be too wide.
    for is_mean in (True, False):
        if shown := [key for key in keys if bool(scores[key.name].parts) == is_mean]:
            _print_keys(evaluation, shown)
    if any(scores[key.name].above_chance is False for key in keys):
        print("* The score is no better than chance.")
    if evaluation.merged:
        print_paragraphs([merged_line(evaluation.merged)])
    if method.comparable_with_paper:
        print("These scores are comparable with the paper's.")
    elif method.items == "official":
        print("Not comparable with the paper: that takes protocol=official and every row scored.")
    elif method.items != "none":
        print_paragraphs([method.note or "These are not APTBench scores."])
    for suite in suites_of(method):
        if table := tables.get(suite):
            print()
            key = next(name for name in scores if suite_of(name, method) is suite)
            title = table.headings[0] + evaluation.curve_name(key).removeprefix(key)
            print_table([title, *table.headings[1:]], table.rows)
        print_paragraphs([*(table.remarks if table else []), *filter(None, [suite.note])])


def _print_keys(evaluation: Evaluation, keys: Sequence[Key]) -> None:
    table = Table(["key", "score", "95% interval", "chance", "coverage", "unreadable"], [])
    for key in keys:
        score = evaluation.scores[key.name]
        interval, chance, coverage = score_details(key.name, score)
        share = evaluation.scores.get(f"{key.name}:{UNREADABLE}".removeprefix("overall:"))
        chance = chance.replace(" (no better)", "*")
        coverage = coverage if score.parts else coverage.removesuffix(" rows")
        cells = [key.format(score.value), interval, chance, coverage]
        unreadable = f"{share.value:.0f}%" if share else ""
        table.rows.append([evaluation.curve_name(key.name), *cells, unreadable])
    print_table(*without_empty_columns(table))
    print()


def print_run(run: RunFolder) -> None:
    evaluations = run.evaluations()
    scored = [evaluation for evaluation in evaluations if evaluation.status == "ok"]
    for evaluation in scored:
        run.has_items(evaluation)  # names a damaged file
    # Each curve is drawn once, with the series that it ends in.
    curves: dict[str, dict[str, _Curve]] = {e.series: {} for e in scored}
    by_name: dict[str, _Curve] = {}
    for evaluation in reversed(scored):
        for key in featured_keys(evaluation.scores):
            if (name := evaluation.curve_name(key)) not in by_name:
                by_name[name] = curves[evaluation.series][name] = _Curve(key_info(key), {})
            by_name[name].values.setdefault(evaluation.step, evaluation.scores[key].value)
    for series, last in {evaluation.series: evaluation for evaluation in scored}.items():
        if any(len(curve.values) > 1 for curve in curves[series].values()):
            _print_curves(curves[series])
        print_scores(last)
    for evaluation in evaluations:
        if evaluation.status != "ok":
            print_log_line(run, evaluation)
    if stop := next((evaluation.stop for evaluation in scored if evaluation.stop), None):
        print_paragraphs([f"The stop rule fired. {stop.reason}"])
    if not evaluations:
        print_text(f"{run.path} holds no evaluations yet.")


def _print_curves(curves: dict[str, _Curve]) -> None:
    """A chart and a table for each group of curves that share a unit and fit side by side."""
    from plotext import figure

    groups: list[dict[str, _Curve]] = []
    for kind in dict.fromkeys((key.unit, key.sign) for key, _ in curves.values()):
        groups.append({})
        for name in (name for name, (key, _) in curves.items() if (key.unit, key.sign) == kind):
            width = len("step 1000000") + sum(len(other) + 3 for other in (*groups[-1], name))
            if groups[-1] and (len(groups[-1]) == len(_MARKERS) or width > _TABLE_COLUMNS):
                groups.append({})
            groups[-1][name] = curves[name]
    for group in groups:
        figure.clear()
        for (_, values), marker in zip(group.values(), _MARKERS, strict=False):
            steps = sorted(values)
            figure.draw(figure.signal(steps, [values[s] for s in steps], marker=marker).lines())
        first = next(iter(group.values())).key
        direction = "lower" if first.lower_is_better else "higher"
        unit = first.unit.replace("%", "accuracy") or "score"
        figure.title(f"{unit} ({direction} is better)").plot_size(78, 18)
        print(figure.build().string(colorless=True).rstrip())
        legend = (f"{marker} {name}" for name, marker in zip(group, _MARKERS, strict=False))
        print_text(f"    {'   '.join(legend)}\n")
        rows = [
            [str(step), *(k.format(v[step]) if step in v else "" for k, v in group.values())]
            for step in sorted({step for curve in group.values() for step in curve.values})
        ]
        print_table(["step", *group], rows)
        print()


def _details_json(score: Score) -> dict[str, Any]:
    details = asdict(score) | {"above_chance": score.above_chance}
    del details["value"]
    return details


def _item_json(item: ItemRecord) -> dict[str, Any]:
    metrics = item.metrics
    return item.model_dump() | {
        "correct": bool(metrics["correct"]) if "correct" in metrics else None,
        "leaked": bool(metrics[LEAKED]) if LEAKED in metrics else None,
        "skipped": item.skips.get("accuracy"),
        "gold_bits": metrics.get("gold_bits"),
        "gold_bytes": int(metrics["gold_bytes"]) if "gold_bytes" in metrics else None,
    }

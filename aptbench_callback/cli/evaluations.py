"""What `eval`, `show` and `watch` print of evaluations."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from aptbench_callback.cli.output import print_json, print_paragraphs, print_table, print_text
from aptbench_callback.store.results import Evaluation, ItemRecord, Score
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.base import UNREADABLE, Key
from aptbench_callback.suites.registry import featured_keys, key_info, suite_of, suites_of
from aptbench_callback.trackers.console import log_line, score_details

_MARKERS = "*+ox#"  # one for each curve of a chart
_TABLE_COLUMNS = 100


def print_log_line(run: RunFolder, evaluation: Evaluation) -> None:
    print_text(log_line(evaluation, {}))


def print_evaluation_json(run: RunFolder, evaluation: Evaluation, plain_keys: bool = False) -> None:
    """`plain_keys` is for a line that stands alone, which has no other series to be joined to."""
    series = "" if plain_keys else evaluation.series
    scores = {key + series: score for key, score in evaluation.scores.items()}
    hidden = {
        "format",
        "scores",
        "method",
        "weights_id",
        *([] if evaluation.forecast else ["forecast"]),
    }
    print_json(
        {
            **evaluation.model_dump(exclude=hidden),
            **(evaluation.method.model_dump(exclude={"items"}) if evaluation.method else {}),
            "item_set": evaluation.method and evaluation.method.items,
            "scores": {key: score.value for key, score in scores.items()},
            "details": {key: _details_json(score) for key, score in scores.items()},
            "items": [_item_json(item) for item in run.items(evaluation)],
        }
    )


def print_scores(evaluation: Evaluation) -> None:
    assert evaluation.method is not None
    method, scores = evaluation.method, evaluation.scores
    print_paragraphs([f"Step {evaluation.step}: {method.describe()}."])
    print_text(f"Fingerprint {method.fingerprint}.\n")
    tables = {suite: table for suite in suites_of(method) if (table := suite.table(scores))}
    keys = [key_info(name, method) for name in scores if suite_of(name, method) not in tables]
    keys = [key for key in keys if not key.diagnostic]
    # Means have long coverage and tasks have long names, so one table would be too wide.
    for is_mean in (True, False):
        if shown := [key for key in keys if bool(scores[key.name].parts) == is_mean]:
            _print_keys(evaluation, shown)
    if any(scores[key.name].above_chance is False for key in keys):
        print("* The score is no better than chance.")
    if method.comparable_with_paper:
        print("These scores are comparable with the paper's.")
    elif method.items == "official":
        print("Not comparable with the paper: that takes protocol=official and every row scored.")
    elif method.items != "none":
        print_paragraphs([method.note or "These are not APTBench scores."])
    for suite in suites_of(method):
        if table := tables.get(suite):
            print()
            print_table([table.headings[0] + evaluation.series, *table.headings[1:]], table.rows)
        print_paragraphs([*(table.remarks if table else []), *filter(None, [suite.note])])


def _print_keys(evaluation: Evaluation, keys: Sequence[Key]) -> None:
    rows = [["key", "score", "95% interval", "chance", "coverage", "unreadable"]]
    for key in keys:
        score = evaluation.scores[key.name]
        interval, chance, coverage = score_details(key.name, score)
        share = evaluation.scores.get(f"{key.name}:{UNREADABLE}".removeprefix("overall:"))
        rows.append(
            [
                *(key.name + evaluation.series, key.format(score.value), interval),
                chance.replace(" (no better)", "*"),
                coverage if score.parts else coverage.removesuffix(" rows"),
                f"{share.value:.0f}%" if share else "",
            ]
        )
    used = [column for column in zip(*rows, strict=True) if any(column[1:])]
    headings, *cells = zip(*used, strict=True)
    print_table(headings, cells)
    print()


def print_run(run: RunFolder) -> None:
    evaluations = run.evaluations()
    scored = [evaluation for evaluation in evaluations if evaluation.status == "ok"]
    for series in dict.fromkeys(evaluation.series for evaluation in scored):
        own = [evaluation for evaluation in scored if evaluation.series == series]
        if len(own) > 1:
            _print_curves(own)
        print_scores(own[-1])
    for evaluation in evaluations:
        if evaluation.status != "ok":
            print_log_line(run, evaluation)
    if stop := next((evaluation.stop for evaluation in scored if evaluation.stop), None):
        print_paragraphs([f"The stop rule fired. {stop.reason}"])
    if not evaluations:
        print_text(f"{run.path} holds no evaluations yet.")


def _print_curves(evaluations: Sequence[Evaluation]) -> None:
    """A chart and a table for each group of keys that share a unit and fit side by side."""
    from plotext import figure

    series, groups = evaluations[0].series, list[list[Key]]()
    # From every evaluation, since a suite can be turned on or off in mid-run.
    keys = [*map(key_info, featured_keys(name for e in evaluations for name in e.scores))]
    for kind in dict.fromkeys((key.unit, key.sign) for key in keys):
        groups.append([])
        for key in (key for key in keys if (key.unit, key.sign) == kind):
            width = len("step 1000000") + sum(len(k.name + series) + 3 for k in (*groups[-1], key))
            if groups[-1] and (len(groups[-1]) == len(_MARKERS) or width > _TABLE_COLUMNS):
                groups.append([])
            groups[-1].append(key)
    for group in groups:
        curves = {
            key: {e.step: e.scores[key.name].value for e in evaluations if key.name in e.scores}
            for key in group
        }
        figure.clear()
        for values, marker in zip(curves.values(), _MARKERS, strict=False):
            figure.draw(figure.signal(list(values), list(values.values()), marker=marker).lines())
        direction = "lower" if group[0].lower_is_better else "higher"
        unit = group[0].unit.replace("%", "accuracy") or "score"
        figure.title(f"{unit} ({direction} is better)").plot_size(78, 18)
        print(figure.build().string(colorless=True).rstrip())
        legend = (f"{marker} {k.name}{series}" for k, marker in zip(group, _MARKERS, strict=False))
        print_text(f"    {'   '.join(legend)}\n")
        rows = [
            [str(e.step), *(k.format(v[e.step]) if e.step in v else "" for k, v in curves.items())]
            for e in evaluations
        ]
        print_table(["step", *(key.name + series for key in group)], rows)
        print()


def _details_json(score: Score) -> dict[str, Any]:
    details = asdict(score) | {"above_chance": score.above_chance}
    del details["value"]
    return details


def _item_json(item: ItemRecord) -> dict[str, Any]:
    metrics = item.metrics
    return item.model_dump() | {
        "correct": bool(metrics["correct"]) if "correct" in metrics else None,
        "skipped": item.skips.get("accuracy"),
        "gold_bits": metrics.get("gold_bits"),
        "gold_bytes": int(metrics["gold_bytes"]) if "gold_bytes" in metrics else None,
    }

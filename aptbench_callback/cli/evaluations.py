"""What `eval`, `show`, `watch` and `ladder` print of evaluations."""

from collections.abc import Sequence
from typing import Any

from aptbench_callback.cli.output import print_json, print_table, print_text
from aptbench_callback.items.tasks import ABILITIES
from aptbench_callback.store.results import Evaluation, ItemRecord
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.keys import BPB, LADDER, RELIABLE_TIER, UNREADABLE, is_ladder
from aptbench_callback.trackers import ladder_table
from aptbench_callback.trackers.console import log_line, number, score_details

_CURVE_KEYS = (
    *(name + metric for metric in ("", BPB) for name in (*ABILITIES, LADDER)),
    "control" + BPB,
    RELIABLE_TIER,
)


def print_log_line(run: RunFolder, evaluation: Evaluation) -> None:
    print_text(log_line(evaluation, {}))


def print_evaluation_json(run: RunFolder, evaluation: Evaluation, plain_keys: bool = False) -> None:
    """`plain_keys` is for a line that stands alone, which has no other series to be joined to."""
    series = "" if plain_keys else evaluation.series
    scores = {key + series: score for key, score in evaluation.scores.items()}
    print_json(
        {
            **evaluation.model_dump(exclude={"format", "scores", "method"}),
            **(evaluation.method.model_dump(exclude={"items"}) if evaluation.method else {}),
            "item_set": evaluation.method and evaluation.method.items,
            "scores": {key: score.value for key, score in scores.items()},
            "details": {
                key: score.model_dump(exclude={"value"}) | {"above_chance": score.above_chance}
                for key, score in scores.items()
            },
            "items": [_item_json(item) for item in run.items(evaluation)],
        }
    )


def print_scores(evaluation: Evaluation) -> None:
    assert evaluation.method is not None
    method = evaluation.method
    print_text(f"Step {evaluation.step}: {method.describe()}. Fingerprint {method.fingerprint}.")

    def unreadable(key: str) -> str:
        score = evaluation.scores.get(UNREADABLE if key == "overall" else f"{key}:{UNREADABLE}")
        return f"{score.value:.0f}%" if score else ""

    rows = [
        [
            key + evaluation.series,
            number(key, score.value),
            *score_details(key, score),
            unreadable(key),
        ]
        for key, score in evaluation.scores.items()
        if not key.endswith(UNREADABLE) and not (method.ladder and is_ladder(key))
    ]
    if rows:
        print_table(["key", "score", "95% interval", "chance", "coverage", "unreadable"], rows)
    if method.comparable_with_paper:
        print("These scores are comparable with the paper's.")
    elif method.items == "official":
        print("Not comparable with the paper: that takes protocol=official and every row scored.")
    elif method.items != "none":
        print_text(method.note or "These are not APTBench scores.")
    if method.ladder:
        print()
        headings = [LADDER + evaluation.series, *ladder_table.COLUMNS]
        print_table(headings, list(ladder_table.rows(evaluation.scores)))
        print(*ladder_table.remarks(evaluation.scores), sep="\n")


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
        print_text(f"The stop rule fired. {stop.reason}")
    if not evaluations:
        print_text(f"{run.path} holds no evaluations yet.")


def _print_curves(evaluations: Sequence[Evaluation]) -> None:
    from plotext import figure

    # The ladder and the control text can be turned on or off in mid-run.
    keys = [key for key in _CURVE_KEYS if any(key in e.scores for e in evaluations)]
    series = evaluations[0].series
    for title, plotted in (
        ("accuracy (higher is better)", [key for key in keys if key in (*ABILITIES, LADDER)]),
        ("bits per byte (lower is better)", [key for key in keys if key.endswith(BPB)]),
    ):
        figure.clear()
        markers = dict(zip(plotted, "*+ox#", strict=False))
        for key, marker in markers.items():
            values = {e.step: e.scores[key].value for e in evaluations if key in e.scores}
            curve = figure.signal(list(values), list(values.values()), marker=marker)
            figure.draw(curve.lines())
        if plotted:
            figure.title(title).plot_size(78, 18)
            print(figure.build().string(colorless=True).rstrip())
            print("    ", *(f"{marker} {key}{series}  " for key, marker in markers.items()), "\n")
    rows = [
        [str(e.step), *(number(k, e.scores[k].value) if k in e.scores else "" for k in keys)]
        for e in evaluations
    ]
    print_table(["step", *(key + series for key in keys)], rows)
    print()


def _item_json(item: ItemRecord) -> dict[str, Any]:
    metrics = item.metrics
    return item.model_dump() | {
        "correct": bool(metrics["correct"]) if "correct" in metrics else None,
        "skipped": item.skips.get("accuracy"),
        "gold_bits": metrics.get("gold_bits"),
        "gold_bytes": int(metrics["gold_bytes"]) if "gold_bytes" in metrics else None,
    }

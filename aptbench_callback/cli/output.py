"""What the commands print: tables and curves for people, JSON Lines for programs."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from aptbench_callback.records.results import Evaluation, ItemRecord, Score
from aptbench_callback.records.run_folder import RunFolder
from aptbench_callback.records.tasks import ABILITIES
from aptbench_callback.scoring.keys import BPB, UNREADABLE
from aptbench_callback.sinks.text import coverage, log_line, number

# Items and model output could hold escape sequences that a terminal would obey.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_CURVE_KEYS = (*ABILITIES, *(ability + BPB for ability in ABILITIES), "control" + BPB)


def only_ours_on_stdout() -> AbstractContextManager[Any]:
    return redirect_stdout(sys.stderr)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    line = bar.add_task("Scoring")

    def show(done: int, total: int) -> None:
        bar.start()
        bar.update(line, completed=done, total=total)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


def print_json(line: dict[str, Any]) -> None:
    print(json.dumps(line), flush=True)


def print_text(text: str) -> None:
    print(_harmless(text), flush=True)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(Text(heading), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_harmless(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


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
        [key + evaluation.series, number(key, score.value), *_details(key, score), unreadable(key)]
        for key, score in evaluation.scores.items()
        if not key.endswith(UNREADABLE)
    ]
    print_table(["key", "score", "95% interval", "chance", "coverage", "unreadable"], rows)
    if method.comparable_with_paper:
        print("These scores are comparable with the paper's.")
    elif method.items == "official":
        print("Not comparable with the paper: that takes protocol=official and every row scored.")
    else:
        print_text(method.note or "These are not APTBench scores.")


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
    if not evaluations:
        print_text(f"{run.path} holds no evaluations yet.")


def _print_curves(evaluations: Sequence[Evaluation]) -> None:
    from plotext import figure

    keys = [key for key in _CURVE_KEYS if key in evaluations[0].scores]
    series = evaluations[0].series
    for title, plotted in (
        ("accuracy (higher is better)", [key for key in keys if key in ABILITIES]),
        ("bits per byte (lower is better)", [key for key in keys if key.endswith(BPB)]),
    ):
        figure.clear()
        markers = dict(zip(plotted, "*+ox", strict=False))
        for key, marker in markers.items():
            values = [evaluation.scores[key].value for evaluation in evaluations]
            curve = figure.signal([e.step for e in evaluations], values, marker=marker)
            figure.draw(curve.lines())
        if plotted:
            figure.title(title).plot_size(78, 18)
            print(figure.build().string(colorless=True).rstrip())
            print("    ", *(f"{marker} {key}{series}  " for key, marker in markers.items()), "\n")
    rows = [[str(e.step), *(number(key, e.scores[key].value) for key in keys)] for e in evaluations]
    print_table(["step", *(key + series for key in keys)], rows)
    print()


def _details(key: str, score: Score) -> list[str]:
    interval = chance = ""
    if score.low is not None and score.high is not None:
        interval = f"{number(key, score.low)} to {number(key, score.high)}"
    if score.chance is not None:
        chance = number(key, score.chance) + ("" if score.above_chance else " (no better)")
    return [interval, chance, coverage(score)]


def _item_json(item: ItemRecord) -> dict[str, Any]:
    metrics = item.metrics
    return item.model_dump() | {
        "correct": bool(metrics["correct"]) if "correct" in metrics else None,
        "skipped": item.skips.get("accuracy"),
        "gold_bits": metrics.get("gold_bits"),
        "gold_bytes": int(metrics["gold_bytes"]) if "gold_bytes" in metrics else None,
    }


def _harmless(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)

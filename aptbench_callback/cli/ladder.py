"""`aptbench ladder`"""

import inspect
from collections.abc import Iterator, Sequence
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.cli.flags import Command, JsonFlag, Layers, with_settings

if TYPE_CHECKING:
    from aptbench_callback.records.results import Evaluation, ItemRecord

app = typer.Typer()

_ALONE = {"items": "none", "ladder": True, "control": None, "exclude": None}
_NO_FLAGS = ("ladder", "control", "exclude", "rows", "protocol", "rank_options")


def _without_aptbench_flags(command: Command) -> Command:
    @wraps(command)
    def trimmed(**arguments: Any) -> None:
        command(**arguments, **dict.fromkeys(_NO_FLAGS))

    kept = [p for p in inspect.signature(command).parameters.values() if p.name not in _NO_FLAGS]
    trimmed.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
    return trimmed


@app.command()
@_without_aptbench_flags
@with_settings("prompts", "model")
def ladder(
    model: Annotated[str, typer.Argument(help="A checkpoint folder or hub model.")],
    layers: Layers,
    output_dir: Annotated[
        Path | None, typer.Option(help="A run folder, to keep the scores and transcripts.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=0, help="Default: the checkpoint's own, or else 0.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A folder or hub model to take the tokenizer from.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Have a model play whole tool-use tasks, in six tiers."""
    from aptbench_callback.cli import output
    from aptbench_callback.records.config import load_settings
    from aptbench_callback.records.run_folder import RunFolder

    settings = load_settings(*layers, _ALONE, {"output_dir": output_dir} if output_dir else None)
    with TemporaryDirectory() as scratch:
        folder = Path(settings.output_dir or scratch)
        run = RunFolder.find(folder) or RunFolder(folder)
        with output.only_ours_on_stdout(), output.progress_bar() as progress:
            from aptbench_callback.sidecar.saved import evaluate_saved

            evaluation = evaluate_saved(
                model, run, settings, tokenizer=tokenizer, step=step, progress=progress
            )
        if evaluation.status != "ok":
            raise EvaluationError(evaluation.reason)
        lines = list(_tier_lines(evaluation, run.items(evaluation)))
    if as_json:
        for line in lines:
            output.print_json(line)
        return
    output.print_scores(evaluation)
    if played := [line for line in lines if line["episodes"]]:
        print()
        output.print_table(
            ["episodes that failed", *(f"tier {line['tier']}" for line in played)],
            [
                [why.replace("_", " "), *(str(line["failures"][why]) for line in played)]
                for why in played[0]["failures"]
            ],
        )


def _tier_lines(
    evaluation: "Evaluation", items: Sequence["ItemRecord"]
) -> Iterator[dict[str, Any]]:
    from aptbench_callback.ladder.episode import Failure
    from aptbench_callback.ladder.tiers import TIERS
    from aptbench_callback.scoring.keys import BPB, RELIABLE_TIER, tier_key

    reliable = evaluation.scores.get(RELIABLE_TIER)
    for tier in TIERS:
        key = tier_key(tier)
        success, bpb = evaluation.scores.get(key), evaluation.scores.get(key + BPB)
        own = [item for item in items if item.task == key]
        yield {
            "tier": tier,
            "episodes": success.scored if success else 0,
            "success": success and success.value,
            "low": success and success.low,
            "high": success and success.high,
            "bpb": bpb and bpb.value,
            "failures": {why.value: sum(item.failure == why for item in own) for why in Failure},
            "skipped": own[0].skips.get("accuracy"),
            "reliable_tier": reliable and int(reliable.value),
        }

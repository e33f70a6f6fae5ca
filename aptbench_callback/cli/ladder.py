"""`aptbench ladder`, which scores one saved model on the ladder alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.cli.flags import JsonFlag, Layers, Tokenizer, with_settings
from aptbench_callback.cli.scoring import Model, Step, score_model

if TYPE_CHECKING:
    from aptbench_callback.store.results import Evaluation, ItemRecord

app = typer.Typer()
_LADDER_ALONE = {"items": "none", "ladder": True, "control": None, "exclude": None}
_OF_OTHER_SUITES = ("rows", "protocol", "rank_options", "lm_eval_tasks")


@app.command()
@with_settings("prompts", "model", without={*_LADDER_ALONE, *_OF_OTHER_SUITES})
def ladder(
    model: Model,
    layers: Layers,
    output_dir: Annotated[
        Path | None, typer.Option(help="A run folder, to keep the scores and transcripts.")
    ] = None,
    step: Step = None,
    tokenizer: Tokenizer = None,
    as_json: JsonFlag = False,
) -> None:
    """Have a model play whole tool-use tasks, in six tiers."""
    from aptbench_callback.config.loading import load_settings
    from aptbench_callback.store.run_folder import RunFolder

    given = {"output_dir": output_dir} if output_dir else None
    settings = load_settings(*layers, _LADDER_ALONE, given)
    with TemporaryDirectory() as scratch:
        folder = Path(settings.output_dir or scratch)
        earlier = run.evaluations() if (run := RunFolder.find(folder)) else []
        if any(e.method and e.method.items != "none" for e in earlier):
            raise UsageError(
                f"{folder} holds APTBench results, which the ladder alone would push out of its "
                "reports. Name another folder, or score both with `aptbench eval --ladder`."
            )
        run, evaluation = score_model(model, folder, settings, tokenizer, step)
        if evaluation.status != "ok":
            raise EvaluationError(evaluation.reason)
        _print_tiers(evaluation, run.items(evaluation), as_json)


def _print_tiers(evaluation: "Evaluation", items: Sequence["ItemRecord"], as_json: bool) -> None:
    from aptbench_callback.cli.output import print_json, print_table
    from aptbench_callback.cli.show import print_scores

    lines = list(_tier_lines(evaluation, items))
    if as_json:
        for line in lines:
            print_json(line)
        return
    print_scores(evaluation)
    if played := [line for line in lines if line["episodes"]]:
        print()
        print_table(
            ["episodes that failed", *(f"tier {line['tier']}" for line in played)],
            [
                [why.replace("_", " "), *(str(line["failures"][why]) for line in played)]
                for why in played[0]["failures"]
            ],
        )


def _tier_lines(
    evaluation: "Evaluation", items: Sequence["ItemRecord"]
) -> Iterator[dict[str, Any]]:
    from aptbench_callback.suites.base import BPB
    from aptbench_callback.suites.ladder.episode import Failure
    from aptbench_callback.suites.ladder.scores import RELIABLE_TIER, tier_key
    from aptbench_callback.suites.ladder.tiers import TIERS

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

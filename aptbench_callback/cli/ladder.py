"""`aptbench ladder`, which scores one saved model on the ladder alone."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.cli.flags import JsonFlag, Layers, Tokenizer, with_settings
from aptbench_callback.cli.scoring import Model, Step, score_model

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
    from aptbench_callback.cli.output import print_json, print_table
    from aptbench_callback.cli.show import print_scores
    from aptbench_callback.config.loading import load_settings
    from aptbench_callback.store.run_folder import RunFolder
    from aptbench_callback.suites.ladder.suite import tier_lines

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
        lines = list(tier_lines(evaluation.scores, run.items(evaluation)))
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

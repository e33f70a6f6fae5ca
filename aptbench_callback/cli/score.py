"""`aptbench eval` and `aptbench ladder`, which score one saved model."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.cli.flags import JsonFlag, Layers, Tokenizer, with_settings
from aptbench_callback.config.settings import Settings

if TYPE_CHECKING:
    from aptbench_callback.store.results import Evaluation
    from aptbench_callback.store.run_folder import RunFolder

app = typer.Typer()
Model = Annotated[str, typer.Argument(help="A checkpoint folder or hub model.")]
Step = Annotated[int | None, typer.Option(min=0, help="Default: the checkpoint's own, or else 0.")]

_LADDER_ALONE = {"items": "none", "ladder": True, "control": None, "exclude": None}


@app.command("eval")
@with_settings("items", "prompts", "model")
def evaluate(
    model: Model,
    layers: Layers,
    output_dir: Annotated[Path | None, typer.Option(help="The run folder.")] = None,
    step: Step = None,
    tokenizer: Tokenizer = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a checkpoint folder or hub model."""
    from aptbench_callback.cli.evaluations import print_evaluation_json, print_scores
    from aptbench_callback.config.loading import load_settings

    settings = load_settings(*layers, {"output_dir": output_dir} if output_dir else None)
    if settings.output_dir is None:
        raise UsageError("output_dir: name a run folder with --output-dir.")
    run, evaluation = _score(model, Path(settings.output_dir), settings, tokenizer, step)
    if as_json:
        print_evaluation_json(run, evaluation, plain_keys=True)
    elif evaluation.status == "ok":
        print_scores(evaluation)
    if evaluation.status != "ok":
        raise EvaluationError(evaluation.reason)


@app.command()
@with_settings("prompts", "model", without={*_LADDER_ALONE, "rows", "protocol", "rank_options"})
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
    from aptbench_callback.cli.ladder import print_tiers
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
        run, evaluation = _score(model, folder, settings, tokenizer, step)
        if evaluation.status != "ok":
            raise EvaluationError(evaluation.reason)
        print_tiers(evaluation, run.items(evaluation), as_json)


def _score(
    model: str, folder: Path, settings: Settings, tokenizer: str | None, step: int | None
) -> tuple["RunFolder", "Evaluation"]:
    from aptbench_callback.cli.output import only_ours_on_stdout, progress_bar
    from aptbench_callback.store.run_folder import RunFolder

    if devices := settings.sidecar.devices:  # now, since importing transformers may start CUDA
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, devices))
    run = RunFolder.find(folder) or RunFolder(folder)
    with only_ours_on_stdout(), progress_bar("Scoring", "tokens") as progress:
        from aptbench_callback.evaluation.saved_model import evaluate_saved

        return run, evaluate_saved(
            model, run, settings, tokenizer=tokenizer, step=step, progress=progress
        )

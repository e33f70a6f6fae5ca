"""The commands that read saved weights: `eval`, `watch` and `merge`."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from aptbench_callback.backends.gpus import sidecar_devices
from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.cli.flags import JsonFlag, Layers, Tokenizer, with_settings
from aptbench_callback.cli.output import (
    only_ours_on_stdout,
    print_json,
    print_paragraphs,
    progress_bar,
)
from aptbench_callback.cli.show import print_evaluation_json, print_log_line, print_scores
from aptbench_callback.config.loading import load_settings
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder

app = typer.Typer()
Model = Annotated[str, typer.Argument(help="A checkpoint's folder or URL, or a hub model.")]
Step = Annotated[int | None, typer.Option(min=0, help="Default: the checkpoint's own, or else 0.")]
ModelConfig = Annotated[
    str | None,
    typer.Option(help="A folder or hub model, where the checkpoint has no Hugging Face config."),
]
Convert = Annotated[
    str | None,
    typer.Option(help="The trainer's own converter, as 'COMMAND {checkpoint} {output}'."),
]


@app.command("eval")
@with_settings("items", "prompts", "model")
def evaluate(
    model: Model,
    layers: Layers,
    output_dir: Annotated[Path | None, typer.Option(help="The run folder.")] = None,
    step: Step = None,
    revision: Annotated[
        str | None, typer.Option(help="A hub model's branch, tag or commit.")
    ] = None,
    tokenizer: Tokenizer = None,
    model_config: ModelConfig = None,
    convert: Convert = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a checkpoint folder or hub model."""
    settings = load_settings(*layers, {"output_dir": output_dir} if output_dir else None)
    if settings.output_dir is None:
        raise UsageError("output_dir: name a run folder with --output-dir.")
    folder = Path(settings.output_dir)
    more = {"model_config": model_config, "convert": convert, "revision": revision}
    run, evaluation = score_model(model, folder, settings, tokenizer, step, **more)
    if as_json:
        print_evaluation_json(run, evaluation, plain_keys=True)
    elif evaluation.status == "ok":
        print_scores(evaluation)
    if evaluation.status != "ok":
        raise EvaluationError(evaluation.reason)


def score_model(
    model: str,
    folder: Path,
    settings: Settings,
    tokenizer: str | None,
    step: int | None,
    **more: Any,
) -> tuple[RunFolder, Evaluation]:
    settings = settings.with_devices(sidecar_devices(settings.sidecar))
    if devices := settings.sidecar.device_names:  # now, as importing transformers may start CUDA
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    run = RunFolder.find(folder) or RunFolder(folder)
    with only_ours_on_stdout(), progress_bar("Scoring", "tokens") as progress:
        from aptbench_callback.evaluation.saved_model import evaluate_saved

        return run, evaluate_saved(
            model, run, settings, tokenizer=tokenizer, step=step, progress=progress, **more
        )


@app.command()
@with_settings("items", "prompts", "model", "sidecar", "stop")
def watch(
    folder: Annotated[
        str, typer.Argument(help="A run folder, or checkpoints: a folder, a URL or hf://ORG/MODEL.")
    ],
    layers: Layers,
    output_dir: Annotated[
        Path | None, typer.Option(help="For checkpoints: the run folder. Default: FOLDER/aptbench.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Score what is there, and end.")] = False,
    pattern: Annotated[
        str | None,
        typer.Option(help="Only checkpoints with such names, as in 'stage1-*' or 'model_{step}'."),
    ] = None,
    tokenizer: Tokenizer = None,
    model_config: ModelConfig = None,
    convert: Convert = None,
    wandb_project: Annotated[
        str | None, typer.Option(help="Log live to a W&B run of its own, in [ENTITY/]PROJECT.")
    ] = None,
    tensorboard: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the curves for TensorBoard to DIR/aptbench."),
    ] = None,
    mlflow_experiment: Annotated[
        str | None, typer.Option(help="Log live to an MLflow run of its own, in this experiment.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a run's exports, or a folder of checkpoints, as they appear."""
    from aptbench_callback.sidecar.watch import LogTo, watch_folder

    report = print_evaluation_json if as_json else print_log_line
    reading = {"tokenizer": tokenizer, "model_config": model_config, "convert": convert}
    log_to = LogTo(report, wandb_project, tensorboard, mlflow_experiment)
    # A job script ends it with SIGTERM, and W&B must still get its last rows.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        watch_folder(folder, output_dir, layers, reading, log_to, once=once, pattern=pattern)
    finally:
        signal.signal(signal.SIGTERM, usual)


@app.command()
def merge(
    folders: Annotated[list[Path], typer.Argument(help="Checkpoints, or a run scored with merge.")],
    output_dir: Annotated[Path, typer.Option(help="The Hugging Face folder to write.")],
    dtype: Annotated[
        str, typer.Option(help="float32 or bfloat16. Default: the config's.")
    ] = "auto",
    tokenizer: Tokenizer = None,
    model_config: ModelConfig = None,
    trust_remote_code: Annotated[bool, typer.Option(help="Let the model's own code run.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the plain mean of checkpoints as a Hugging Face folder."""
    from aptbench_callback.evaluation.merging import write_mean

    settings = load_settings({"dtype": dtype, "trust_remote_code": trust_remote_code})
    with only_ours_on_stdout():
        reading = {"tokenizer": tokenizer, "model_config": model_config}
        names = write_mean(folders, output_dir.absolute(), settings, reading)
    if as_json:
        print_json({"folder": str(output_dir), "merged": names})
    else:
        print_paragraphs([f"Wrote the mean of {', '.join(names)} to {output_dir}."])

"""`aptbench watch`, which scores a run's exports or a trainer's checkpoints as they appear."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from aptbench_callback.cli.flags import (
    Convert,
    JsonFlag,
    Layers,
    ModelConfig,
    Tokenizer,
    with_settings,
)

app = typer.Typer()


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
    from aptbench_callback.cli.evaluations import print_evaluation_json, print_log_line
    from aptbench_callback.sidecar.outputs import LogTo
    from aptbench_callback.sidecar.watch import watch_folder

    report = print_evaluation_json if as_json else print_log_line
    reading = {"tokenizer": tokenizer, "model_config": model_config, "convert": convert}
    log_to = LogTo(wandb_project, tensorboard, mlflow_experiment)
    # A job script ends it with SIGTERM, and W&B must still get its last rows.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        watch_folder(
            folder, output_dir, layers, report, reading, log_to, once=once, pattern=pattern
        )
    finally:
        signal.signal(signal.SIGTERM, usual)

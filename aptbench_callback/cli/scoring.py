"""The commands that read saved weights: `eval`, `ladder`, `watch` and `merge`."""

import os
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from aptbench_callback.backends.gpus import sidecar_devices
from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.cli.flags import JsonFlag, Layers, Tokenizer, with_settings
from aptbench_callback.cli.output import (
    only_ours_on_stdout,
    print_json,
    print_paragraphs,
    print_table,
    progress_bar,
)
from aptbench_callback.cli.show import print_evaluation_json, print_log_line, print_scores
from aptbench_callback.config.loading import load_settings
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.ladder.suite import tier_lines

app = typer.Typer()
_LADDER_ALONE = {"items": "none", "ladder": True, "control": None, "exclude": None}
_OF_OTHER_SUITES = ("rows", "protocol", "rank_options", "lm_eval_tasks")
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
    run, evaluation = _score_model(model, folder, settings, tokenizer, step, **more)
    if as_json:
        print_evaluation_json(run, evaluation, plain_keys=True)
    elif evaluation.status == "ok":
        print_scores(evaluation)
    if evaluation.status != "ok":
        raise EvaluationError(evaluation.reason)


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
        run, evaluation = _score_model(model, folder, settings, tokenizer, step)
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


def _score_model(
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

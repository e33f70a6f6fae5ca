"""`aptbench watch`, which scores a run's exports or a trainer's checkpoints as they appear."""

from pathlib import Path
from typing import Annotated

import typer

from aptbench_callback.cli.flags import JsonFlag, Layers, Tokenizer, with_settings

app = typer.Typer()


@app.command()
@with_settings("items", "prompts", "model", "sidecar")
def watch(
    folder: Annotated[Path, typer.Argument(help="A run folder, or a folder of checkpoints.")],
    layers: Layers,
    output_dir: Annotated[
        Path | None, typer.Option(help="For checkpoints: the run folder. Default: FOLDER/aptbench.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Score what is there, and end.")] = False,
    tokenizer: Tokenizer = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a run's exports, or a folder of checkpoints, as they appear."""
    from aptbench_callback.cli.evaluations import print_evaluation_json, print_log_line
    from aptbench_callback.sidecar.watch import watch_folder

    report = print_evaluation_json if as_json else print_log_line
    watch_folder(folder, output_dir, layers, report, tokenizer=tokenizer, once=once)

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.processes import collect_less_often
from aptbench_callback.cli import build, decide, items, ladder, score, watch
from aptbench_callback.cli.flags import JsonFlag, Layers, Run, with_settings

app = typer.Typer(
    help="APTBench curves for base models: planning, action and atomic abilities.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(items.app, name="items")
for group in (score, watch, ladder, decide, build):
    app.add_typer(group.app)


@app.command()
def demo(
    output_dir: Annotated[Path, typer.Option(help="The run folder.")] = Path("runs/demo"),
    as_json: JsonFlag = False,
) -> None:
    """Train a tiny model with the callback, and show its curves. Needs no network or account."""
    from aptbench_callback.cli import output

    with output.only_ours_on_stdout():
        from aptbench_callback.cli.demo import train_tiny_model

        train_tiny_model(output_dir)
    show(output_dir, as_json=as_json)


@app.command()
def show(
    run: Run,
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the scores as CSV.")] = False,
    records: Annotated[
        bool, typer.Option("--items", help="With --csv: print the item records instead.")
    ] = False,
) -> None:
    """Print a run's evaluations."""
    from aptbench_callback.cli.evaluations import print_evaluation_json, print_run
    from aptbench_callback.store.run_folder import RunFolder

    if (as_json and as_csv) or (records and not as_csv):
        raise UsageError("Give --json, or --csv, or --csv with --items.")
    folder = RunFolder.open(run)
    if as_csv:
        from aptbench_callback.cli.output import print_text
        from aptbench_callback.reports.results_tables import load_results, to_csv

        results = load_results(run)
        text = to_csv(results.items if records else results.scores)
        if sys.stdout.isatty():
            print_text(text)
        else:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8", newline="")
            sys.stdout.write(text)
    elif as_json:
        for evaluation in folder.evaluations():
            print_evaluation_json(folder, evaluation)
    else:
        print_run(folder)


@app.command()
def sync(
    run: Run,
    run_id: Annotated[
        str | None, typer.Option(help="The W&B run. Default: the one last logged to, or a new one.")
    ] = None,
    project: Annotated[str | None, typer.Option(help="The W&B project.")] = None,
    entity: Annotated[str | None, typer.Option(help="The W&B team or user.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Publish the results that a W&B run does not have yet."""
    from aptbench_callback.cli import output
    from aptbench_callback.store.run_folder import RunFolder
    from aptbench_callback.trackers.wandb.sync import sync_run

    with output.only_ours_on_stdout():
        run_id, count = sync_run(RunFolder.open(run), run_id=run_id, project=project, entity=entity)
    if as_json:
        output.print_json({"run_id": run_id, "published": count})
    else:
        print(f"Published {count} new results to the W&B run {run_id}.")


@app.command()
@with_settings("items", "prompts", "model")
def doctor(
    layers: Layers,
    model: Annotated[
        str | None, typer.Option(help="Your model's folder or hub name. No weights are needed.")
    ] = None,
    output_dir: Annotated[Path | None, typer.Option(help="Where the run folder will be.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check this machine: versions, GPUs, items, disk, and a real start, swap and score."""
    from dataclasses import asdict

    from aptbench_callback.base.log import only_warnings
    from aptbench_callback.cli import output
    from aptbench_callback.config.loading import load_settings
    from aptbench_callback.doctor import CHECKS, examine

    settings = load_settings(*layers, {"output_dir": output_dir} if output_dir else None)
    failed = []
    for name in CHECKS:
        with output.only_ours_on_stdout(), only_warnings():
            check = examine(name, settings, model)
        failed += [check.check] * (check.status == "failed")
        if as_json:
            output.print_json(asdict(check))
        else:
            output.print_text(f"{check.status:8}{check.check:10}{check.detail}")
    if failed:
        raise EvaluationError(f"These checks failed: {', '.join(failed)}.")


def main() -> None:
    collect_less_often()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Chinese items on an ASCII terminal
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="aptbench")
    except (UsageError, EvaluationError, OSError) as error:
        print(f"aptbench: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)

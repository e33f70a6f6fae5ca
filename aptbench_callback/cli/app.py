import io
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import only_warnings
from aptbench_callback.base.processes import collect_less_often
from aptbench_callback.cli import analyze, build, compare, forecast, items, mix, scoring, show
from aptbench_callback.cli.flags import JsonFlag, Layers, Run, with_settings
from aptbench_callback.cli.output import only_ours_on_stdout, print_json, print_table, print_text
from aptbench_callback.config.loading import load_settings
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.wandb import build_workspace, save_workspace, sync_run

_Axis = Literal["step", "tokens"]
app = typer.Typer(
    help="APTBench curves for base models: planning, action and atomic abilities.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(items.app, name="items")
for group in (scoring, show, compare, forecast, mix, analyze, build):
    app.add_typer(group.app)


@app.command()
def demo(
    output_dir: Annotated[Path, typer.Option(help="The run folder.")] = Path("runs/demo"),
    as_json: JsonFlag = False,
) -> None:
    """Train a tiny model with the callback, and show its curves. Needs no network or account."""
    with only_ours_on_stdout():
        from aptbench_callback.cli.demo import train_tiny_model

        train_tiny_model(output_dir)
    show.show(output_dir, as_json=as_json)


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
    with only_ours_on_stdout():
        run_id, count = sync_run(RunFolder.open(run), run_id=run_id, project=project, entity=entity)
    if as_json:
        print_json({"run_id": run_id, "published": count})
    else:
        print(f"Published {count} new results to the W&B run {run_id}.")


@app.command()
def workspace(
    entity: Annotated[str, typer.Option(help="The W&B team or user.")],
    project: Annotated[str, typer.Option(help="The W&B project.")],
    by: Annotated[_Axis, typer.Option(case_sensitive=False, help="The x axis.")] = "step",
    loss: Annotated[str, typer.Option(help="The key of your loss.")] = "train/loss",
    loss_axis: Annotated[str | None, typer.Option(help="Its x axis. Default: Trainer's.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the charts only.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Add a W&B workspace with loss and the abilities side by side."""
    with only_ours_on_stdout():
        built = build_workspace(entity, project, by=by, loss=loss, loss_axis=loss_axis)
        url = None if dry_run else save_workspace(built)
    charts = [{"section": s.name, "x": p.x, "y": p.y} for s in built.sections for p in s.panels]
    if as_json:
        print_json({"url": url, "charts": charts})
    elif url:
        print(url)
    else:
        rows = [[chart["section"], chart["x"], ", ".join(chart["y"])] for chart in charts]
        print_table(["section", "x", "y"], rows)


@app.command()
@with_settings("items", "prompts", "model", "sidecar", without={"sidecar.restarts"})
def doctor(
    layers: Layers,
    model: Annotated[
        str | None, typer.Option(help="Your model's folder or hub name. No weights are needed.")
    ] = None,
    output_dir: Annotated[Path | None, typer.Option(help="Where the run folder will be.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check this machine: versions, GPUs, items, disk, and a real start, swap and score."""
    from aptbench_callback.doctor import CHECKS, examine

    settings = load_settings(*layers, {"output_dir": output_dir} if output_dir else None)
    failed = []
    for name in CHECKS:
        with only_ours_on_stdout(), only_warnings():
            check = examine(name, settings, model)
        failed += [check.check] * (check.status == "failed")
        if as_json:
            print_json(check._asdict())
        else:
            print_text(f"{check.status:8}{check.check:10}{check.detail}")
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

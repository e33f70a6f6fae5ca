"""W&B from outside the training job: `sync` publishes afterwards, and `watch` live."""

import hashlib
import math
import os
from typing import Any

from aptbench_callback.base.errors import UsageError
from aptbench_callback.items.tasks import ABILITIES
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.base import BPB
from aptbench_callback.trackers.base import AXIS, TOKENS, NewPoints, own_run_id, own_run_name
from aptbench_callback.trackers.wandb.tracker import Ledgers, RunWriter

# A job script hands these to the trainer and to `watch` alike.
_OF_THE_TRAINER = ("RUN_ID", "NAME", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "SERVICE")
_TRAINERS_AXES = {"step": "train/global_step", "tokens": "train/num_input_tokens_seen"}
_HEALTH = ("pause_s", "lag_steps", "time_share", "unreadable")


def sync_run(
    run: RunFolder, *, run_id: str | None, project: str | None, entity: str | None
) -> tuple[str, int]:
    """Returns the W&B run's id, and the number of results that it lacked."""
    ledgers = Ledgers(run)
    if last := ledgers.latest:
        known = last.run_id, last.project, last.entity
        if all(
            given in (None, own)
            for given, own in zip((run_id, project, entity), known, strict=True)
        ):
            run_id, project, entity = known
    with _open(run, id=run_id, project=project, entity=entity) as wandb_run:
        writer = RunWriter(wandb_run, run, ledgers)
        evaluations = map(NewPoints().of, run.evaluations())
        lacking = sum(writer.add(evaluation, evaluation.health) for evaluation in evaluations)
        writer.flush(free_below=math.inf)
    return wandb_run.id, lacking


def open_own_run(run: RunFolder, project: str) -> Any:
    """One W&B run for each run folder, never the trainer's: two writers would lose rows."""
    for name in _OF_THE_TRAINER:
        os.environ.pop(f"WANDB_{name}", None)
    entity, _, project = project.rpartition("/")
    digest = hashlib.sha256(f"{own_run_id(run)} {entity}/{project}".encode()).hexdigest()
    about = {"id": digest[:12], "name": own_run_name(run), "job_type": "eval"}
    return _open(run, project=project, entity=entity or None, **about)


def _open(run: RunFolder, **options: Any) -> Any:
    try:
        import wandb
    except ImportError as error:
        raise UsageError("This needs W&B: pip install 'aptbench-callback[wandb]'.") from error
    # The run's own page describes the training job, and not this machine.
    quiet = wandb.Settings(
        x_disable_meta=True, x_disable_stats=True, console="off", save_code=False
    )
    try:
        wandb_run = wandb.init(resume="allow", dir=run.path, settings=quiet, **options)
    except wandb.Error as error:
        raise UsageError(f"Cannot open the W&B run: {error}") from error
    if wandb_run.disabled:
        wandb_run.finish()
        raise UsageError("W&B is disabled here. Unset WANDB_MODE.")
    return wandb_run


def build_workspace(entity: str, project: str, *, by: str, loss: str, loss_axis: str | None) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise UsageError("workspace needs: pip install 'aptbench-callback[wandb]'.") from error
    axis = AXIS if by == "step" else TOKENS

    def plot(title: str, *keys: str, x: str = axis) -> Any:
        return panels.LinePlot(title=title, x=x, y=list(keys))

    def section(name: str, plots: list[Any], *, is_open: bool) -> Any:
        layout = workspaces.SectionLayoutSettings(columns=4, rows=(len(plots) + 3) // 4)
        return workspaces.Section(name=name, panels=plots, is_open=is_open, layout_settings=layout)

    def abilities(suffix: str) -> list[Any]:
        return [plot(key + suffix, f"aptbench/{key}{suffix}") for key in ABILITIES]

    def gap(key: str) -> Any:
        return plot(key, *(f"aptbench_baseline/{key}{end}" for end in ("", "_low", "_high")))

    curves = [plot("loss", loss, x=loss_axis or _TRAINERS_AXES[by]), *abilities(BPB)]
    curves += [plot("overall", "aptbench/overall"), *abilities("")]
    gaps = [gap(key + BPB) for key in ("overall", *ABILITIES)]
    health = [plot(name, f"aptbench_health/{name}") for name in _HEALTH]
    sections = [
        section("Loss and abilities", curves, is_open=True),
        section("This run minus its baseline", gaps, is_open=False),
        section("Cost and health", health, is_open=False),
    ]
    return workspaces.Workspace(entity=entity, project=project, name="APTBench", sections=sections)


def save_workspace(workspace: Any) -> str:
    """Returns its address. The project's other views stay as they are."""
    import wandb

    if (mode := wandb.setup().settings.mode) in ("offline", "dryrun", "disabled"):
        raise UsageError(f"W&B is {mode} here, and a workspace lives on its server. See --dry-run.")
    try:
        return workspace.save().url
    except Exception as error:  # its client raises many kinds
        raise UsageError(f"W&B did not save the workspace: {error}") from error

"""Publishes a run folder to W&B afterwards, from any machine that reaches it."""

import math

from aptbench_callback.base.errors import UsageError
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.wandb.published import Ledgers
from aptbench_callback.trackers.wandb.tracker import RunWriter


def sync_run(
    run: RunFolder, *, run_id: str | None, project: str | None, entity: str | None
) -> tuple[str, int]:
    """Returns the W&B run's id, and the number of results that it lacked."""
    try:
        import wandb
    except ImportError as error:
        raise UsageError("sync needs W&B: pip install 'aptbench-callback[wandb]'.") from error
    ledgers = Ledgers(run)
    if last := ledgers.latest:
        known = last.run_id, last.project, last.entity
        if all(
            given in (None, own)
            for given, own in zip((run_id, project, entity), known, strict=True)
        ):
            run_id, project, entity = known
    # The run's own page describes the training job, and not this machine.
    quiet = wandb.Settings(
        x_disable_meta=True, x_disable_stats=True, console="off", save_code=False
    )
    try:
        wandb_run = wandb.init(
            id=run_id, project=project, entity=entity, resume="allow", dir=run.path, settings=quiet
        )
    except wandb.Error as error:
        raise UsageError(f"Cannot open the W&B run: {error}") from error
    with wandb_run:
        if wandb_run.disabled:
            raise UsageError("W&B is disabled here. Unset WANDB_MODE.")
        writer = RunWriter(wandb_run, run, ledgers)
        lacking = sum(writer.add(evaluation, evaluation.health) for evaluation in run.evaluations())
        writer.flush(free_below=math.inf)
    return wandb_run.id, lacking

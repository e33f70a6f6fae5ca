"""What happens before the first step. All ranks leave it together, with the same outcome.

Only a `UsageError` reaches training. After any other fault, it goes on without evaluations.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from aptbench_callback.backends.runtime import choose_runtime
from aptbench_callback.base.errors import EvaluationError, UsageError, describe
from aptbench_callback.base.log import logger
from aptbench_callback.base.processes import in_background
from aptbench_callback.config.loading import choose_context, load_settings
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.download import UnreachableError
from aptbench_callback.sidecar.supervisor import Job
from aptbench_callback.stats.stopping import require_same_plan
from aptbench_callback.store.lineage import Attempt, Origin, Schedule, rolled_back
from aptbench_callback.store.run_folder import RunFolder, claim_folder
from aptbench_callback.store.spool import snapshots
from aptbench_callback.suites.registry import check_settings
from aptbench_callback.trackers.base import TrackerContext
from aptbench_callback.training.coordinator import Coordinator
from aptbench_callback.training.distributed import Ranks, wait_while
from aptbench_callback.training.placement import NoIdleGpuError, place, training_gpus, visible_gpus
from aptbench_callback.weights.live_model import describe_model
from aptbench_callback.weights.model_config import model_context
from aptbench_callback.weights.shards import Shard, find_shards, snapshot_bytes, unwrap
from aptbench_callback.weights.sizing import Sizing, export_dtype

Value = TypeVar("Value")
_FILE_VISIBLE_WITHIN_S = 10
_SHORTEST_LIMIT_S = 180  # more than rank 0 waits for its sidecar


@dataclass(frozen=True, kw_only=True)
class TrainerInfo:
    """The loop that drives a session. The defaults are those of a hand-written one."""

    model: Any
    tokenizer: Any
    optimizer: Any = None
    origin: Origin | None = None  # of the checkpoint that it resumes
    stamps: bool = False  # whether it saves an origin in each checkpoint
    planned_rates: Sequence[tuple[int, float]] = ()
    why_no_rates: str | None = None  # if reading them might have changed training
    position: int = 0  # among the callbacks of one Trainer, or the monitors of one loop
    reports_to: Sequence[str] = ()
    tensorboard: Path | None = None
    uses_all_gpus: bool = False
    is_trial: bool = False  # of a hyperparameter search
    schedule: Schedule | None = None
    is_training: Callable[[], bool] = lambda: True


@dataclass(frozen=True)
class RunContext:
    settings: Settings  # with the defaults that follow from the model's size
    run: RunFolder
    attempt: int
    launch_id: str
    has_start: bool  # whether an earlier launch took the starting weights
    dtype: str | None  # of snapshots
    coordinator: Coordinator | None = None  # on rank 0
    gathers: bool = False


def open_run(settings: Settings, trainer: TrainerInfo, step: int) -> RunContext | None:
    ranks = Ranks()
    shards: list[Shard] = []

    def inspect_model() -> list[str]:
        model = trainer.model
        if not hasattr(getattr(unwrap(model), "config", None), "to_json_string"):
            raise UsageError(f"The model must be a transformers model, not {type(model).__name__}.")
        if not hasattr(trainer.tokenizer, "save_pretrained"):
            raise UsageError("tokenizer: pass tokenizer=, or give the Trainer a processing_class.")
        shards.extend(find_shards(model, ranks.rank, ranks.world))
        return training_gpus(model, uses_all=trainer.uses_all_gpus)

    if (gpus := _from_all_ranks(ranks, inspect_model)) is None:
        return None
    opened = in_background(  # a download can outlast the process group's timeout
        lambda: None if ranks.rank else _launch(settings, trainer, step, shards, gpus)
    )
    deadline = time.monotonic() + max(settings.sidecar.timeout_s, _SHORTEST_LIMIT_S)
    wait_while(lambda: ranks.all_reduce_max(not opened.done() and time.monotonic() < deadline)[0])

    def describe_launch() -> dict[str, Any]:
        if not opened.done():
            opened.add_done_callback(_stop_late_launch)
            raise EvaluationError(
                "the items and the run folder were not ready in sidecar.timeout_s."
            )
        if (own := opened.result()) is None:
            return {}
        in_json = {"settings": own.settings.model_dump(), "run": str(own.run.path)}
        return vars(own) | in_json | {"coordinator": None}

    if (news := _from_all_ranks(ranks, describe_launch)) is None:
        return None
    if (context := opened.result()) is None:
        chosen = Settings.model_validate(news[0].pop("settings"))
        context = RunContext(chosen, RunFolder(Path(news[0].pop("run"))), **news[0])
    unfamiliar = any(shard.local is None for shard in shards)
    unseen, unfamiliar_anywhere = ranks.all_reduce_max(not _sees_run_folder(context), unfamiliar)
    if ranks.rank == 0 and (unseen or unfamiliar_anywhere):
        why = f"Not all ranks see {context.run.path}" if unseen else "This layout is unfamiliar"
        logger.warning(
            f"{why}, so rank 0 gathers each snapshot, and training pauses for its writes."
        )
    return replace(context, gathers=bool(unseen or unfamiliar_anywhere))


def _from_all_ranks(ranks: Ranks, work: Callable[[], Value]) -> list[Value] | None:
    """Raises any rank's UsageError on all. None after any other fault, on any rank."""
    try:
        own: dict[str, Any] = {"value": work()}
    except Exception as error:
        own = {"mistake" if isinstance(error, UsageError) else "fault": describe(error)}
    outcomes = ranks.all_gather_json(own)
    if mistakes := [outcome["mistake"] for outcome in outcomes if "mistake" in outcome]:
        raise UsageError(mistakes[0])
    if faults := [outcome["fault"] for outcome in outcomes if "fault" in outcome]:
        if ranks.rank == 0:
            logger.warning(f"Nothing will be evaluated, and training goes on: {faults[0]}")
        return None
    return [outcome["value"] for outcome in outcomes]


def _launch(
    settings: Settings, trainer: TrainerInfo, step: int, shards: list[Shard], gpus: list[list[str]]
) -> RunContext:
    """Rank 0's part, with the cheapest checks first. `gpus` are those of each rank."""
    devices, exports = [], settings.mode == "export"
    if not exports:
        with _no_mistake_on_resume(NoIdleGpuError, resuming=step > 0):
            devices = place(settings.sidecar, visible_gpus(), gpus)
        choose_runtime(settings, len(devices), devices)
    dtype = export_dtype(settings, on_gpu=bool(gpus[0] if exports else devices))
    count = sum(shard.numel for shard in shards)
    sizing = Sizing(count, snapshot_bytes(trainer.model, shards, dtype))
    # With the dtype, so that `watch` scores in the precision that was exported.
    settings = sizing.fill_in(settings).model_copy(update={"dtype": dtype or settings.dtype})
    fewest = 2 + (settings.merge or 0)
    if exports and fewest * sizing.snapshot_bytes > settings.export_limit_gb * 1e9:
        raise UsageError(
            f"export_limit_gb is {settings.export_limit_gb:g}, but it must hold at least {fewest} "
            f"snapshots of {sizing.snapshot_bytes / 1e9:.3g} GB."
        )
    assert settings.output_dir is not None
    run, lock = claim_folder(Path(settings.output_dir), trainer.origin, is_trial=trainer.is_trial)
    attempt, model = None, unwrap(trainer.model)
    try:
        previous = run.last_training() if step else None
        kept_context = previous.window if previous else None
        max_context = choose_context(settings, model_context(model.config), kept_context)
        _check_stop_rule(settings, run, trainer, previous)
        with _no_mistake_on_resume(UnreachableError, resuming=previous is not None):
            check_settings(settings)
        before = run.evaluations()
        attempt = run.begin_attempt(
            settings, max_context, step, trainer.schedule, trainer.origin, trainer.stamps
        )
        run.store_planned_rates(attempt.number, trainer.planned_rates)
        folder = run.model_folder(attempt.number)
        describe_model(folder, model, trainer.tokenizer, shards, trainer.optimizer)
        job = Job(run.path, attempt.number, settings, max_context, devices, settings.leaks)
        kept, has_start = {e.name for e in run.evaluations()}, _has_step(run, step)
        suffix = f"#{trainer.position + 1}" if trainer.position else ""
        log_to = TrackerContext(run, settings, suffix, trainer.reports_to, trainer.tensorboard)
        coordinator = Coordinator(job, step, lock, sizing, log_to)
        coordinator.start(model, trainer.is_training)
    except BaseException:
        if attempt:
            run.withdraw(attempt)
        lock.release()
        raise
    if set_aside := [evaluation for evaluation in before if evaluation.name not in kept]:
        logger.warning(
            f"Training starts at step {step}, so {len(set_aside)} earlier results, up to step "
            f"{set_aside[-1].step}, are set aside. Their files stay in {run.path}."
        )
    return RunContext(
        settings, run, attempt.number, attempt.launch_id, has_start, dtype, coordinator
    )


@contextmanager
def _no_mistake_on_resume(kind: type[UsageError], *, resuming: bool) -> Iterator[None]:
    """A requeued job has nobody watching, and must not die of the network or of its neighbours."""
    try:
        yield
    except kind as error:
        if resuming:
            raise EvaluationError(str(error)) from error
        raise


def _check_stop_rule(
    settings: Settings, run: RunFolder, trainer: TrainerInfo, previous: Attempt | None
) -> None:
    rule, problem = settings.early_stop, None
    forecasts = settings.forecast or rule.rule == "forecast"
    if forecasts and trainer.why_no_rates:
        logger.warning(f"There will be no forecast, since {trainer.why_no_rates}")
    elif forecasts and not trainer.planned_rates:
        problem = (
            "A forecast needs the learning-rate schedule, and this one cannot be read ahead. "
            "Use a LambdaLR scheduler, or give the monitor learning_rates."
        )
    try:
        if settings.baseline:
            baseline = RunFolder.open(Path(settings.baseline))
            if baseline.path.resolve() == run.path.resolve():
                raise UsageError(f"{baseline.path} is this run's own folder.")
            if rule.rule == "futility":
                require_same_plan(trainer.schedule, baseline)
    except UsageError as error:
        problem = f"baseline: {error}"
    if problem and not previous:
        raise UsageError(problem)
    if problem:  # a requeued job must not die of another run
        logger.warning(f"{problem} Training goes on.")
    if previous and rule.rule == "plateau":
        before = load_settings(previous.settings)
        intervals = {(one.every_steps, one.every_tokens) for one in (before, settings)}
        if len(intervals) > 1 and before.early_stop == rule:
            logger.warning(
                "The interval between evaluations has changed, and the plateau rule counts "
                "evaluations. Scale early_stop.min_delta or patience with it."
            )


def _has_step(run: RunFolder, step: int) -> bool:
    """Whether an earlier launch scored this step, or left it whole in the spool."""
    return any(e.step == step and e.status == "ok" for e in run.evaluations()) or any(
        s.step == step and s.is_whole() and not rolled_back(run.attempts(), s.attempt, s.step)
        for s in snapshots(run.spool)
    )


def _stop_late_launch(opened: Future[RunContext | None]) -> None:
    if not opened.exception() and (context := opened.result()) and context.coordinator:
        context.coordinator.stop()


def _sees_run_folder(context: RunContext) -> bool:
    """Whether this rank's folder is the one that rank 0 has just written to."""
    deadline = time.monotonic() + _FILE_VISIBLE_WITHIN_S
    while not (seen := context.run.holds(context.launch_id)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return seen

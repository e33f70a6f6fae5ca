"""What rank 0 does beyond the other ranks: it opens the run, and owns the sidecar and the sinks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.config.loading import choose_window
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.download import UnreachableError
from aptbench_callback.items.item_sets import official_manifest, open_items, select
from aptbench_callback.sidecar.messages import Job
from aptbench_callback.sidecar.supervisor import SpoolTakenError, Supervisor, lock_spool
from aptbench_callback.store.lineage import rolled_back
from aptbench_callback.store.results import Checkpoint, Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import snapshots
from aptbench_callback.suites.control import read_control
from aptbench_callback.training.collector import Collector
from aptbench_callback.training.publisher import Publisher
from aptbench_callback.training.stop_setup import (
    check_baseline,
    check_key,
    standing_stop,
    warn_of_new_cadence,
)
from aptbench_callback.training.trainer_info import TrainerInfo
from aptbench_callback.weights.live_model import describe_model
from aptbench_callback.weights.loading import model_window
from aptbench_callback.weights.shards import Shard

# Training waits this long for the sidecar to check the settings. Later refusals are warnings.
_PATIENCE_S = 120
# A checkpoint with Adam's state. Our files must never be why the run cannot save one.
_CHECKPOINT_BYTES_A_PARAMETER = 16


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        model: Any,
        tokenizer: Any,
        shards: Sequence[Shard],
        devices: list[str],
        step: int,
        host: TrainerInfo,
    ) -> None:
        assert settings.output_dir is not None
        self._settings = settings
        self.run = run = RunFolder(Path(settings.output_dir))
        self._snapshot_bytes = sum(shard.numel * shard.dtype.itemsize for shard in shards)
        self._reserve = disk_reserve(settings, sum(shard.numel for shard in shards))
        previous = run.last_training() if step else None
        self._check_settings(resuming=previous is not None)
        check_baseline(settings, run, host.schedule, resuming=previous is not None)
        warn_of_new_cadence(settings, previous)
        self.window = choose_window(
            settings, model_window(model.config), previous.window if previous else None
        )
        before = run.evaluations()
        self.attempt = run.begin_attempt(settings, self.window, step, host.schedule)
        try:
            number = self.attempt.number
            describe_model(run.model_folder(number), model, tokenizer, shards, host.optimizer)
            self.collector = Collector(run, number, settings.sidecar.timeout_s, host.is_training)
            kept = run.evaluations()
            self.publisher = Publisher(run, kept, settings, host)
            self.publisher.note_stop(standing_stop(settings, run))
            self.has_start = self._has(step, kept)
            self._start_sidecar(devices)
        except BaseException:
            run.withdraw(self.attempt)
            raise
        if set_aside := [evaluation for evaluation in before if evaluation not in kept]:
            logger.warning(
                f"Training starts at step {step}, so {len(set_aside)} earlier results, up to step "
                f"{set_aside[-1].step}, are set aside. Their files stay in {run.path}."
            )
        self.collector.start()

    def refusal(self, checkpoint: Checkpoint, *, last: bool) -> Evaluation | None:
        """The record of a step that should get no snapshot. Touches no file."""
        if reason := self.collector.stopped:
            return Evaluation.of(checkpoint, status="failed", reason=reason)
        # The slices, and the checkpoint that is assembled from them.
        if self.collector.free_bytes < (needed := 2 * self._snapshot_bytes) + self._reserve:
            reason = (
                f"The disk is too full: a snapshot needs {needed / 1e9:.3g} GB, and must leave "
                f"{self._reserve / 1e9:.3g} GB for the run's next checkpoint (min_free_gb)."
            )
            return Evaluation.of(checkpoint, status="failed", reason=reason)
        wanted = self.collector.held + (1 if last else 2)  # there is always room for the last step
        if not self.collector.supervisor and not self._within_export_limit(wanted):
            reason = "Unscored exports have reached export_limit_gb. `aptbench watch` makes room."
            return Evaluation.of(checkpoint, status="skipped", reason=reason)
        return None

    def _within_export_limit(self, count: int) -> bool:
        return count * self._snapshot_bytes <= self._settings.export_limit_gb * 1e9

    def _check_settings(self, *, resuming: bool) -> None:
        settings = self._settings
        for path in settings.controls.values():
            read_control(path)
        if settings.mode == "export" and not self._within_export_limit(2):
            raise UsageError(
                f"export_limit_gb is {settings.export_limit_gb:g}, but it must hold at least two "
                f"snapshots of {self._snapshot_bytes / 1e9:.3g} GB."
            )
        if settings.mode == "export" and settings.items == "official":
            # The download is for `watch` to do.
            check_key(settings, select(official_manifest().tasks, settings.tasks))
            return
        try:
            check_key(settings, open_items(settings.items, settings.tasks).tasks)
        except UnreachableError as error:
            if resuming:  # a requeued job has nobody watching, and must not die of the network
                raise EvaluationError(str(error)) from error
            raise

    def _start_sidecar(self, devices: list[str]) -> None:
        lock = None
        if self._settings.mode != "export":
            try:
                lock = lock_spool(self.run)
                self.collector.on_exit = lock.release
            except SpoolTakenError as error:
                logger.warning(f"{error} This job only exports, and logs that job's results.")
        job = Job(
            run=str(self.run.path),
            attempt=self.attempt.number,
            settings=self._settings.model_dump(),
            window=self.window,
            devices=devices,
            only_check=lock is None,
        )
        sidecar = self._settings.sidecar
        supervisor = Supervisor(self.run, job, sidecar, self.collector.report, keep_all=False)
        try:
            supervisor.wait_until_ready(_PATIENCE_S)
        except BaseException:
            self.collector.on_exit()
            raise
        if job.only_check:
            supervisor.close()
            logger.info(f"Exporting only. Score with `aptbench watch {self.run.path}`.")
        else:
            self.collector.supervisor = supervisor

    def _has(self, step: int, kept: Sequence[Evaluation]) -> bool:
        """Whether an earlier attempt scored this step, or left it whole in the spool."""
        attempts = self.run.attempts()
        return any(e.step == step and e.status == "ok" for e in kept) or any(
            s.step == step and s.has_ended() and not rolled_back(attempts, s.attempt, s.step)
            for s in snapshots(self.run.spool)
        )


def disk_reserve(settings: Settings, parameters: int) -> int:
    if settings.min_free_gb is None:
        return _CHECKPOINT_BYTES_A_PARAMETER * parameters
    return int(settings.min_free_gb * 1e9)

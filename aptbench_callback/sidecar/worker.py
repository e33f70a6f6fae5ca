"""The sidecar process: prepares the items, then scores each snapshot that it is told to."""

import shutil
import sys
import time
import traceback
from pathlib import Path
from typing import Any, TextIO

import torch
from transformers.utils.logging import disable_progress_bar

from aptbench_callback.base.errors import BackendError, EvaluationError, UsageError, describe
from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.evaluator import Evaluator
from aptbench_callback.evaluation.plan import EvalPlan
from aptbench_callback.sidecar.messages import Event, Job
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Layout, Snapshot, snapshots
from aptbench_callback.weights.assemble import assemble, layout_problem, skeleton
from aptbench_callback.weights.loading import load_config, load_tokenizer


class Worker:
    def __init__(self, job: Job, events: TextIO) -> None:
        self._job, self._events = job, events
        self._settings = load_settings(job.settings)
        self._run = RunFolder(Path(job.run))
        self._model_folder = self._run.model_folder(job.attempt)
        self._last_event = 0.0

    def serve(self, commands: TextIO) -> None:
        try:
            evaluator = self._prepare()
        except UsageError as error:
            self._send(Event(kind="refused", message=str(error)))
            return
        if evaluator is None:
            return
        try:
            for line in commands:
                event = self._score(evaluator, line.strip())
                if self._settings.sidecar.share:
                    evaluator.close()
                self._send(event)
        finally:
            evaluator.close()

    def _prepare(self) -> Evaluator | None:
        job, trusted = self._job, self._settings.trust_remote_code
        config = load_config(self._model_folder, trusted)
        warnings = self._check_live_model(config)
        tokenizer = load_tokenizer(self._model_folder, trusted)
        if job.only_check:
            if self._settings.items != "official":  # which is for `watch` to download
                vocabulary = config.get_text_config().vocab_size
                warnings += EvalPlan(self._settings, job.window, tokenizer, vocabulary).warnings
            self._send(Event(kind="ready", warnings=warnings))
            return None
        gpus = min(1, torch.cuda.device_count()) if job.devices is None else len(job.devices)
        evaluator = Evaluator(self._run, self._settings, job.window, tokenizer, config, gpus)
        warnings += evaluator.warnings
        self._send(Event(kind="ready", message=evaluator.summary, warnings=warnings))
        return evaluator

    def _check_live_model(self, config: Any) -> list[str]:
        if not (path := self._model_folder / "layout.json").is_file():
            return []
        live = Layout.read(path)
        try:
            model = skeleton(config, self._settings.trust_remote_code)
            problem = layout_problem(model, live.shapes)
        except ValueError as error:
            problem = str(error).partition("\n")[0]
        if problem:
            raise UsageError(
                f"This model cannot be exported rightly: {problem}. The sidecar rebuilds a causal "
                "language model from its config, so adapters, added heads, and pipeline or expert "
                "parallelism are not supported. Save checkpoints, and run `aptbench watch` on them."
            )
        if not live.model_class.endswith(built := type(model).__name__):
            return [
                f"{live.model_class} is scored as a {built}: code that it overrides is not run."
            ]
        return []

    def _score(self, evaluator: Evaluator, name: str) -> Event:
        try:
            [snapshot] = [s for s in snapshots(self._run.spool) if s.path.name == name]
            manifest = snapshot.manifest()
            assert manifest is not None
            health = {}
            if manifest.checkpoint.source is None:
                self._assemble(snapshot)
                health = {"pause_s": manifest.pause_s}
            evaluator.evaluate(snapshot.model, manifest.checkpoint, self._progress, health)
        except Exception as error:
            traceback.print_exc()
            # After any other error, such as one from CUDA, this process may be of no more use.
            harmless = isinstance(error, EvaluationError | UsageError | OSError)
            broken = isinstance(error, BackendError) or not harmless
            return Event(kind="broken" if broken else "failed", message=describe(error))
        return Event(kind="scored")

    def _assemble(self, snapshot: Snapshot) -> None:
        trusted = self._settings.trust_remote_code
        described = self._run.model_folder(snapshot.attempt)
        # The attempt's config knows where a model's own code is. The snapshot's has today's values.
        first = load_config(described, trusted)
        values, _ = first.get_config_dict(snapshot.path)
        if hasattr(first, "auto_map"):
            values["auto_map"] = first.auto_map
        config = type(first).from_dict(values, name_or_path=str(described))
        assemble(snapshot.slices_files(), skeleton(config, trusted), snapshot.model, self._progress)
        for file in described.glob("*.py"):
            shutil.copy(file, snapshot.model)

    def _progress(self, *_: int) -> None:
        if time.monotonic() - self._last_event > 0.5:
            self._send(Event(kind="progress"))

    def _send(self, event: Event) -> None:
        self._last_event = time.monotonic()
        print(event.model_dump_json(), file=self._events, flush=True)


def main(events: TextIO) -> None:
    disable_progress_bar()
    Worker(Job.model_validate_json(sys.stdin.readline()), events).serve(sys.stdin)

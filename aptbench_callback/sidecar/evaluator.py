"""The one path that scores a training snapshot, a saved checkpoint and a hub model."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

from aptbench_callback.backends.choice import choose_runtime
from aptbench_callback.backends.in_process import TransformersBackend
from aptbench_callback.backends.loading import load_config, model_window
from aptbench_callback.backends.vllm import VllmBackend
from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.base.log import logger
from aptbench_callback.records.requests import Backend
from aptbench_callback.records.results import Checkpoint, Evaluation, ItemRecord, Score
from aptbench_callback.records.run_folder import RunFolder, versions
from aptbench_callback.records.settings import Settings
from aptbench_callback.sidecar.asking import Asker, Progress
from aptbench_callback.sidecar.journal import Journal
from aptbench_callback.sidecar.review import Reviewer
from aptbench_callback.sidecar.syllabus import Syllabus


class Evaluator:
    """Prepares the items once, and keeps its backend warm from one checkpoint to the next."""

    def __init__(
        self,
        run: RunFolder,
        settings: Settings,
        window: int,
        tokenizer: Any,
        config: Any,
        gpus: int,
    ) -> None:
        self._run, self._settings = run, settings
        heads = getattr(config.get_text_config(), "num_attention_heads", None)
        runtime = choose_runtime(settings, gpus, heads)
        syllabus = Syllabus(settings, window, tokenizer, config.get_text_config().vocab_size)
        self._suites, self._reviewer = syllabus.suites, Reviewer(run, settings, syllabus.items)
        self._backend: Backend = (
            VllmBackend(settings, runtime, window, run.logs / "vllm.log")
            if runtime.backend == "vllm"
            else TransformersBackend(settings, runtime, window)
        )
        self.method = method = syllabus.method(runtime.backend, runtime.dtype)
        self.summary = f"{method.describe()}: {syllabus.summary}. {method.note or ''}".strip()
        self.warnings = list(syllabus.warnings)
        if series := run.series_for(self.method):
            self.warnings.append(
                "The items, prompts or window differ from those that this run began with, "
                f"so these curves have names of their own, ending in {series}."
            )

    def evaluate_resumably(
        self, folder: Path, checkpoint: Checkpoint, progress: Progress
    ) -> Evaluation:
        """Keeps each answer on disk until the result is stored, and asks for none of them twice."""
        sidecar = self._settings.sidecar
        engine = (sidecar.python, sidecar.vllm_args, self._settings.trust_remote_code, versions())
        with closing(Journal(self._run.unfinished, folder, (self.method, *engine))) as journal:
            if len(journal):
                logger.info(f"Continuing an interrupted evaluation, from {len(journal):,} answers.")
            evaluation = self.evaluate(folder, checkpoint, progress, {}, journal)
        journal.discard()
        return evaluation

    def evaluate(
        self,
        folder: Path,
        checkpoint: Checkpoint,
        progress: Progress,
        health: dict[str, float],
        journal: Journal | None = None,
    ) -> Evaluation:
        """Scores the checkpoint folder, and stores the result."""
        started = time.monotonic()
        window = model_window(load_config(folder, self._settings.trust_remote_code))
        if window and window < self.method.window:
            raise EvaluationError(
                f"This model's window of {window:,} is below the run's {self.method.window:,}."
            )
        self._backend.load(folder)
        records: list[ItemRecord] = []
        scores: dict[str, Score] = {}
        by_suite = Asker(self._backend, progress, journal).run(self._suites)
        for suite, own in zip(self._suites, by_suite, strict=True):
            records += own
            scores |= suite.scores(own)
        evaluation = Evaluation.of(
            checkpoint,
            status="ok",
            method=self.method,
            series=self._run.series_for(self.method),
            scores=scores,
            health=health | {"evaluation_s": time.monotonic() - started},
        )
        self._reviewer.review(evaluation, records)
        self._run.write(evaluation, records)
        return evaluation

    def close(self) -> None:
        self._backend.close()

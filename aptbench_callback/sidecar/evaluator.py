"""The one path that scores a training snapshot, a saved checkpoint and a hub model."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from aptbench_callback.backends.choice import choose_runtime
from aptbench_callback.backends.in_process import TransformersBackend
from aptbench_callback.backends.loading import load_config, model_window
from aptbench_callback.backends.vllm import VllmBackend
from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.records.requests import Backend, Request, Response
from aptbench_callback.records.results import Checkpoint, Evaluation, ItemRecord, Score
from aptbench_callback.records.run_folder import RunFolder
from aptbench_callback.records.settings import Settings
from aptbench_callback.sidecar.syllabus import Syllabus

Progress = Callable[[int, int], None]  # requests done, and in all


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
        self._suites = syllabus.suites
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

    def evaluate(
        self, folder: Path, checkpoint: Checkpoint, progress: Progress, health: dict[str, float]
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
        for suite in self._suites:
            own = suite.run(lambda requests: self._ask(requests, progress))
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
        self._run.write(evaluation, records)
        return evaluation

    def close(self) -> None:
        self._backend.close()

    def _ask(self, requests: Sequence[Request], progress: Progress) -> list[Response]:
        responses: dict[int, Response] = {}
        progress(0, len(requests))
        for index, response in self._backend.run(requests):
            if not all(math.isfinite(value) for row in response.logprobs for value in row):
                raise EvaluationError("The model's output holds NaN or infinity.")
            responses[index] = response
            progress(len(responses), len(requests))
        return [responses[index] for index in range(len(requests))]

"""The one path that scores a training snapshot, a saved checkpoint and a hub model."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from aptbench_callback.backends.registry import open_backend
from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.annotate import Annotator
from aptbench_callback.evaluation.plan import EvalPlan
from aptbench_callback.evaluation.request_runner import Progress, RequestRunner
from aptbench_callback.evaluation.response_cache import ResponseCache
from aptbench_callback.store.results import Checkpoint, Evaluation, ItemRecord, Score
from aptbench_callback.store.run_folder import RunFolder, versions
from aptbench_callback.weights.checkpoints import open_weights
from aptbench_callback.weights.model_config import model_window
from aptbench_callback.weights.sources import Weights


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
        self._backend = backend = open_backend(settings, config, window, gpus, run.logs)
        plan = EvalPlan(settings, window, tokenizer, config.get_text_config().vocab_size)
        self._suites, self._annotator = plan.suites, Annotator(run, settings, plan)
        self.method = method = plan.method(backend.name, backend.dtype)
        self.summary = f"{method.describe()}: {plan.summary}. {method.note or ''}".strip()
        self.warnings = list(plan.warnings)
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
        weights = open_weights(folder, self._settings.trust_remote_code)
        engine = (sidecar.python, sidecar.vllm_args, self._settings.trust_remote_code, versions())
        about = (checkpoint.source, checkpoint.weights_id, self.method, *engine)
        with closing(ResponseCache(self._run.unfinished, folder, about)) as cache:
            if len(cache):
                logger.info(f"Continuing an interrupted evaluation, from {len(cache):,} answers.")
            evaluation = self.evaluate(weights, checkpoint, progress, {}, cache)
        cache.discard()
        return evaluation

    def evaluate(
        self,
        weights: Weights,
        checkpoint: Checkpoint,
        progress: Progress,
        health: dict[str, float],
        cache: ResponseCache | None = None,
        loading: Callable[[], None] = lambda: None,
    ) -> Evaluation:
        """Scores the weights, and stores the result."""
        started = time.monotonic()
        window = model_window(weights.config)
        if window and window < self.method.window:
            raise EvaluationError(
                f"This model's window of {window:,} is below the run's {self.method.window:,}."
            )
        self._backend.load(weights, loading)
        records: list[ItemRecord] = []
        scores: dict[str, Score] = {}
        by_suite = RequestRunner(self._backend, progress, cache).run(self._suites)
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
        self._annotator.annotate(evaluation, records)
        self._run.write(evaluation, records)
        return evaluation

    def close(self) -> None:
        self._backend.close()

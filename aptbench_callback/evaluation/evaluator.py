"""The one path that scores a training snapshot, a saved checkpoint and a hub model."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from aptbench_callback.backends.base import Backend, Request, Response, added_tokens
from aptbench_callback.backends.runtime import open_backend
from aptbench_callback.base.entry_points import guarded
from aptbench_callback.base.errors import BackendError, EvaluationError, describe
from aptbench_callback.base.files import Stored
from aptbench_callback.base.log import OnProgress, logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.annotate import Annotator
from aptbench_callback.evaluation.earlier_results import EarlierResults, ScoredTask
from aptbench_callback.evaluation.leaks import LeakMarker
from aptbench_callback.evaluation.merging import MergeWindow
from aptbench_callback.evaluation.plan import EvalPlan
from aptbench_callback.store.results import MERGED, Checkpoint, Evaluation, ItemRecord, Score
from aptbench_callback.store.run_folder import RunFolder, versions
from aptbench_callback.suites.base import Suite
from aptbench_callback.suites.registry import key_info
from aptbench_callback.weights.checkpoints import open_weights, require_unchanged
from aptbench_callback.weights.model_config import model_context
from aptbench_callback.weights.model_weights import Weights

_MODEL_FILES = ("config.json", "*.safetensors", "*.safetensors.index.json", "*.py")


class _Line(Stored):
    request: str
    generated: list[int]
    logprobs: list[list[float]]


class ResponseCache:
    """One file for each checkpoint and way of scoring, so that no others' answers are read."""

    def __init__(self, folder: Path, checkpoint: Path, method: Iterable[object]) -> None:
        about = ascii([_Line.model_fields["format"].default, _stamps(checkpoint), *method])
        self._path = folder / f"{hashlib.sha256(about.encode()).hexdigest()[:32]}.jsonl"
        self._earlier: dict[str, Response] = {}
        folder.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b")
        self._file.seek(0)
        for text in self._file:
            with suppress(ValidationError):  # cut short by a kill, and so asked again
                line = _Line.model_validate_json(text)
                self._earlier[line.request] = Response(line.generated, line.logprobs)
            if not text.endswith(b"\n"):
                self._file.write(b"\n")

    def __len__(self) -> int:
        return len(self._earlier)

    def find(self, request: Request) -> Response | None:
        return self._earlier.get(_digest(request)) if self._earlier else None

    def add(self, request: Request, response: Response) -> None:
        line = _Line(request=_digest(request), **vars(response))
        self._file.write(line.model_dump_json().encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


def _stamps(checkpoint: Path) -> list[tuple[str, int, int, int]]:
    """Hashing large weights takes minutes. Any write moves ctime, which cannot be set back."""
    files = sorted(file for pattern in _MODEL_FILES for file in checkpoint.glob(pattern))
    return [
        (str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for file, stat in zip(files, map(Path.stat, files), strict=True)
    ]


def _digest(request: Request) -> str:
    stop = request.stop and hash(request.stop.tokens)  # of integers, so equal in every process
    asked = ascii((request.continuations, request.max_new_tokens, stop)).encode()
    return hashlib.sha256(asked + request.prompt.tobytes()).hexdigest()[:32]


class RequestRunner:
    """Puts the suites' requests to the backend, and counts how far one evaluation has come."""

    def __init__(self, backend: Backend, progress: OnProgress, cache: ResponseCache | None) -> None:
        self._backend, self._progress, self._cache = backend, progress, cache
        self._done = self._in_later_suites = 0
        self._last_asked: list[Request] = []

    def run(self, suites: Sequence[Suite]) -> dict[str, ScoredTask]:
        known = [
            sum(added_tokens([r for r in suite.requests() if not self._cached(r)]).values())
            for suite in suites[1:]
        ]
        scored = {}
        for number, suite in enumerate(suites):
            self._in_later_suites, self._last_asked = sum(known[number:]), []
            with guarded(suite.extension()):
                records = suite.run(self._ask)
                scored[suite.name] = ScoredTask(records, suite.scores(records))
        return scored

    def _ask(self, requests: Sequence[Request]) -> list[Response]:
        responses = {i: found for i, r in enumerate(requests) if (found := self._cached(r))}
        indexes = [index for index in range(len(requests)) if index not in responses]
        asked = [requests[index] for index in indexes]
        # Backends still hold the last call's prompts, which these may continue.
        weights = added_tokens([*self._last_asked, *asked])
        tokens = [weights[len(self._last_asked) + place] for place in range(len(asked))]
        total = self._done + sum(tokens) + self._in_later_suites
        self._last_asked = asked
        if asked:
            self._progress(self._done, total)
        for place, response in self._backend.run(asked):
            if not all(math.isfinite(value) for row in response.logprobs for value in row):
                raise EvaluationError("The model's output holds NaN or infinity.")
            responses[indexes[place]] = response
            if self._cache is not None:
                self._cache.add(asked[place], response)
            self._done += tokens[place]
            self._progress(self._done, total)
        return [responses[index] for index in range(len(requests))]

    def _cached(self, request: Request) -> Response | None:
        return None if self._cache is None else self._cache.find(request)


class Evaluator:
    """Prepares the items once, and keeps its backend warm from one checkpoint to the next."""

    def __init__(
        self,
        run: RunFolder,
        settings: Settings,
        max_context: int,
        tokenizer: Any,
        config: Any,
        gpus: int,
    ) -> None:
        self._run, self._settings = run, settings
        self._backend = backend = open_backend(settings, config, max_context, gpus, run.logs)
        plan = EvalPlan(settings, max_context, tokenizer, config.get_text_config().vocab_size)
        self._plan, self._annotator = plan, Annotator(run, settings, plan)
        self.method = method = plan.method(backend.name, backend.dtype)
        self._earlier = EarlierResults(run, plan, method)
        self.summary = f"{method.describe()}: {plan.summary}. {method.note or ''}".strip()
        self.warnings = list(plan.warnings)
        if series := run.series_for(self.method):
            self.warnings.append(
                "The tasks, prompts, window or precision differ from those that this run began "
                f"with, so each curve that this changes gets a new name, ending in {series}."
            )

    def evaluate_resumably(
        self, folder: Path, checkpoint: Checkpoint, progress: OnProgress
    ) -> Evaluation:
        """Keeps each answer on disk until the result is stored, and asks for none of them twice."""
        sidecar = self._settings.sidecar
        weights = open_weights(folder, self._settings)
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
        progress: OnProgress,
        health: dict[str, float],
        cache: ResponseCache | None = None,
        loading: Callable[[], None] = lambda: None,
        window: MergeWindow | None = None,
    ) -> Evaluation:
        """Scores the tasks that these weights have no result for, and stores a result of all."""
        started = time.monotonic()
        max_context = model_context(weights.config)
        if max_context and max_context < self.method.window:
            raise EvaluationError(
                f"This model's window of {max_context:,} is below the run's {self.method.window:,}."
            )
        if kept := self._earlier.scored_tasks(checkpoint):
            count = len(self._plan.task_fingerprints)
            logger.info(f"Step {checkpoint.step} has scores for {len(kept)} of {count} tasks.")
        left = ((suite, set(suite.tasks()) - kept.keys()) for suite in self._plan.suites)
        missing = [suite.only(tasks) for suite, tasks in left if tasks]
        if missing:
            self._backend.load(weights, loading)
            require_unchanged(weights.folder)
        new = RequestRunner(self._backend, progress, cache).run(missing)
        require_unchanged(weights.folder)  # again, since transformers maps the files
        records: list[ItemRecord] = []
        scores: dict[str, Score] = {}
        for suite in self._plan.suites:
            whole = _joined(suite, kept, new.get(suite.name, ScoredTask([], {})))
            records += whole.records
            scores |= whole.scores
        if not scores:
            raise EvaluationError("No suite gave a score. See the warning about its extension.")
        evaluation = Evaluation.of(
            checkpoint,
            status="ok",
            method=self.method,
            series=self._run.series_for(self.method),
            tasks=self._plan.task_fingerprints,
            scores=scores,
            health=health | {"evaluation_s": time.monotonic() - started},
        )
        if window:
            try:
                self._add_merged(evaluation, records, window, weights, progress, loading)
            except Exception as error:  # the plain scores stand
                evaluation.remarks.append(f"There are no merged scores. {describe(error)}")
                if not isinstance(error, BackendError):
                    window.drop_older()
            evaluation.health["evaluation_s"] = time.monotonic() - started
        evaluation.suffixes = self._earlier.suffixes(evaluation)
        self._annotator.annotate(evaluation, records)
        self._run.write(evaluation, records)
        return evaluation

    def _add_merged(
        self,
        evaluation: Evaluation,
        records: list[ItemRecord],
        window: MergeWindow,
        weights: Weights,
        progress: OnProgress,
        loading: Callable[[], None],
    ) -> None:
        mean, merged = window.mean_with(weights, loading)
        scored = [ScoredTask(records, evaluation.scores)]
        if mean:
            self._backend.load(mean, loading)
            window.require_unchanged()
            scored = [*RequestRunner(self._backend, progress, None).run(self._plan.suites).values()]
        evaluation.remarks += window.make_room(weights)
        metrics = {(r.task, r.row): r.metrics for suite in scored for r in suite.records}
        for record in records:
            own = metrics.get((record.task, record.row), {})
            record.metrics |= {MERGED + name: value for name, value in own.items()}
        for key, score in [entry for suite in scored for entry in suite.scores.items()]:
            parts = tuple(MERGED + part for part in score.parts)
            missing = tuple(MERGED + part for part in score.missing)
            if not key_info(key, self.method).diagnostic:
                evaluation.scores[MERGED + key] = replace(score, parts=parts, missing=missing)
        evaluation.merged = merged

    def leak_marker(self) -> LeakMarker:
        return self._annotator.leaks()

    def sleep(self) -> bool:
        return self._backend.sleep()

    def close(self) -> None:
        self._backend.close()


def _joined(suite: Suite, kept: dict[str, ScoredTask], new: ScoredTask) -> ScoredTask:
    """What scoring the whole suite at once would have given."""
    order = {task: place for place, task in enumerate(suite.tasks())}
    if not (parts := [kept[task] for task in order if task in kept]):
        return new
    records = [record for part in (*parts, new) for record in part.records]
    records.sort(key=lambda record: order[suite.task_of(record.task)])
    scores = {key: score for part in (*parts, new) for key, score in part.scores.items()}
    return ScoredTask(records, suite.rescore(records, scores))

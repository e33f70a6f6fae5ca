"""What is worked out from each new result, so that the training process only has to read it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import logger
from aptbench_callback.config.loading import load_settings
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.leaks import LeakMarker
from aptbench_callback.evaluation.plan import EvalPlan
from aptbench_callback.stats.caveats import unlike_engines
from aptbench_callback.stats.curves import Curve
from aptbench_callback.stats.forecast import featured_forecasts
from aptbench_callback.stats.leaks import leaked_items
from aptbench_callback.stats.stopping import baseline_for, decide, latest_differences, rule_of
from aptbench_callback.store.results import Evaluation, ItemRecord, StopDecision
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.registry import main_key


class Annotator:
    def __init__(self, run: RunFolder, settings: Settings, plan: EvalPlan) -> None:
        self._run, self._settings, self._plan = run, settings, plan
        self._curve = Curve(run, [])
        self._baselines = cache(lambda path: Curve(RunFolder.open(Path(path)), []))
        self.leaks = cache(lambda: LeakMarker(run, plan))

    def annotate(self, evaluation: Evaluation, records: Sequence[ItemRecord]) -> None:
        """Adds to the evaluation. A fault here becomes a remark, and never loses the scores."""
        with _or_remark(evaluation, "The questions are not stored"):
            self._plan.store_questions(self._run)
        with _or_remark(evaluation, "Leaks are not checked"):
            if self._settings_for(evaluation).leaks and evaluation.source is None:
                self.leaks().mark(evaluation, records)
        with _or_remark(evaluation, "Early stopping is on hold"):
            settings = self._settings_for(evaluation)
            if settings.baseline or settings.early_stop.rule or settings.forecast:
                self._curve.end_with(evaluation, records)
            if settings.forecast:
                with _or_remark(evaluation, "No forecast is logged"):
                    self._forecast(evaluation, settings)
            if settings.baseline:
                with _or_remark(evaluation, "The run is not measured against its baseline"):
                    self._subtract(evaluation, settings)
            if (rule := settings.early_stop).rule:
                baseline = self._baseline(evaluation, settings) if rule.needs_baseline else None
                evaluation.stop = decide(self._curve, settings, baseline)

    def _settings_for(self, evaluation: Evaluation) -> Settings:
        """Those of the launch that took the snapshot, which `aptbench watch` may outlive."""
        for attempt in self._run.attempts():
            is_training = attempt.start_step is not None and attempt.settings
            if attempt.number == evaluation.attempt and is_training:
                return load_settings(attempt.settings)
        return self._settings

    def _forecast(self, evaluation: Evaluation, settings: Settings) -> None:
        forecasts = featured_forecasts(self._curve, settings.early_stop.key)
        evaluation.forecast = {key: forecast.end() for key, forecast in forecasts.items()}
        if key := main_key(forecasts):
            evaluation.remarks += [f"Forecast of {key}: {note}" for note in forecasts[key].notes()]

    def _subtract(self, evaluation: Evaluation, settings: Settings) -> None:
        baseline = self._baseline(evaluation, settings)
        if leaked := leaked_items([(baseline, evaluation.step)]):
            evaluation.remarks.append(
                f"{len(leaked):,} items leaked into the baseline. The gap to it leaves them out."
            )
        evaluation.baseline = latest_differences(self._curve, baseline, settings)
        if not evaluation.baseline:
            remark = f"The baseline has no evaluation to set beside step {evaluation.step}."
            evaluation.remarks.append(remark)
        evaluation.remarks += unlike_engines([evaluation, *baseline.evaluations[-1:]])

    def _baseline(self, evaluation: Evaluation, settings: Settings) -> Curve:
        baseline = self._baselines(settings.baseline)
        baseline.refresh(like=evaluation)  # it may still be training
        return baseline


def standing_stop(settings: Settings, run: RunFolder) -> StopDecision | None:
    """What this very rule has decided already, or else what it makes of the newest result."""
    if not settings.early_stop.rule:
        return None
    try:
        curve = Curve.of(run)
        for evaluation in curve.evaluations:
            if evaluation.stop and evaluation.stop.settings == rule_of(settings):
                return evaluation.stop
        return decide(curve, settings, baseline_for(curve, settings)) if curve.evaluations else None
    except Exception as error:
        logger.warning(f"Early stopping is on hold. {describe(error)}")
        return None


@contextmanager
def _or_remark(evaluation: Evaluation, consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        evaluation.remarks.append(f"{consequence}. {describe(error)}")

"""Where a score will be at the end of the learning-rate schedule. See docs/forecast.md."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from aptbench_callback.base.errors import UsageError
from aptbench_callback.stats.curves import Curve
from aptbench_callback.store.lineage import Schedule
from aptbench_callback.store.results import MERGED, EndForecast
from aptbench_callback.store.run_folder import RunFolder, read_log
from aptbench_callback.suites.registry import featured_keys, key_info
from aptbench_callback.suites.scoring import Array

EARLIEST = 0.2  # of the schedule
FEWEST_POINTS = 5
# The calibration rests on few runs, so the model's own error gets the heavy tails of this t.
_MODEL_ERROR_DF = 8
# So few runs cannot show rare errors at all. Beyond 95%, the tails are taken to be heavier still.
_TAIL_DF = 4
_COSINE_WITHIN = 0.05
# A forecast from this share of the run so far must have held the latest scores within its margin.
_CHECKED_FROM, _MOST_MISS = 0.85, 1.0
# A jump is this large, in the logarithm and in standard deviations. The public runs reach 8.
_SMALLEST_JUMP, _JUMP_OVER_NOISE = 0.03, 10

Rates = Sequence[tuple[int, float]]  # steps, each with its learning rate


class Calibration(NamedTuple):
    fitted_from: float  # the fit takes the evaluations from this share of the latest step on
    exponent: float  # of the summed learning rate
    rate_weight: float  # of the current learning rate
    gain_error: float  # the model's error, as a share of the gain that it predicts
    drift: float  # how far noise carries a curve off its line, for each unit of distance
    widening: float  # of the interval, so that it holds for every model size


# What `python benchmarks/forecast.py` fits on all the public runs. A test keeps the two equal.
CALIBRATION = Calibration(0.33, 0.38, 1.25, 0.1, 0.74, 1.27)


class NoForecastError(UsageError):
    """A forecast would be a guess."""


@dataclass(frozen=True)
class History:
    """One key's scores so far, and the learning rates of the whole run."""

    key: str
    steps: Sequence[int]
    values: Sequence[float]
    rates: Rates  # in step order, up to the end of the schedule
    ceiling: float | None = None  # of an accuracy; None for a loss, which falls towards zero
    at_chance: Collection[int] = ()  # steps at which the score was no better than chance
    changed_after: int = 0  # the last step that was scored in an earlier series
    notes: Sequence[str] = ()  # what was assumed in reading it
    data_changes: Sequence[int] = ()  # the steps that the user has declared
    merge_size: int = 1  # of the weights behind each value
    merged: "History | None" = None  # the same key's merged curve

    @property
    def end(self) -> int:
        return int(self.rates[-1][0])

    @property
    def is_finished(self) -> bool:
        return len(self.steps) > 0 and self.steps[-1] >= self.end

    def up_to(self, step: float) -> "History":
        count = int(np.searchsorted(self.steps, step, side="right"))
        merged = self.merged and self.merged.up_to(step)
        return replace(self, steps=self.steps[:count], values=self.values[:count], merged=merged)


class Prediction(NamedTuple):
    step: int
    value: float
    low: float
    high: float


class Forecast:
    """A straight line through the logarithm of the loss or error rate, against `_schedule_term`."""

    _merged: "Forecast | None" = None

    def __init__(
        self, history: History, calibration: Calibration = CALIBRATION, *, trial: bool = False
    ) -> None:
        """A `trial` of some constants may fit so badly that a smooth curve seems to jump."""
        self.history, self.calibration = history, calibration
        self._steps, rates = np.array(history.rates, dtype=float).T
        if not (rates.min() >= 0 and rates.max() > 0):
            raise NoForecastError("The learning rates must be positive.")
        self._rates = rates / rates.max()
        steps, values = self._recent_points(history)
        self._read_schedule(steps[-1])
        self.fitted_steps, size = [int(step) for step in steps], history.merge_size
        y = np.log(self._from_best(values))
        self._rate_weight = self._own_rate_weight(steps, y)
        x = self._schedule_term(steps, self._rate_weight)
        self._centre, self._latest, self._count = x.mean(), x[-1], len(x)
        self._spread = float(((x - self._centre) ** 2).sum())
        if not self._spread > 1e-12:
            raise NoForecastError("The learning rate is zero, so the weights are not changing.")
        self._slope, self._level = line = np.polyfit(x - self._centre, y, 1)
        residuals = y - np.polyval(line, x - self._centre)
        self._noise = math.sqrt((residuals**2).sum() / (len(x) - 2))
        if size > 1:  # neighbours share their noise: see `between_checkpoints`
            self._noise = size * math.sqrt((np.diff(residuals) ** 2).sum() / (len(x) - 2) / 2)
        gain = self._slope * math.sqrt(self._spread)
        if history.ceiling and gain <= -stdtrit(len(x) - 2, 0.001) * self._noise + 1e-9:
            raise NoForecastError(
                f"{history.key} is not clearly rising. It may be an accuracy at chance, which can "
                "take off at any time. Forecast a _bpb key instead."
            )
        if not trial and (after := _jump(x - self._centre, residuals)):
            raise NoForecastError(
                f"{history.key} jumps from {values[after - 1]:.4g} to {values[after]:.4g} at step "
                f"{steps[after]:,.0f}, far beyond its noise. The series or the training changed "
                "there, so one trend does not fit it."
            )
        self._miss = 0.0 if trial else self._recent_miss()
        coming = (step for step in history.data_changes if steps[-1] <= step < history.end)
        self._coming_change = next(coming, None)
        self._merged = self._merged_forecast()
        if self._merged:
            self.fitted_steps = self._merged.fitted_steps

    @property
    def is_sound(self) -> bool:
        """Whether a run may be stopped on it."""
        return self._miss <= _MOST_MISS and self._coming_change is None

    @property
    def decay_caveat(self) -> str:
        if self.decay_unknown and (self._merged or self.history.merge_size > 1):
            return ", going by its merged scores"
        return ", before any gain from the decay" * self.decay_unknown

    def at(self, step: int, tail: float = 0.025) -> Prediction:
        """The score lies beyond each end of the interval with probability `tail`."""
        if self._merged and step >= self.history.end:  # until the decay, the score stays plain
            return self._merged.at(step, tail)
        [x] = self._schedule_term(np.array([step], dtype=float), self._rate_weight)
        distance, tuned = abs(x - self._latest), self.calibration
        leverage = 1 / self._count + (x - self._centre) ** 2 / self._spread
        gain_error, drift = tuned.gain_error * self._slope, tuned.drift * self._noise
        model_error = distance * math.hypot(gain_error, drift)
        if not self._is_cosine or self.history.merge_size > 1:
            model_error *= 2  # no real run shows how it does on these
        margin = tuned.widening * math.hypot(
            stdtrit(self._count - 2, 0.025) * self._noise * math.sqrt(1 + leverage),
            stdtrit(_MODEL_ERROR_DF, 0.025) * model_error,
        )
        margin *= self._miss if self._miss > _MOST_MISS else 1
        df = min(self._count - 2, _TAIL_DF)
        margin *= stdtrit(df, tail) / stdtrit(df, 0.025)
        middle = self._level + self._slope * (x - self._centre)
        best, value, worst = np.exp(np.minimum([middle - margin, middle, middle + margin], 700))
        if self.decay_unknown and step > self._decay_starts:
            best = 0.0
        best, value, worst = np.maximum(self._from_best(np.array([best, value, worst])), 0).tolist()
        return Prediction(step, value, min(best, worst), max(best, worst))

    def path(self, points: int) -> list[Prediction]:
        """Evenly spaced from the latest evaluation on. The last is the end of the schedule."""
        steps = np.linspace(self.fitted_steps[-1], self.history.end, points + 1)[1:]
        return [self.at(step) for step in sorted({math.ceil(step) for step in steps})]

    def end(self) -> EndForecast:
        step, value, low, high = self.at(self.history.end)
        ends: list[float | None] = [low, high]
        if self.decay_unknown:
            ends[self.history.ceiling is not None] = None
        return EndForecast(step=step, value=value, low=ends[0], high=ends[1])

    def notes(self) -> list[str]:
        if self._merged:
            return self._merged.notes()
        notes = list(self.history.notes)
        if self._coming_change is not None:
            notes.append(
                f"The data changes at step {self._coming_change:,}. This is where the run would "
                "end without that change, and no rule stops it on that."
            )
        if self._miss > _MOST_MISS:
            notes.append(
                "An earlier forecast missed the latest scores, so the interval is "
                f"{self._miss:.1f} times as wide. Has the data or the training changed?"
            )
        if self.decay_unknown and self.history.merge_size > 1:
            notes.append(
                "It follows the merged scores, which hold much of the gain of the learning-rate "
                "decay to come. The rest is not known, so the interval is open on the better side."
            )
        elif self.decay_unknown:
            notes.append(
                "Most of the learning-rate decay is still to come, and the decay's gain is not "
                "known. The forecast leaves it out, so the interval is open on the better side."
            )
        elif not self._is_cosine:
            notes.append("This is not a cosine schedule, so the interval is wider, and untested.")
        elif self.history.merge_size > 1:
            notes.append("These are merged scores, so the interval is wider, and untested.")
        if self._slope < 0:
            notes.append("The trend is for the worse. The interval was tested on improving runs.")
        if self.history.ceiling:
            notes.append("The interval was calibrated on bits per byte. An accuracy can jump.")
        return notes

    def _merged_forecast(self) -> "Forecast | None":
        """Before a decay, merged scores hold much of its gain, unless their window is too wide."""
        plain, merged = self.history, self.history.merged
        if not (self.decay_unknown and merged and plain.steps[-1] in merged.steps):
            return None
        with suppress(NoForecastError):
            found = Forecast(replace(merged, data_changes=plain.data_changes), self.calibration)
            found._miss = max(found._miss, self._miss)  # a mean is slow to show a change
            ends = np.array([found.at(plain.end).value, self.at(plain.end).value])
            if self._from_best(ends).argmin() == 0:
                return found
        return None

    def _recent_miss(self) -> float:
        """How far the last two scores lie from a forecast made a little earlier, in its margins."""
        seen, misses = self.history, [0.0]
        with suppress(NoForecastError):
            made_at = min(_CHECKED_FROM * seen.steps[-1], seen.steps[-3])
            then = replace(seen.up_to(max(made_at, self.fitted_steps[0])), merged=None)
            earlier = Forecast(then, self.calibration, trial=True)
            for step, value in zip(seen.steps[-2:], seen.values[-2:], strict=True):
                _, expected, low, high = earlier.at(step)
                reach = (high if value > expected else low) - expected
                misses.append((value - expected) / reach if reach else math.inf)
        return sum(misses) / 2

    def _recent_points(self, history: History) -> tuple[Array, Array]:
        steps, values = np.array(history.steps, dtype=float), np.array(history.values)
        if history.is_finished:
            raise NoForecastError(f"The schedule has ended, at step {history.end:,}.")
        changed = max((s for s in history.data_changes if s < steps.max(initial=0)), default=0)
        warm = np.flatnonzero((steps >= self._steps[self._rates.argmax()]) & (steps > changed))
        if changed:  # the next means still hold weights from before it
            warm = warm[history.merge_size - 1 :]
        fitted_from = self.calibration.fitted_from * steps.max(initial=0)
        if history.changed_after and history.changed_after >= fitted_from:
            raise NoForecastError(
                f"The series changed after step {history.changed_after:,}: earlier scores had "
                "other prompts, and too little of the run has been scored since."
            )
        if len(warm) < FEWEST_POINTS:
            raise NoForecastError(
                f"Too few points: {history.key} has {len(warm)} evaluation{'s' * (len(warm) != 1)} "
                f"after the {'change of data' if changed else 'learning-rate warm-up'}, and a "
                f"forecast needs {FEWEST_POINTS}."
            )
        if steps[-1] < EARLIEST * history.end:
            raise NoForecastError(
                f"Too early: step {steps[-1]:,.0f} is {steps[-1] / history.end:.1%} of the "
                f"schedule, and a forecast needs {EARLIEST:.0%}."
            )
        if changed > fitted_from and steps[-1] < (halfway := (changed + history.end) / 2):
            raise NoForecastError(
                f"Too early: the data changed at step {changed:,}, and scores take time to settle. "
                f"A forecast needs step {halfway:,.0f}, which is half of the way from there."
            )
        fitted_from += (1 - self.calibration.fitted_from) * changed
        recent = warm[-max((steps[warm] >= fitted_from).sum(), FEWEST_POINTS) :]
        if guessed := [step for step in steps[recent] if step in history.at_chance]:
            raise NoForecastError(
                f"{history.key} was no better than chance at step {guessed[-1]:,.0f}, so it shows "
                "no trend. Forecast a _bpb key instead."
            )
        if not np.isfinite(values[recent]).all():
            raise NoForecastError(f"{history.key} has a score that is not a number.")
        if self._from_best(values[recent]).min() <= 0:
            raise NoForecastError(
                f"{history.key} has reached {history.ceiling or 0:g}, the best that it can be."
            )
        if history.ceiling is None and np.ptp(values[recent]) == 0:
            raise NoForecastError(
                f"{history.key} has not changed at all since step {steps[recent[0]]:,.0f}. Check "
                "that the weights are being trained."
            )
        return steps[recent], values[recent]

    def _read_schedule(self, now: float) -> None:
        """Holds it against a cosine with the same peak and end, as the public runs have."""
        peak, last = int(self._rates.argmax()), self._rates[-1]
        steps, rates = self._steps[peak:], self._rates[peak:]
        cosine = last + (1 - last) * (1 + np.cos(np.interp(steps, steps[[0, -1]], [0, np.pi]))) / 2
        self._is_cosine = last < 0.5 and np.abs(rates - cosine).max() < _COSINE_WITHIN
        warm_up = self._rates[: peak + 1]  # an earlier decay makes it a second one
        self._is_cosine &= (np.maximum.accumulate(warm_up) - warm_up).max() < _COSINE_WITHIN
        self._rate_now = rate = np.interp(now, steps, rates)
        seen, usual = 1 - rate, 1 - np.interp(now, steps, cosine)
        self.decay_unknown = bool(last < 0.9 * rate and seen < 0.6 * usual)
        self._decay_starts = steps[(steps <= now) | (rates >= 0.99 * rate)].max(initial=now)

    def _own_rate_weight(self, steps: Array, y: Array) -> float:
        """Only a decay after a stable phase shows what this run gains from a lower rate."""
        usual = self.calibration.rate_weight
        stable = np.interp(steps, self._steps, self._rates) > 0.99
        if self._is_cosine or self.decay_unknown or stable.all() or stable.sum() < FEWEST_POINTS:
            return usual
        weights = usual * np.geomspace(1 / 8, 16, 50)
        fits = [abs(np.corrcoef(self._schedule_term(steps, weight), y)[0, 1]) for weight in weights]
        return float(weights[np.argmax(fits)])

    def _schedule_term(self, steps: Array, rate_weight: float) -> Array:
        """Falls as training goes on: a power of the summed rate, plus the current rate."""
        known, rates = self._steps, self._rates
        # Before the first known rate there was a warm-up, unless that rate is the peak.
        before = known[0] * rates[0] * (1 if rates[0] == 1 else 0.5)
        areas = np.diff(known) * (rates[1:] + rates[:-1]) / 2
        summed = np.cumsum(np.concatenate([[before], areas]))
        share, rate = np.interp(steps, known, summed) / summed[-1], np.interp(steps, known, rates)
        if self.decay_unknown:
            rate = np.maximum(rate, self._rate_now)
        exponent = self.calibration.exponent
        return (share**-exponent - 1) / exponent + rate_weight * rate

    def _from_best(self, values: Array) -> Array:
        """An accuracy's error rate. It is its own inverse."""
        return values if self.history.ceiling is None else self.history.ceiling - values


def _jump(x: Array, residuals: Array) -> int | None:
    """The first point after the likeliest change of level, if that is a jump. `x` is centred."""
    count, later = len(x), np.arange(len(x) - 1, 0, -1)
    # Adds to the fit, at each place in turn, a term that is 0 before it and 1 from there on.
    sums = np.cumsum(residuals[::-1])[-2::-1]
    spreads = later - later**2 / count - np.cumsum(x[::-1])[-2::-1] ** 2 / (x @ x)
    sizes = sums / np.maximum(spreads, 1e-12)
    place = int((sizes * sums).argmax())
    noise = math.sqrt(max(0, residuals @ residuals - sizes[place] * sums[place]) / (count - 3))
    factor = max(_JUMP_OVER_NOISE, -stdtrit(count - 3, 1e-5))  # few points hide their noise
    return place + 1 if abs(sizes[place]) > max(_SMALLEST_JUMP, factor * noise) else None


def history_of(curve: Curve, key: str, rates: Rates = ()) -> History:
    info, scored = key_info(key), [e for e in curve.evaluations if key in e.scores]
    start, scored = scored[0].step if scored else 0, [e for e in scored if e.is_settled(key)]
    ceiling = None if info.lower_is_better else info.bounds[1]
    if ceiling == math.inf or info.bounds[0] != 0:
        raise NoForecastError(f"{key} is neither a loss nor an accuracy.")
    earlier = [e.step for e in curve.run.evaluations() if key in e.scores and e.step < start]
    latest, rates = curve.evaluations[-1], rates or schedule_of(curve.run)
    declared = [a.settings.get("data_changes") for a in curve.run.attempts() if a.settings]
    return History(
        key,
        steps=[evaluation.step for evaluation in scored],
        values=[evaluation.scores[key].value for evaluation in scored],
        rates=rates,
        ceiling=ceiling,
        at_chance={e.step for e in scored if e.scores[key].above_chance is False},
        changed_after=max(earlier, default=0),
        data_changes=next(filter(None, reversed(declared)), ()),
        merge_size=latest.merge_size(key),
        merged=history_of(curve, MERGED + key, rates) if MERGED + key in latest.scores else None,
    )


def forecast_of(curve: Curve, key: str, rates: Rates = ()) -> Forecast | None:
    with suppress(NoForecastError):
        return Forecast(history_of(curve, key, rates))
    return None


def schedule_of(run: RunFolder) -> Rates:
    """The planned rates. A run that recorded none has its logged ones, once it is finished."""
    if planned := run.planned_rates():
        return planned
    end, logged = last_step_of(run), logged_rates(run)
    if logged and end and any(e.step == end for e in run.evaluations()):
        return list((logged | {end: logged[max(logged)]}).items())
    raise NoForecastError(
        "This run recorded no learning-rate schedule. Give the monitor learning_rates, or "
        "forecast from a CSV file."
    )


def logged_rates(run: RunFolder) -> dict[int, float]:
    return {row.step: row.learning_rate for row in read_log(run) if row.learning_rate is not None}


def schedule_settings(run: RunFolder) -> Schedule | None:
    training = run.last_training()
    return training.schedule if training else None


def last_step_of(run: RunFolder) -> int | None:
    """Where its schedule ends, if it recorded that."""
    if planned := run.planned_rates():
        return planned[-1][0]
    end = (schedule_settings(run) or {}).get("max_steps", "")
    return int(end) if end.isdigit() else None


def featured_forecasts(curve: Curve, also: str) -> dict[str, Forecast]:
    """Of the featured keys, and one more, as far as they can be forecast."""
    scores, rates = curve.evaluations[-1].scores, schedule_of(curve.run)
    keys = sorted({*featured_keys(scores), also} & scores.keys())
    return {key: found for key in keys if (found := forecast_of(curve, key, rates))}

"""Fits scores against the weights of a mix's sources, and proposes the next mix."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from aptbench_callback.base.errors import UsageError
from aptbench_callback.suites.scoring import Array

_FLOOR = 0.001  # added to a weight before its logarithm is taken
_BY_CHANCE = 0.01  # how often shuffled scores may pass for a fit
_STEP = 0.1  # of weight, for a source's effect


class Interval(NamedTuple):
    value: float
    low: float
    high: float


class Held(NamedTuple):
    """A key that must not get worse than `level`, or without one, than at the best mix so far."""

    fit: "MixFit"
    sign: int
    level: float | None


def runs_needed(sources: int) -> int:
    return max(12, 2 * sources)


class MixFit:
    """Ridge regression on the logarithms of the weights. Each row of `weights` sums to 1."""

    def __init__(self, weights: Array, scores: Array, name: str) -> None:
        from scipy.stats import spearmanr  # these would add a second to every command
        from sklearn.linear_model import BayesianRidge
        from sklearn.model_selection import GroupKFold

        self.weights = weights
        # Seeds of one mix are held out together.
        groups = np.unique(weights.round(6), axis=0, return_inverse=True)[1].ravel()
        mixes, sources = len(set(groups)), weights.shape[1]
        if mixes < max(8, sources + 3):
            raise UsageError(
                f"Too few runs: {sources} sources take about {runs_needed(sources)} runs of "
                f"different mixes, and there are {mixes}. With no runs, this command draws some."
            )
        self._centre, self._scale = scores.mean(), scores.std() or 1
        x, y = _features(weights), (scores - self._centre) / self._scale
        guesses, errors = np.zeros((2, len(y)))
        for fitted, held_out in GroupKFold(min(mixes, 16)).split(x, y, groups):
            model = BayesianRidge().fit(x[fitted], y[fitted])
            guesses[held_out] = model.predict(x[held_out])
            errors[held_out] = _error(model, x[held_out] - model.X_offset_, noisy=True)
        by_mix = [np.bincount(groups, own) / np.bincount(groups) for own in (guesses, y)]
        correlation, by_chance = spearmanr(*by_mix, alternative="greater") if y.any() else (0, 1)
        self.correlation = float(correlation)
        if not by_chance < _BY_CHANCE:
            raise UsageError(
                f"The fit of {name} is no better than chance: its cross-validated rank correlation "
                f"is {self.correlation:.2f}. Try {max(2 * mixes, runs_needed(sources))} runs, "
                "mixes that differ more, or a key with less noise."
            )
        self._model = BayesianRidge().fit(x, y)
        # As wide as it took to hold the runs that were left out.
        widening = max(1, math.sqrt(np.mean(((y - guesses) / errors) ** 2)))
        self._reach = self._scale * widening * stdtrit(mixes - 2, 0.975)

    def value(self, weights: Array) -> Any:
        standard = _features(weights) @ self._model.coef_ + self._model.intercept_
        return self._centre + self._scale * standard

    def predict(self, weights: Array) -> Interval:
        """The score of one new run."""
        return _interval(self.value(weights), self._reach * self._uncertainty(weights))

    def change(self, before: Array, after: Array, *, noisy: bool) -> Interval:
        error = _error(self._model, _features(after) - _features(before), noisy=noisy)
        return _interval(self.value(after) - self.value(before), self._reach * error)

    def effects(self) -> list[Interval | None]:
        """Of moving a tenth of the mean mix to each source. None where no run had so much of it."""
        mean = self.weights.mean(axis=0)
        shifted = (1 - _STEP) * mean + _STEP * np.eye(len(mean))
        tried = shifted.diagonal() <= self.weights.max(axis=0)
        changes = (self.change(mean, own, noisy=False) for own in shifted)
        return [change if known else None for change, known in zip(changes, tried, strict=True)]

    def is_near(self, weights: Array) -> bool:
        """Each weight is within those tried, and the fit is as sure here as at some run."""
        low, high = self.weights.min(axis=0) - 1e-6, self.weights.max(axis=0) + 1e-6
        return bool(((low <= weights) & (weights <= high)).all() and self.slack(weights) > -1e-6)

    def slack(self, weights: Array) -> float:
        return float(self._uncertainty(self.weights).max() - self._uncertainty(weights))

    def _uncertainty(self, weights: Array) -> Any:
        return _error(self._model, _features(weights) - self._model.X_offset_, noisy=True)


def propose(fit: MixFit, sign: int, held: Sequence[Held], most: Array) -> tuple[Array, int, bool]:
    """The best mix near those tried, the best tried one's row, and if that obeys the limits."""
    from scipy.optimize import Bounds, minimize

    tried, spread = fit.weights, fit.value(fit.weights).std()
    allowed: Any = (tried <= most + 1e-9).all(axis=1)
    for key in (key for key in held if key.level is not None):
        allowed &= key.sign * (key.fit.value(tried) - key.level) >= 0
    best = max(range(len(tried)), key=lambda row: (allowed[row], sign * fit.value(tried[row])))
    low, high = np.minimum(tried.min(axis=0), most), np.minimum(tried.max(axis=0), most)

    levels = [key.fit.value(tried[best]) if key.level is None else key.level for key in held]

    def cost(weights: Array) -> Any:
        return -sign * fit.value(weights) / spread

    def limits(weights: Array) -> list[float]:
        room = (k.sign * (k.fit.value(weights) - at) for k, at in zip(held, levels, strict=True))
        return [fit.slack(weights), *room]

    rules = [{"type": "eq", "fun": lambda w: w.sum() - 1}, {"type": "ineq", "fun": limits}]
    found = [tried[best]] if allowed[best] else []
    for start in (tried.mean(axis=0), tried[best]):
        end = minimize(cost, start.clip(low, high), bounds=Bounds(low, high), constraints=rules).x
        if abs(end.sum() - 1) < 1e-6 and min(limits(end)) > -1e-6:
            found.append(end.clip(low, high))
    if not found:
        raise UsageError("No mix near those tried obeys these limits. Ease them, or draw more.")
    return min(found, key=cost), best, allowed[best]


def draw_mixes(sizes: Array, most: Array, count: int, seed: int) -> Array:
    """From a Dirichlet that leans to the larger sources. What passes a limit goes to the others."""
    mean = (sizes / sizes.sum() + 1 / len(sizes)) / 2
    mixes = np.random.default_rng(seed).dirichlet(len(sizes) * mean, count).clip(max=most)
    room = most - mixes
    return mixes + room * (1 - mixes.sum(axis=1, keepdims=True)) / room.sum(axis=1, keepdims=True)


def _features(weights: Array) -> Array:
    return np.log(np.maximum(weights, 0) + _FLOOR)


def _error(model: Any, x: Array, *, noisy: bool) -> Any:
    """Of the fit along `x`, and if `noisy`, of one run about the fit too."""
    return np.sqrt((x @ model.sigma_ * x).sum(axis=-1) + noisy / model.alpha_)


def _interval(value: float, margin: float) -> Interval:
    return Interval(float(value), float(value - margin), float(value + margin))

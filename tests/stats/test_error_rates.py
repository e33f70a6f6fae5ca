"""With `-s` these print their rates. APTBENCH_TEST_TRIALS makes them more exact."""

import os

import numpy as np
import pytest
from simulated_runs import LOOKS, World, in_memory, mixes_in_memory, overall

from aptbench_callback.config.loading import load_settings
from aptbench_callback.config.settings import EarlyStopSettings
from aptbench_callback.stats.compare import Comparison
from aptbench_callback.stats.stopping import looks, looks_at_scores

TRIALS = int(os.environ.get("APTBENCH_TEST_TRIALS", 100))
PATIENCE, FLAT = 5, np.zeros(LOOKS)


def rate(name, happens, **world):
    found = np.mean([happens(World(np.random.default_rng(n), **world)) for n in range(TRIALS)])
    print(f"\n{name}: {found:.1%} of {TRIALS}")
    return found


def compare(mixes):
    return Comparison(mixes_in_memory(mixes), by="step", key=None, last=3)


def any_verdict(mixes):
    comparison = compare(mixes)
    if len(mixes) > 2:
        return any(standing.names("b") for standing in comparison.ranking())
    verdicts = comparison.recent() + [v for point in comparison.by_point() for v in point]
    return any(verdict.verdict != "unclear" for verdict in verdicts)


def standard_error():
    """Of the primary key's difference between two mixes, as it really varies."""
    worlds = (World(np.random.default_rng([1, n])) for n in range(500))
    pairs = ([overall(np.array(world.mix(3)))[:, -3:].mean() for _ in "ab"] for world in worlds)
    return np.std([b - a for a, b in pairs])


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 6])
def test_equal_mixes_are_rarely_called_different(count):
    def called_different(world):
        return any_verdict([world.mix(3) for _ in range(count)])

    assert rate(f"{count} equal mixes differ", called_different) <= 0.05


@pytest.mark.slow
def test_equal_runs_are_rarely_called_different_for_the_noise_of_their_checkpoints():
    def called_different(world):
        return any_verdict([world.mix(1), world.mix(1)])

    assert rate("equal runs differ", called_different, seed_shift=0, step_shift=0.03) <= 0.05


@pytest.mark.parametrize("count", [2, 6])
def test_a_gap_of_five_standard_errors_is_found(count):
    gap = 5 * standard_error()

    def found(world):
        mixes = [world.mix(3) for _ in range(count)]
        mixes[1] = [run - gap for run in mixes[1]]
        comparison = compare(mixes)
        if count > 2:
            return any(s.mix.name == "1" and "0" in s.names("b") for s in comparison.ranking())
        return any(v.key == comparison.key and v.verdict == "b" for v in comparison.recent())

    assert rate(f"a gap among {count} mixes is found", found) >= 0.8


def stops(run, baseline=None, **rule):
    settings = load_settings({"early_stop": {"patience": PATIENCE, **rule}, "baseline": "other"})
    curve = in_memory(run, with_values=rule["rule"] == "target")
    found = looks(curve, settings, None if baseline is None else in_memory(baseline))
    return any(look.stops for look in found)


@pytest.mark.parametrize("min_delta", [0.005, 0.03])
@pytest.mark.parametrize("shape", ["steadily", "in jumps"])
def test_a_run_that_gains_min_delta_in_each_window_goes_on(min_delta, shape):
    windows = np.arange(LOOKS) / PATIENCE
    trend = -min_delta * (windows if shape == "steadily" else np.floor(windows))

    def stopped(world):
        return stops(*world.mix(1, trend), rule="plateau", min_delta=min_delta)

    assert rate(f"a run that gains {min_delta} {shape} is stopped", stopped) <= 0.05


@pytest.mark.parametrize(("memory", "most"), [(0.5, 0.05), (0.8, 0.25)])
def test_noise_that_lingers_makes_some_false_plateaus(memory, most):
    def stopped(world):
        trend = -0.005 * np.arange(LOOKS) / PATIENCE
        return stops(*world.mix(1, trend), rule="plateau", min_delta=0.005)

    assert rate(f"a gaining run is stopped at memory {memory}", stopped, memory=memory) <= most


@pytest.mark.parametrize("min_delta", [0.015, 0.03])
def test_a_flat_run_is_stopped(min_delta):
    def stopped(world):
        return stops(*world.mix(1, FLAT), rule="plateau", min_delta=min_delta)

    assert rate(f"a flat run is stopped at min_delta={min_delta}", stopped) >= 0.8


@pytest.mark.parametrize(("seed_shift", "min_delta"), [(0.01, 0.03), (0, 0)])
def test_a_run_that_equals_its_baseline_goes_on(seed_shift, min_delta):
    def stopped(world):
        return stops(*world.mix(2), rule="futility", min_delta=min_delta)

    name = f"a run that equals its baseline is stopped at min_delta={min_delta}"
    assert rate(name, stopped, seed_shift=seed_shift) <= 0.05


def test_a_run_far_behind_its_baseline_is_stopped():
    def stopped(world):
        run, baseline = world.mix(2)
        return stops(run + 0.1, baseline, rule="futility", min_delta=0.03)

    assert rate("a run 0.1 behind its baseline is stopped", stopped) >= 0.8


@pytest.mark.parametrize(("lead", "low", "high"), [(0, 0, 0.05), (0.03, 0.8, 1)])
def test_a_target_is_reached_only_by_a_run_that_is_past_it(lead, low, high):
    def stopped(world):
        [run] = world.mix(1, FLAT)
        noise = world.draw.normal(0, 0.01, (LOOKS, 1, 1))
        level = run[0] - overall(run[0]) + 1
        return stops(level - lead + noise, rule="target", target=1)

    assert low <= rate(f"a run {lead} past its target is stopped", stopped) <= high


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize(
    ("rule", "gain"),
    [
        ({"rule": "plateau", "min_delta": 0.005}, 0.005 / PATIENCE),
        ({"rule": "target", "target": 1}, 0),
        ({"rule": "futility", "min_delta": 0}, 0),
    ],
    ids=["plateau", "target", "futility"],
)
def test_merged_scores_stop_no_more_runs_falsely(size, rule, gain):
    """Each run sits on its rule's threshold, and each score shares its neighbours' noise."""
    settings, count = EarlyStopSettings(patience=PATIENCE, **rule), 2 * LOOKS

    def stopped(world):
        noise = np.convolve(
            world.draw.normal(0, 0.02, count + size - 1), np.ones(size) / size, "valid"
        )
        values = (rule["rule"] != "futility") - gain * np.arange(count) + noise
        steps = range(size, size + count)
        return any(look.stops for look in looks_at_scores(steps, values, settings, merged=size))

    assert rate(f"{rule['rule']} stops falsely on means of {size}", stopped) <= 0.05

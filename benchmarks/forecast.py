"""Calibrates the forecast on real training curves, and judges it and the stop rules on them.

python benchmarks/forecast.py FOLDER

FOLDER holds a CSV file for each finished run, named SIZE-LENGTH.csv (see benchmarks/README.md).
Each model size is judged with constants that were fitted on the other sizes alone.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import optimize, stats

from aptbench_callback.config.settings import EarlyStopSettings
from aptbench_callback.stats.forecast import EARLIEST, Calibration, Forecast, History
from aptbench_callback.stats.stopping import forecast_looks, looks_at_scores

MEAN = "mean_bpb"
FITTED_AT, JUDGED_AT = (EARLIEST + 0.03, 0.3, 0.5, 0.7, 0.9), (0.3, 0.5, 0.7)
WINDOWS = (0.2, 0.25, 0.33, 0.5)


def read_runs(folder):
    """By run and key, the whole curve."""
    runs = {}
    for path in sorted(Path(folder).glob("*.csv")):
        table = np.genfromtxt(path, delimiter=",", names=True)
        steps = table["step"].astype(int)
        rates = np.stack([steps, table["learning_rate"]], axis=1)
        for key in (name for name in table.dtype.names if name.endswith("_bpb")):
            runs[path.stem, key] = History(key, steps, table[key], rates)
    return runs


def size_of(run):
    return run.partition("-")[0]


def thinned(history, count):
    """As if the run had been evaluated only so many times."""
    marks = np.arange(1, count + 1) / count * history.end
    kept = np.unique(np.searchsorted(history.steps, marks, side="right") - 1)
    return replace(history, steps=history.steps[kept], values=history.values[kept])


def calibrate(runs):
    """The window under which the errors are likeliest, with its constants."""
    cases = [
        (size_of(run), history.up_to(share * history.end), history.values[-1])
        for (run, _), history in runs.items()
        for share in FITTED_AT
    ]
    _, best = min(_fit(cases, window) for window in WINDOWS)
    return Calibration(*(round(float(constant), 2) for constant in best))


def _fit(cases, window):
    means = [case for case in cases if case[1].key == MEAN]

    def errors(shape):
        tried = Calibration(window, *shape, 0, 0, 1)
        return [
            np.log(Forecast(seen, tried, trial=True).at(seen.end).value / end)
            for _, seen, end in means
        ]

    shape = optimize.least_squares(errors, [0.4, 1], loss="soft_l1", f_scale=0.01, xtol=1e-3).x
    rows = []
    for _, seen, end in cases:
        forecast, squares = Forecast(seen, Calibration(window, *shape, 0, 0, 1), trial=True), []
        for sources in ((0, 0), (1, 0), (0, 1)):  # the squares of the margins add up
            forecast.calibration = Calibration(window, *shape, *sources, 1)
            found = forecast.at(seen.end)
            squares.append(np.log(found.high / found.value) ** 2)
        rows.append([abs(np.log(found.value / end)), *squares])
    error, noise, with_gain, with_drift = np.array(rows).T
    is_mean = np.array([seen.key == MEAN for _, seen, _ in cases])
    weights = np.where(is_mean, 1 / is_mean.sum(), 1 / max(1, (~is_mean).sum()))

    def margins(gain, drift):
        return np.sqrt(noise + gain**2 * (with_gain - noise) + drift**2 * (with_drift - noise))

    def surprise(sources):
        scales = margins(*sources) / stats.t.ppf(0.975, 8)
        return -weights @ stats.t.logpdf(error, 8, scale=scales)

    fit = optimize.minimize(surprise, [0.1, 1], method="Nelder-Mead")
    ratios, sizes = error / margins(*fit.x), np.array([size for size, _, _ in cases])
    groups = [(sizes == size) & (is_mean == kind) for size in set(sizes) for kind in (True, False)]
    widening = max(np.quantile(ratios[group], 0.95) for group in groups if group.any())
    return fit.fun, (window, *shape, *np.abs(fit.x), widening)


def held_out_calibrations(runs):
    return {
        size: calibrate({name: run for name, run in runs.items() if size_of(name[0]) != size})
        for size in dict.fromkeys(size_of(run) for run, _ in runs)
    }


def accuracy(runs, calibrations, share):
    """The median errors of the forecast and the last value, the coverage, and the median width."""
    rows = []
    for (run, _), history in runs.items():
        seen, end = history.up_to(share * history.end), history.values[-1]
        found = Forecast(seen, calibrations[size_of(run)]).at(seen.end)
        rows.append([found.value - end, seen.values[-1] - end, found.high - found.low])
        rows[-1].append(found.low <= end <= found.high)
    error, last, width, held = np.abs(rows).T
    return np.median(error), np.median(last), held.mean(), np.median(width)


def stop_share(looks, history):
    """How far into the run the rule stops it, or infinity."""
    return next((look.step / history.end for look in looks if look.stops), np.inf)


def forecast_stops(runs, calibrations, beyond):
    """With a target that lies so far beyond each run's real end."""
    shares = []
    for (run, _), history in runs.items():
        goal, calibration = history.values[-1] - beyond, calibrations[size_of(run)]
        looks = forecast_looks(history, goal, "", calibration=calibration)
        shares.append(stop_share(looks, history))
    return np.array(shares)


def other_stops(means):
    """By case, where the plateau, target and futility rules stop each run."""
    found = defaultdict(list)

    def add(case, history, steps, values, **rule):
        looks = looks_at_scores(steps, values, EarlyStopSettings(key=MEAN, **rule))
        found[case].append(stop_share(looks, history))

    for (run, _), whole in means.items():
        end, plateau = whole.values[-1], {"rule": "plateau", "min_delta": 0.01}
        for name, own in (("all", whole), ("20", thinned(whole, 20))):
            case = f"plateau, min_delta 0.01, {name} evaluations"
            add(case, own, own.steps, own.values, **plateau)
        curve = (whole, whole.steps, whole.values)
        add("target 0.01 beyond the end", *curve, rule="target", target=end - 0.01)
        add("target 0.05 short of the end", *curve, rule="target", target=end + 0.05)
        twin = run.removesuffix("-rerun") if run.endswith("-rerun") else f"{run}-rerun"
        if other := means.get((twin, MEAN)):
            steps, ours, theirs = np.intersect1d(whole.steps, other.steps, return_indices=True)
            gaps = whole.values[ours] - other.values[theirs]
            rule = {"rule": "futility", "min_delta": 0.03}
            add("futility, min_delta 0.03, against its rerun", whole, steps, gaps, **rule)
            add("the same, with 0.1 added to the run", whole, steps, gaps + 0.1, **rule)
    return {case: np.array(shares) for case, shares in found.items()}


def main(folder):
    runs = read_runs(folder)
    calibrations = held_out_calibrations(runs)
    for size, calibration in calibrations.items():
        print(f"without {size}: {calibration}")
    print(f"on all sizes: {calibrate(runs)}\n")
    groups = defaultdict(dict)
    for (run, key), history in runs.items():
        groups[key][run, key] = history
    means = groups.pop(MEAN)
    tasks = {name: history for name, history in runs.items() if name not in means}
    sparse = {name: thinned(history, 20) for name, history in means.items()}
    print(f"{'':28}  from   error  last value  held   width")
    for name, group, shares in [
        (MEAN, means, JUDGED_AT),
        ("single tasks", tasks, JUDGED_AT),
        (f"{MEAN}, 20 evaluations", sparse, JUDGED_AT[1:]),
        *((key, group, [0.5]) for key, group in groups.items()),
    ]:
        for share in shares:
            error, last, held, width = accuracy(group, calibrations, share)
            print(f"{name:28}  {share:4.0%}  {error:.4f}  {last:10.4f}  {held:4.0%}  {width:.4f}")
    stops = {}
    for name, group in {"the mean": means, "20 evaluations": sparse, "single tasks": tasks}.items():
        for beyond in (0.08, 0):
            case = f"forecast, {name}, target {beyond} beyond the end"
            stops[case] = forecast_stops(group, calibrations, beyond)
    print(f"\n{'':55}  stopped  by 60%  at a median of")
    for case, shares in (stops | other_stops(means)).items():
        stopped = shares[np.isfinite(shares)]
        median = f"{np.median(stopped):.0%}" if len(stopped) else ""
        print(f"{case:55}  {len(stopped):3}/{len(shares):<3}  {(shares <= 0.6).sum():6}  {median}")


if __name__ == "__main__":
    main(*sys.argv[1:])

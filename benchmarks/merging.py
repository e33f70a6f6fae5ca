"""Merged scores beside real decay branches, and the forecast that follows them.

python benchmarks/merging.py RESULTS.json [SEED...]

Runs that RESULTS.json already holds are not trained again.
"""

import copy
import json
import sys
from collections import deque
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from tiny_runs import WARM_UP, Run, bits_per_byte

from aptbench_callback.stats.forecast import Forecast, History

MIXES = {
    "even": {"python": 1, "prose": 1, "c": 1},
    "python": {"python": 4, "prose": 1, "c": 1},
    "prose": {"python": 1, "prose": 3, "c": 2},
}
EVERY, SIZE, POINTS, DECAY = 20, 8, (800, 1600), 0.2


def score(model):
    return float(np.mean([*bits_per_byte(model).values()]))


def train(weights, seed):
    run, kept = Run(weights, seed), deque(maxlen=SIZE)
    mean, found = copy.deepcopy(run.model), {"steps": [], "plain": [], "merged": [], "decayed": []}
    for step in range(EVERY, POINTS[-1] + 1, EVERY):
        run.train(step)
        kept.append(copy.deepcopy(run.model.state_dict()))
        if step % (2 * EVERY) == 0 or step <= POINTS[0]:
            mean.load_state_dict({n: torch.stack([w[n] for w in kept]).mean(0) for n in kept[0]})
            for name, value in (
                ("steps", step),
                ("plain", score(run.model)),
                ("merged", score(mean)),
            ):
                found[name].append(value)
        for point in (point for point in POINTS if step == point * (1 - DECAY)):
            (branch := copy.deepcopy(run)).decay(point)
            found["decayed"].append(score(branch.model))
    return found


def noise(steps, values):
    """About a smooth curve, in the second half of the way to the first point."""
    near = (steps > POINTS[0] / 2) & (steps <= POINTS[0])
    x, y = np.log(steps[near]), values[near]
    residuals = y - np.polyval(np.polyfit(x, y, 2), x)
    return residuals.std(ddof=3), np.corrcoef(residuals[1:], residuals[:-1])[0, 1]


def forecast_errors(run):
    """From half-way, of the run that decays at its end: without merged scores, and with them."""
    end, start = POINTS[-1], int(POINTS[-1] * (1 - DECAY))
    rates = [(0, 0), (WARM_UP, 1), (start, 1), (end, 0)]
    rates = [(step, np.interp(step, *zip(*rates, strict=True))) for step in range(0, end + 1, 10)]
    plain = History("bpb", run["steps"], run["plain"], rates)
    merged = History(
        "bpb", run["steps"][SIZE - 1 :], run["merged"][SIZE - 1 :], rates, merge_size=SIZE
    )
    ends = [Forecast(h.up_to(end / 2)).at(end) for h in (plain, replace(plain, merged=merged))]
    return [own.value - run["decayed"][-1] for own in ends], ends[1].high >= run["decayed"][-1]


def main(path, *seeds):
    stored = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    runs = {}
    for name, (mix, seed) in ((f"{m}-{s}", (m, s)) for s in seeds or "01" for m in MIXES):
        if name not in stored:
            stored[name] = train(MIXES[mix], int(seed))
            Path(path).write_text(json.dumps(stored))
        runs[name] = {key: np.array(values) for key, values in stored[name].items()}
    for index, point in enumerate(POINTS):
        rows = [
            [*(r[k][r["steps"] == point][0] for k in ("plain", "merged")), r["decayed"][index]]
            for r in runs.values()
        ]
        plain, merged, decayed = np.array(rows).T
        closed = (plain - merged) / (plain - decayed)
        print(f"step {point}: plain, merged and decayed: {np.mean(rows, axis=0).round(3)}")
        print(f"  gap closed: {np.median(closed):.0%} ({closed.min():.0%} to {closed.max():.0%})")
        pairs = list(combinations(range(len(runs)), 2))
        for kind, values in {"plain": plain, "merged": merged}.items():
            agree = sum((values[a] < values[b]) == (decayed[a] < decayed[b]) for a, b in pairs)
            print(f"  {kind} scores order {agree} of {len(pairs)} pairs as the branches do")
    for kind in ("plain", "merged"):
        spread, lag_one = np.median(
            [noise(run["steps"], run[kind]) for run in runs.values()], axis=0
        )
        print(f"{kind} noise: {spread:.4f}, with a correlation of {lag_one:.2f} at lag one")
    errors, held = zip(*map(forecast_errors, runs.values()), strict=True)
    plain, merged = np.median(np.abs(errors), axis=0)
    print(f"forecast's median error: {plain:.4f} from plain scores, {merged:.4f} from merged ones")
    print(f"its bound holds in {sum(held)} of {len(held)}; errors: {np.round(errors, 3).tolist()}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Draws mixes of three sources, trains a tiny model on each, fits, and trains the proposal.

python benchmarks/mix_loop.py RUNS.csv
"""

import json
import subprocess
import sys

import pandas as pd
from tiny_runs import SOURCES, Run, bits_per_byte

STEPS = 400


def mix(*arguments):
    command = [sys.executable, "-m", "aptbench_callback", "mix", *arguments, "--json"]
    return [*map(json.loads, subprocess.check_output(command).splitlines())]


def train(weights, seed):
    (run := Run(weights, seed)).train(STEPS * 4 // 5)
    run.decay(STEPS)
    scores = {f"{name}_bpb": value for name, value in bits_per_byte(run.model).items()}
    return {f"mix/{name}": weight for name, weight in weights.items()} | scores


sizes = [f"--size={name}={text.numel()}" for name, (text, _) in SOURCES.items()]
drawn = mix(*sizes, "--draws=24")  # as it advises, when the fit to the first 12 is refused
runs = pd.DataFrame(train(line["weights"], seed) for seed, line in enumerate(drawn))
runs.to_csv(sys.argv[1], index=False)
[proposal] = mix(sys.argv[1], "--key=*_bpb")
again = pd.DataFrame(train(proposal["weights"], seed) for seed in (100, 101))
tried, real = (table.filter(like="_bpb").mean(axis=1) for table in (runs, again))
print("proposed:", {name: round(weight, 3) for name, weight in proposal["weights"].items()})
print("predicted: {value:.3f} ({low:.3f} to {high:.3f})".format(**proposal))
print(f"cross-validated rank correlation: {proposal['rank_correlation']:.2f}")
print(f"real, with two seeds: {real.round(3).tolist()}")
print(f"{len(runs)} drawn mixes: best {tried.min():.3f}, median {tried.median():.3f}")

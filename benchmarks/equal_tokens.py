"""How well each suite tells two models apart, when each may run the same number of tokens.

    python benchmarks/equal_tokens.py APTBENCH_CHECKOUT WORK_FOLDER [--later]

Results are kept in the work folder, so an interrupted run goes on where it stopped.
"""

import argparse
import json
import subprocess
import sys
from bisect import bisect_right
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from aptbench_callback.backends.base import added_tokens
from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.plan import EvalPlan

MODELS = [f"HuggingFaceTB/SmolLM{name}" for name in ("-135M", "2-135M", "2-360M")]
TOKENS = 25_000
# The tasks whose rows the test data holds, that have bits per byte and fit SmolLM's 2,048 tokens.
TASKS = "env_setup/action,env_setup/error,deepresearch/plan_zh,deepresearch/summ_ans_en"
PARTS = ("action", "edit", "observation")
CONTROL = "trajectory/observation_bpb"


def within_budget(settings: dict) -> tuple[dict, int]:
    """The settings with the largest `limit` that runs at most TOKENS, and those tokens."""
    tokenizer = AutoTokenizer.from_pretrained(MODELS[0])

    @cache
    def cost(limit: int) -> int:
        given = load_settings(settings, {"limit": limit, "likelihood_only": True})
        [suite] = EvalPlan(given, given.max_context, tokenizer, len(tokenizer)).suites
        return sum(added_tokens(suite.requests()).values())

    high = 8
    while cost(high) <= TOKENS:
        high *= 2
    limit = bisect_right(range(high), TOKENS, lo=1, key=cost) - 1
    return settings | {"limit": limit}, cost(limit)


def score(model: str, flags: list[str], saved: Path) -> list[dict]:
    if not saved.exists():
        command = [sys.executable, "-m", "aptbench_callback", "eval", model, *flags, "--json"]
        command.append(f"--output-dir={saved.with_suffix('')}")
        saved.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return json.loads(saved.read_bytes())["items"]


def totals(items: list[dict], metric: str) -> np.ndarray:
    """Bits and bytes, by task and cluster."""
    tasks, clusters = (sorted({item[name] for item in items}) for name in ("task", "cluster"))
    table = np.zeros((2, len(tasks), len(clusters)))
    for item in items:
        own = [item["metrics"].get(f"{metric}_{unit}", 0) for unit in ("bits", "bytes")]
        table[:, tasks.index(item["task"]), clusters.index(item["cluster"])] += own
    return table


def replicates(items: list[dict], metric: str) -> np.ndarray:
    """The mean of the tasks' bits per byte: on all clusters, and then without each in turn."""
    table = totals([item for item in items if item["metrics"]], metric)
    whole = table.sum(axis=2, keepdims=True)
    bits, sizes = np.concatenate([whole, whole - table], axis=2)
    return (bits / sizes).mean(axis=0)


def z(gains: np.ndarray) -> float:
    """The gain over its standard error, by the cluster jackknife."""
    return gains[0] / np.sqrt(gains[1:].var() * (len(gains) - 2)) if gains[0] else 0.0


def measure(name: str, given: dict, pair: tuple[str, str], work: Path) -> None:
    """Prints each key's two scores and z."""
    settings, tokens = within_budget(given)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--likelihood-only", "--dtype=float32"]
    first, second = (score(m, flags, work / f"{name}.{Path(m).name}.json") for m in pair)
    assert [item["prompt_hash"] for item in first] == [item["prompt_hash"] for item in second]
    metrics = {"overall_bpb": "gold"}
    if "trajectories" in given:
        metrics = {"trajectory_bpb": "gold"} | {f"trajectory/{p}_bpb": p for p in PARTS}
    values = {key: (replicates(first, m), replicates(second, m)) for key, m in metrics.items()}
    print(f"{name}, {' against '.join(pair)}: {len(first)} items, {tokens:,} tokens")
    for key, (a, b) in values.items():
        line = f"  {key}: {a[0]:.3f} to {b[0]:.3f}, z {z(a - b):+.1f}"
        if CONTROL in values and key != CONTROL:
            net = values[CONTROL][1] / values[CONTROL][0] - b / a
            line += f"; net of the control {net[0]:+.1%}, z {z(net):+.1f}"
        print(line, flush=True)


def measure_later(items: Path, work: Path) -> None:
    """Prints each later task's scores and z. A row counts as one byte, to give an accuracy."""
    flags = [f"--items={items}", "--tasks=tool,math", "--limit=16", "--dtype=bfloat16"]
    pair = [score(m, flags, work / f"later.{Path(m).name}.json") for m in MODELS[1:]]
    for item in (*pair[0], *pair[1]):
        item["metrics"] |= {"right_bits": item["correct"], "right_bytes": 1}
    for task in ("agentic_math", "tool", *dict.fromkeys(item["task"] for item in pair[0])):
        own = [[item for item in scored if item["task"].startswith(task)] for scored in pair]
        (a, b), (c, d) = ([replicates(o, metric) for o in own] for metric in ("gold", "right"))
        print(f"{task}: bits per byte {a[0]:.3f} to {b[0]:.3f}, z {z(a - b):+.1f}", end="; ")
        print(f"accuracy {c[0]:.0%} to {d[0]:.0%}, z {z(d - c):+.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--trajectories", default="swe-verified")
    parser.add_argument("--outcomes")
    parser.add_argument("--later", action="store_true", help="measure the later tasks instead")
    options = parser.parse_args()
    (work := options.work).mkdir(parents=True, exist_ok=True)
    if options.later:
        return measure_later(options.items, work)
    runs = {"trajectories": options.trajectories, "items": "none", "max_context": 1024}
    runs |= {"outcomes": options.outcomes} if options.outcomes else {}
    official = {"items": options.items, "tasks": TASKS, "max_context": 2048}
    for pair in pairwise(MODELS):
        measure("trajectories", runs, pair, work)
        measure("aptbench", official, pair, work)


if __name__ == "__main__":
    main()

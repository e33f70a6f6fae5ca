"""What the leak check finds, what it marks in clean data, and what it and the audit cost.

python benchmarks/leaks.py --items APTBENCH --trajectories FOLDER --outcomes FILE
"""

import argparse
import json
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from released import released_environment
from transformers import AutoModelForCausalLM, AutoTokenizer

from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.leaks import LeakMarker
from aptbench_callback.evaluation.plan import EvalPlan
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.items.probes import Probes, TokenGrams
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.training.distributed import Ranks
from aptbench_callback.training.leak_check import LeakCheck
from aptbench_callback.trajectories.successful_runs import SuccessfulRuns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--items", default="official")
parser.add_argument("--trajectories", default="swe-verified")
parser.add_argument("--outcomes", nargs="*")
parser.add_argument("--decon-python", help="an interpreter that has Ai2's `decontaminate`")
parser.add_argument("--parts", nargs="+", default=["marks", "cost", "audit"])
options = parser.parse_args()
tokenizer, scratch = AutoTokenizer.from_pretrained(options.model), tempfile.TemporaryDirectory()
folder, library = Path(scratch.name), Path(sysconfig.get_path("stdlib"))
sources = [p for p in sorted(library.rglob("*.py")) if not {"site-packages", "test"} & {*p.parts}]
stdlib = [path.read_text(errors="replace") for path in sources]


def plan_of(**settings):
    return EvalPlan(load_settings(settings, {"likelihood_only": True}), 4096, tokenizer, 1 << 20)


def found_in(probes, grams, documents):
    """The documents are packed, cut into sequences of 2,048 tokens, and shuffled."""
    encoded = tokenizer(documents, verbose=False)["input_ids"]
    tokens = np.concatenate([[*own, tokenizer.eos_token_id] for own in encoded])
    sequences = np.split(tokens, range(2048, len(tokens), 2048))
    random.Random(0).shuffle(sequences)
    seen = np.isin(probes.hashes, grams.hashes(grams.symbols(np.concatenate(sequences))))
    return {probes.parts[part][0] for part in probes.found(seen)}, len(tokens)


def marks():
    """Half of the tasks' runs are scored, and the other half are the clean trajectories."""
    runs = list(SuccessfulRuns([options.trajectories], options.outcomes))
    clusters = sorted({run.cluster for run in runs})
    plan = plan_of(
        items=options.items, trajectories=options.trajectories, outcomes=options.outcomes
    )
    texts = [t for s in plan.suites for t in s.texts() if t.cluster not in clusters[::2]]
    probes = Probes(texts, grams := TokenGrams(tokenizer))
    scored = {index for index, text in enumerate(texts) if text.task}
    print(f"{len(scored):,} items, of which {probes.too_short} are too short to look for")
    whole = {run.name: (run.cluster, "\n".join(run.transcript.texts())) for run in runs}
    others = [text for cluster, text in whole.values() if cluster in clusters[::2]]
    for name, documents in {"standard library": stdlib, "other tasks' runs": others}.items():
        found, count = found_in(probes, grams, documents)
        windows = sum(texts[index].task == "trajectory" for index in found)
        print(f"{name}, {count:,} tokens: {len(found)} marked, {windows} of them windows")
    items = open_items(load_settings({"items": options.items}).items, None)
    rows = {(task.name, item.row): item for task in items.tasks for item in items.rows(task)}
    leaked = set(clusters[1::2][::3]) | set(sorted({item.cluster for item in rows.values()})[::3])
    planted = {index for index in scored if texts[index].cluster in leaked}
    own = [rows[texts[index][:2]] for index in planted if texts[index][:2] in rows]
    documents = ["\n".join([*item.values.values(), item.gold]) for item in own]
    documents += [text for cluster, text in whole.values() if cluster in leaked]
    for name, form in {"as text": str, "as JSON": json.dumps}.items():
        found, _ = found_in(probes, grams, [*map(form, documents)])
        windows = {index for index in planted if texts[index].task == "trajectory"}
        print(
            f"a third, {name}: {len(found & planted)} of {len(planted)} marked "
            f"({len(found & windows)} of {len(windows)} windows), and {len(found - planted)} others"
        )


def cost():
    run, plan = RunFolder(folder), plan_of(items=options.items)
    tracemalloc.start()
    print(LeakMarker(run, plan).write_probes(1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    check = LeakCheck(model, run, 1, 0, Ranks())
    batch = torch.tensor([tokenizer(stdlib[0] + stdlib[1] + stdlib[2])["input_ids"][:1024]])
    started = time.process_time()
    model(input_ids=batch, labels=batch).loss.backward()
    step, started = time.process_time() - started, time.process_time()
    for _ in range(100):
        check.see(batch)
    share = (time.process_time() - started) / 100 / step
    held = sum(tensor.nbytes for tensor in check._tensors.values())
    print(f"{share:.4%} of a {step:.1f} s step; {held / 1e6:.1f} MB on a rank")
    print(f"{peak / 1e6:.0f} MB at most in the sidecar, as it makes the probes")


# A child's peak memory starts at its parent's, so a small process starts the command.
LAUNCHER = """import resource, subprocess as s, sys
s.run(sys.argv[1:], check=True, stdout=s.DEVNULL, stderr=s.DEVNULL)
print(*resource.getrusage(resource.RUSAGE_CHILDREN)[:3])"""


def timed(command, cores, environment=None):
    """Seconds on the clock, CPU seconds, and the largest process's MB."""
    pinned = [sys.executable, "-c", LAUNCHER, "taskset", "-c", f"0-{cores - 1}", *command]
    started = time.monotonic()
    user, system, memory = map(float, subprocess.check_output(pinned, env=environment).split())
    return np.array([time.monotonic() - started, user + system, memory / 1e3])


def audit():
    """Each rate is from the difference between a large corpus and a small one."""
    lines = "".join(json.dumps({"text": text}) + "\n" for text in stdlib).encode()
    tokens = np.concatenate(tokenizer(stdlib, verbose=False)["input_ids"]).astype("<u2").tobytes()
    for size, copies in {"small": 6, "large": 30}.items():
        for name, content in {"text/a.jsonl": lines, "tokens/a.bin": tokens * 2}.items():
            (folder / size / name).parent.mkdir(parents=True)
            (folder / size / name).write_bytes(content * copies)
    ours = [sys.executable, "-Pm", "aptbench_callback", "items", "audit", "--items", options.items]
    released = released_environment(folder / "release", "4ef4d40")
    (shim := folder / "release/aptbench_callback").joinpath("shipped_items").symlink_to("../items")
    shim.joinpath("shipped_configs").symlink_to("../configs")
    shards = [*ours, "--tokenizer", options.model, "--corpus"]
    contenders = {
        "4ef4d40, text, one core": ([*ours, "--corpus"], "text", 1, released),
        "text, one core": ([*ours, "--corpus"], "text", 1, None),
        "text, two cores": ([*ours, "--corpus"], "text", 2, None),
        "tokens, one core": (shards, "tokens", 1, None),
        "tokens, two cores": (shards, "tokens", 2, None),
    }
    if options.decon_python:
        items = open_items(load_settings({"items": options.items}).items, None)
        rows = [item for task in items.tasks for item in items.rows(task)]
        (evals := folder / "evals").mkdir()
        with (evals / "rows.jsonl").open("w") as file:
            for number, item in enumerate(rows):
                about = {"eval_key": item.task.name, "eval_instance_index": number, "split": "test"}
                about |= {"doc_id": number, "fingerprint": str(number)}
                row = {"question": " ".join(item.values.values()), "answer": item.gold}
                print(json.dumps(about | row), file=file)
        script = (
            f"import decon, sys; decon.detect(decon.Config(sys.argv[1], '{evals}', '{folder}/out'))"
        )
        contenders["decontaminate, one core"] = (
            [options.decon_python, "-c", script],
            "text",
            1,
            None,
        )
    for name, (command, kind, cores, environment) in contenders.items():
        small, large = (
            timed([*command, folder / size / kind], cores, environment)
            for size in ("small", "large")
        )
        amount, unit = (len(lines), "MB") if kind == "text" else (len(tokens), "M tokens")
        clock, cpu = 24 * amount / 1e6 / (large - small)[:2]
        print(
            f"{name}: {clock:.1f} {unit}/s, {cpu:.1f} a CPU second;",
            f"{small[2]:.0f} and {large[2]:.0f} MB",
            flush=True,
        )


for part in options.parts:
    {"marks": marks, "cost": cost, "audit": audit}[part]()

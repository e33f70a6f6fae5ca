"""Times `aptbench eval --lm-eval-tasks` against the `lm_eval` command, on local tasks.

    python benchmarks/harness.py

Each command has a process of its own, and the harness gets its best batch size. The target must
hold for the whole command, and also beyond the first item, which leaves out starting and loading.
Exits 1 if a metric differs or a target is missed.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import yaml

TARGETS = {"five_shot": 3, "zero_shot": 1}
SHOTS = 5
METRICS = ("acc", "acc_norm", "brier_score")


def questions(count, seed):
    """How a passage of Python's manual goes on. About as long as MMLU's and HellaSwag's items."""
    words = [word for text in topics.values() for word in text.split() if word.isalpha()]
    draw = random.Random(seed)
    for _ in range(count):
        starts, label = [draw.randrange(40, len(words) - 10) for _ in range(4)], draw.randrange(4)
        yield {
            "text": " ".join(words[starts[label] - 35 : starts[label]]),
            "choices": [" ".join(words[start : start + draw.randint(4, 9)]) for start in starts],
            "label": label,
        }


def write_task(folder, name, rows):
    files = {"test": folder / f"{name}.jsonl", "dev": folder / "shots.jsonl"}
    for file, own in zip(files.values(), (questions(rows, 0), questions(SHOTS, 1)), strict=True):
        file.write_text("".join(json.dumps(row) + "\n" for row in own))
    options = "".join(f"{letter}. {{{{choices[{n}]}}}}\n" for n, letter in enumerate("ABCD"))
    lettered = {  # as MMLU asks
        "doc_to_text": f"{{{{text}}}}\n{options}Answer:",
        "doc_to_choice": list("ABCD"),
        "num_fewshot": SHOTS,
        "fewshot_split": "dev",
        "fewshot_config": {"sampler": "first_n"},
    }
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {split: str(file) for split, file in files.items()}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_target": "label",
        "metric_list": [{"metric": metric} for metric in METRICS],
    }
    config |= (
        lettered if name == "five_shot" else {"doc_to_text": "text", "doc_to_choice": "choices"}
    )
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return path


def timed(given, folder, *arguments):
    """The output and the seconds of one command: CPU time on a CPU, and else wall time."""
    quiet = {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    before, started = os.times(), time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | quiet, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return done.stdout, cpu if given.device == "cpu" else time.perf_counter() - started


def ours(given, task, rows):
    output, seconds = timed(
        *(given, task.parent, "aptbench_callback", "eval", given.model, "--items=none", "--json"),
        *("--backend=transformers", "--dtype=float32", f"--lm-eval-tasks={task}"),
        *(f"--limit={rows}", f"--output-dir={task.with_suffix(f'.{rows}')}"),
    )
    print(f"{task.stem}, {rows} items: aptbench {seconds:.0f} s", flush=True)
    scores = json.loads(output)["scores"]
    return {metric: scores[f"lm_eval/{task.stem}:{metric}"] for metric in METRICS}, seconds


def theirs(given, task, rows, batch_size):
    output = task.with_suffix(f".{rows}-{batch_size}")
    _, seconds = timed(
        *(given, task.parent, "lm_eval", "--model=hf", f"--tasks={task}", f"--limit={rows}"),
        f"--model_args=pretrained={given.model},dtype=float32",
        *(f"--device={given.device}", f"--batch_size={batch_size}", f"--output_path={output}"),
    )
    print(f"{task.stem}, {rows} items: lm_eval {seconds:.0f} s in batches of {batch_size}")
    [file] = output.rglob("results*.json")
    scores = json.loads(file.read_text())["results"][task.stem]
    return {metric: scores[f"{metric},none"] for metric in METRICS}, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--device", default="cpu", help="on `cuda`, wall time decides")
    given, missed = parser.parse_args(), []
    if given.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with TemporaryDirectory() as scratch:
        for name, target in TARGETS.items():
            task = write_task(Path(scratch), name, given.rows)
            scores, seconds = ours(given, task, given.rows)
            runs = [theirs(given, task, given.rows, size) for size in given.batch_sizes]
            gap = max(abs(scores[m] - expected[m]) for expected, _ in runs for m in METRICS)
            best = min(taken for _, taken in runs)
            beyond_first = best - theirs(given, task, 1, 1)[1], seconds - ours(given, task, 1)[1]
            speed_ups = best / seconds, beyond_first[0] / beyond_first[1]
            print(
                f"{name}: {speed_ups[0]:.1f}x as fast, and {speed_ups[1]:.1f}x beyond the first "
                f"item; the target is {target}x. The metrics differ by at most {gap:.1e}.",
                flush=True,
            )
            missed += [f"{name}: the metrics differ"] * (gap > 1e-4)
            missed += [f"{name}: the target is missed"] * (min(speed_ups) < target)
    if missed:
        raise SystemExit("\n".join(missed))


if __name__ == "__main__":
    main()

"""Times `aptbench eval --lm-eval-tasks` against the `lm_eval` command, on local tasks.

    python benchmarks/harness.py

Each command has a process of its own, and its time includes starting, loading and tokenising.
The harness gets its best batch size. Exits 1 if a metric differs or a target is missed.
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
        "metric_list": [{"metric": name} for name in ("acc", "acc_norm", "brier_score")],
    }
    config |= (
        lettered if name == "five_shot" else {"doc_to_text": "text", "doc_to_choice": "choices"}
    )
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return path


def timed(folder, *arguments):
    """The output, wall seconds and CPU seconds of one command."""
    quiet = {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    before, started = os.times(), time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | quiet, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return done.stdout, time.perf_counter() - started, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--device", default="cpu", help="on `cuda`, wall time decides")
    given, missed = parser.parse_args(), []
    if given.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    clock = 1 if given.device == "cpu" else 0
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, target in TARGETS.items():
            task, theirs = write_task(folder, name, given.rows), []
            output, *ours = timed(
                *(folder, "aptbench_callback", "eval", given.model, "--items=none", "--json"),
                *("--backend=transformers", "--dtype=float32", f"--lm-eval-tasks={task}"),
                f"--output-dir={folder / name}",
            )
            result = json.loads(output)
            scoring = result["health"]["evaluation_s"] / ours[0]
            print(f"{name}, aptbench: {ours[0]:.0f} s, CPU {ours[1]:.0f} s, {scoring:.0%} scoring")
            for size in given.batch_sizes:
                _, *times = timed(
                    *(folder, "lm_eval", "--model=hf", f"--tasks={task}", f"--batch_size={size}"),
                    f"--model_args=pretrained={given.model},dtype=float32",
                    *(f"--device={given.device}", f"--output_path={folder / f'{name}-{size}'}"),
                )
                [file] = (folder / f"{name}-{size}").rglob("results*.json")
                expected = json.loads(file.read_text())["results"][name]
                gap = max(
                    abs(value - expected[f"{key.partition(':')[2]},none"])
                    for key, value in result["scores"].items()
                )
                print(
                    f"{name}, lm_eval at batch size {size}: {times[0]:.0f} s, CPU {times[1]:.0f} s; "
                    f"metrics differ by at most {gap:.1e}"
                )
                missed += [f"{name}: the metrics differ"] * (gap > 1e-4)
                theirs.append(times[clock])
            speed_up = min(theirs) / ours[clock]
            print(f"{name}: {speed_up:.1f}x as fast; the target is {target}x", flush=True)
            missed += [f"{name}: the target is missed"] * (speed_up < target)
    if missed:
        raise SystemExit("\n".join(missed))


if __name__ == "__main__":
    main()

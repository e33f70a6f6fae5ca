"""Which metric carries signal: between two small models, and along a tiny model's training run.

    python benchmarks/signal_to_noise.py APTBENCH_CHECKOUT WORK_FOLDER

Results are kept in the work folder, so an interrupted run goes on where it stopped.
"""

import argparse
import math
import shutil
from pathlib import Path

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    set_seed,
)

from aptbench_callback import APTBenchMonitor
from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.saved_model import evaluate_saved
from aptbench_callback.items.item_sets import ItemSet, open_items
from aptbench_callback.store.results import ItemRecord
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.aptbench.plan import plan_tasks
from aptbench_callback.suites.codec import Codec

SMALLER, LARGER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"
ROWS = 32
METRICS = {
    "": "correct",
    ":rouge1": "rouge1",
    ":gold_prob": "gold_prob",
    ":rank": "rank_correct",
    "_bpb": "gold_bits",
}
TINY_WINDOW = 2304
# One early checkpoint, and late ones so close together that they differ by noise alone.
EARLY_STEP, LATE_STEPS = 50, range(370, 401, 5)


def smallest_window(items: ItemSet, task: str) -> int:
    """The cheapest window, from 1,024 up, that enough rows fit: a CPU can afford no more."""
    codec = Codec(AutoTokenizer.from_pretrained(SMALLER))
    one, settings = open_items(str(items.root), [task]), load_settings({"limit": 1})
    windows = range(1024, 8192, 128)
    return next(w for w in windows if plan_tasks(one, codec, settings, w)[0].fit_accuracy >= ROWS)


def score(model: str, items: ItemSet, task: str, window: int, work: Path) -> list[ItemRecord]:
    run = RunFolder(work / Path(model).name / task)
    if not any(evaluation.status == "ok" for evaluation in run.evaluations()):
        given = {"items": items.root, "tasks": task, "max_context": window, "limit": ROWS}
        settings = load_settings(given, {"rank_options": True, "dtype": "float32"})
        evaluate_saved(model, run, settings, tokenizer=None, step=0, progress=lambda *_: None)
    return run.items(run.evaluations()[0])


def separation(smaller: list[ItemRecord], larger: list[ItemRecord], metric: str) -> str:
    """Both scores, and the paired, clustered z of the gap: positive if the larger model wins."""
    pairs = [(a, b) for a, b in zip(smaller, larger, strict=True) if metric in a.metrics]
    is_bpb = metric == "gold_bits"
    sizes = np.array([a.metrics["gold_bytes"] if is_bpb else 0.01 for a, _ in pairs])
    first, second = (np.array([pair[side].metrics[metric] for pair in pairs]) for side in (0, 1))
    gains = first - second if is_bpb else second - first
    gain = gains.sum() / sizes.sum()
    _, clusters = np.unique([a.cluster for a, _ in pairs], return_inverse=True)
    residuals = np.bincount(clusters, gains - gain * sizes) / sizes.sum()
    error = math.sqrt((residuals**2).sum() * len(residuals) / (len(residuals) - 1))
    scores = (f"{side.sum() / sizes.sum():.{3 if is_bpb else 1}f}" for side in (first, second))
    return " | ".join([*scores, f"{gain / error:+.1f}" if error else "equal"])


def train_tiny_model(items: ItemSet, run: RunFolder) -> None:
    """On the shots of the tasks that are not scored: text of the same kind, and no row."""
    others = [task for task in items.manifest.tasks if task not in items.tasks]
    shots = [shot for task in others for shot in items.template(task).shots]
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(shots, 4096, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer)
    tokens = torch.tensor(tokenizer("".join(shots))["input_ids"])
    set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=4096, num_attention_heads=2, max_position_embeddings=TINY_WINDOW, **sizes
        )
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    settings = {"items": items.root, "limit": ROWS, "rank_options": True, "mode": "blocking"}
    settings |= {"every_steps": 5, "start_step": EARLY_STEP - 1, "output_dir": run.path}
    with APTBenchMonitor(model=model, tokenizer=tokenizer, **settings) as monitor:
        for step in range(1, LATE_STEPS[-1] + 1):
            batch = tokens[torch.randint(len(tokens) - TINY_WINDOW, ()) :][None, :TINY_WINDOW]
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (EARLY_STEP, *LATE_STEPS):
                monitor.step(step)


def trend(run: RunFolder, key: str) -> str:
    """The gain from the early checkpoint to the late ones, over the scatter among those."""
    early, *late = (evaluation.scores[key].value for evaluation in run.evaluations())
    if np.ptp(late) == 0:
        return "flat" if early == late[0] else "a single jump"
    drift = np.polyval(np.polyfit(LATE_STEPS, late, 1), LATE_STEPS)
    noise = math.sqrt(((late - drift) ** 2).sum() / (len(late) - 2))
    return f"{(np.mean(late) - early) / noise * (-1 if key.endswith('_bpb') else 1):+.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()
    items, work = open_items(str(options.items.absolute()), None), options.work.absolute()
    tiny = RunFolder(work / "tiny-run")
    if len(tiny.evaluations()) <= len(LATE_STEPS):
        shutil.rmtree(tiny.path, ignore_errors=True)
        train_tiny_model(items, tiny)
    print("| Key | Window | 135M | 360M | Paired z | Tiny run: gain / noise |")
    print("|---|---|---|---|---|---|")
    for task in items.tasks:
        window = smallest_window(items, task.name)
        smaller, larger = (
            score(model, items, task.name, window, work) for model in (SMALLER, LARGER)
        )
        for suffix, metric in METRICS.items():
            if any(metric in record.metrics for record in smaller):
                key, gap = task.name + suffix, separation(smaller, larger, metric)
                print(f"| `{key}` | {window:,} | {gap} | {trend(tiny, key)} |", flush=True)


if __name__ == "__main__":
    main()

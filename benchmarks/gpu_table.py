"""Times likelihoods at 1B and 8B in bfloat16: each backend, lm-eval, and a plain prefill.

    python benchmarks/gpu_table.py --items APTBENCH_CHECKOUT --vllm-python PYTHON

The weights are random, which costs the same. Exits 1 if, on a GPU, the faster backend takes over
1.3 times a prefill of the prefix tree's tokens.
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import contenders
import torch
from contenders import GPUS, Job
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from aptbench_callback.suites.codec import Codec

TARGET = 1.3
TASKS = ("env_setup/action", "deepresearch/summ_ans_en")  # prompts that overlap much, and little
# Hidden size, MLP size, layers, heads and key-value heads: Llama 3's, and one to try this on a CPU.
SHAPES = {"1B": (2048, 8192, 16, 32, 8), "8B": (4096, 14336, 32, 32, 8), "tiny": (64, 128, 2, 2, 1)}
FLOOR = "prefill"


def save_model(size: str, folder: str) -> None:
    hidden, inner, layers, heads, shared = SHAPES[size]
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=shared,
        max_position_embeddings=contenders.CONTEXT,
    )
    with torch.device("cuda" if GPUS else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def seconds(work: Callable[[], object], forget: Callable[[], object] = lambda: None) -> float:
    """Of a second run, since the first compiles kernels."""
    work()
    forget()
    with contenders.Clock() as clock:
        work()
    return clock.wall


def on_transformers(folder: str, tokenizer, job: Job) -> dict[str, float]:
    with contenders.loaded(folder, "bfloat16", None) as backend:
        work = partial(contenders.likelihoods_alone, backend, job)
        ours = seconds(work, partial(contenders.load, backend, folder))
        backend.load(contenders.weights_of(folder), lambda: None)  # which frees the cache
        model, tree = backend.replicas[0].model, contenders.tree_tokens(job.golds)
        prefill = partial(contenders.prefill, model, job, tree)
        floor = seconds(prefill) * tree / prefill()
        harness = []
        for batch in (1, 4, 16, 64) if GPUS else (1,):
            runner = HFLM(model, tokenizer=tokenizer, batch_size=batch)
            with suppress(torch.OutOfMemoryError):
                harness.append(seconds(partial(contenders.harness_likelihoods, runner, job.golds)))
    return {FLOOR: floor, "transformers": ours, "lm-eval": min(harness)}


def on_vllm(folder: str, python: str, jobs: list[Job]) -> list[float]:
    torch.cuda.empty_cache()
    with contenders.loaded(folder, "bfloat16", python) as backend:
        works = (partial(contenders.likelihoods_alone, backend, job) for job in jobs)
        return [seconds(work, backend.server.clear_cache) for work in works]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", default="official")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--sizes", nargs="+", default=["1B", "8B"], choices=SHAPES)
    parser.add_argument("--rows", type=int, default=128, help="of each task")
    parser.add_argument("--vllm-python", help="without it, vLLM is left out")
    given = parser.parse_args()
    codec = Codec(tokenizer := AutoTokenizer.from_pretrained(given.tokenizer))
    plans = (contenders.plan_of(given.items, t, codec, rows=f"0:{given.rows}") for t in TASKS)
    jobs = [Job(plan, codec) for plan in plans]
    columns = ["transformers", "lm-eval"] + ["vLLM"] * bool(given.vllm_python)
    print(torch.cuda.get_device_name() if GPUS else "No GPU: these figures say nothing of one.")
    print("| Model | Task | Tree tokens | Prefill |", " | ".join(columns), "|")
    print("|---" * (4 + len(columns)) + "|")
    worst = 0.0
    for size in given.sizes:
        with tempfile.TemporaryDirectory() as folder:
            save_model(size, folder)
            rows = [on_transformers(folder, tokenizer, job) for job in jobs]
            if given.vllm_python:
                for row, taken in zip(rows, on_vllm(folder, given.vllm_python, jobs), strict=True):
                    row["vLLM"] = taken
        for job, row in zip(jobs, rows, strict=True):
            cells = [size, job.plan.task.name, f"{contenders.tree_tokens(job.golds):,}"]
            cells += [f"{row[FLOOR]:.2f} s", *(f"{row[c] / row[FLOOR]:.2f}×" for c in columns)]
            print("|", " | ".join(cells), "|", flush=True)
            worst = max(worst, min(row[c] for c in columns if c != "lm-eval") / row[FLOOR])
    if GPUS and worst > TARGET:
        raise SystemExit(f"The faster backend takes up to {worst:.2f}× a prefill, over {TARGET}×.")


if __name__ == "__main__":
    main()

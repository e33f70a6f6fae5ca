"""Times an evaluation on each backend, against baselines, lm-evaluation-harness and the floor.

    python benchmarks/speed.py --items APTBENCH_CHECKOUT --vllm-python .venv-vllm/bin/python

Loading and tokenising are not timed. Exits 1 if the contenders' answers differ in float32.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import contenders
import psutil
import torch
from contenders import Answers, Job, TokenCount

from aptbench_callback.backends.hf.backend import TransformersBackend
from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.backends.vllm.backend import VllmBackend
from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.plan import plan_tasks
from aptbench_callback.suites.codec import Codec
from aptbench_callback.weights.hf_folder import locate
from aptbench_callback.weights.model_weights import SavedWeights
from aptbench_callback.weights.tokenizer import load_tokenizer

WINDOW = 4096
FEW_ROWS_WINDOW = 2048
FEW_ROWS_TASKS = ("env_setup/error", "deepresearch/summ_ans_en")  # a choice, and a phrase
BITS_TOLERANCE = 0.01
HARNESS = "lm-evaluation-harness"
OURS, OURS_ON_VLLM, FLOOR = "transformers backend", "vLLM backend", "floor"


@dataclass
class Timing:
    wall_s: float
    cpu_s: float  # of this process and vLLM's
    others_s: float  # of all else on the machine
    tokens: int
    answers: Answers | None
    every: int = 1  # of the rows were timed

    def scaled(self, factor: float, every: int) -> "Timing":
        seconds = (factor * s for s in (self.wall_s, self.cpu_s, self.others_s))
        answers = replace(self.answers, predicting_s=factor * self.answers.predicting_s)
        return Timing(*seconds, round(factor * self.tokens), answers, every)


def cpu_seconds() -> tuple[float, float]:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    own, machine = sum(sum(p.cpu_times()[:2]) for p in family), psutil.cpu_times()
    return own, machine.user + machine.nice + machine.system - own


def timed(count: TokenCount, name: str, action: Callable[[], Answers | None]) -> Timing:
    tokens, before, started = count.total, cpu_seconds(), time.perf_counter()
    answers = action()
    wall_s, after = time.perf_counter() - started, cpu_seconds()
    own, others = after[0] - before[0], max(0, after[1] - before[1])
    timing = Timing(wall_s, own, others, count.total - tokens, answers)
    note = f"{wall_s:.1f} s, CPU {own:.0f} s, others {others:.0f} s, {timing.tokens:,} tokens"
    print(f"{name}: {note}", file=sys.stderr, flush=True)
    return timing


def time_harness(measure, run, rows: int) -> tuple[tuple[int, int], Timing]:
    """Tries each batch size on the same rows, and takes the best for each phase."""
    # It keeps the logits of a whole batch, which at 16 would take 15 GB.
    sizes = (1, 4, 16, 64) if torch.cuda.is_available() else (1, 4, 8)
    tried, trials = min(rows, sizes[-1]), {}
    for size in (size for size in sizes if size <= tried):
        with suppress(torch.OutOfMemoryError):
            trial = partial(run, (size, size), tried)
            trials[size] = measure(f"harness trial, batch {size}", trial)
    best = (
        min(trials, key=lambda size: trials[size].answers.predicting_s),
        min(trials, key=lambda size: trials[size].wall_s - trials[size].answers.predicting_s),
    )
    if tried == rows and best[0] == best[1]:
        return best, trials[best[0]]
    return best, measure("harness", partial(run, best))


def on_transformers(backend, folder: Path, tokenizer, job: Job, only_ours: bool, every: int):
    count = TokenCount()
    measure = partial(timed, count)

    def fresh():  # with no prefixes from the contender before
        backend.load(SavedWeights(folder, False), lambda: None)
        backend.run([])  # checks its fast path, and compiles it on a GPU
        contenders.prefill(model := backend.replicas[0].model, job, 1)
        count.watch_model(model)
        return model

    fresh()
    timings = {OURS: measure(OURS, partial(contenders.ours, backend, job))}
    model = fresh()
    tree = contenders.tree_tokens(list(job.plan.requests()))

    def prefill(model) -> Timing:
        timing = measure("prefill", partial(contenders.prefill, model, job, tree // 3))
        return replace(timing, answers=None)

    rates = [prefill(model)]
    if job.plan.task.answer != "letter":
        alone = partial(contenders.likelihoods_alone, backend, job)
        timings["likelihoods alone"] = measure("likelihoods alone", alone)
        rates.append(prefill(model))
    scale = tree / sum(rate.tokens for rate in rates)
    sums = (sum(getattr(r, name) for r in rates) for name in ("wall_s", "cpu_s", "others_s"))
    timings[FLOOR] = Timing(*(scale * seconds for seconds in sums), tree, None)
    if not only_ours:
        from lm_eval.models.huggingface import HFLM

        some, factor = job.sample(every)
        name, baseline = "transformers baseline", contenders.transformers_baseline
        timings[name] = measure(name, partial(baseline, model, some)).scaled(factor, every)
        harness = partial(contenders.harness, HFLM(model, tokenizer=tokenizer), some)
        sizes, timing = time_harness(measure, harness, len(some.prompts))
        timings["{}, batches of {} and {}".format(HARNESS, *sizes)] = timing.scaled(factor, every)
    return timings


def on_vllm(backend, count: TokenCount, job: Job, only_ours: bool):
    actions = {OURS_ON_VLLM: partial(contenders.ours, backend, job)}
    if not only_ours:
        actions["vLLM baseline"] = partial(contenders.vllm_baseline, backend.server, job)
    timings = {}
    for name, action in actions.items():
        backend.server.clear_cache()
        timings[name] = timed(count, name, action)
    return timings


def report(job: Job, timings: dict[str, Timing], expected: Answers) -> bool:
    """Prints a table against its first row, and returns whether all answers are as expected."""
    print(f"\n{job.plan.task.name}, {len(job.prompts)} rows\n")
    headings = ["Contender", "Seconds", "Of those, predicting", "CPU seconds", "Others' CPU"]
    headings += ["Tokens", "Time / first row", "Predictions that differ", "Largest gap in bits"]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    ours, agree = next(iter(timings.values())), True
    for name, timing in timings.items():
        predicting = differ = gap = ""
        if answers := timing.answers:
            predicting = f"{answers.predicting_s:.1f}" if answers.predicting_s else ""
            if answers.predictions:
                pairs = zip(answers.predictions, expected.predictions[:: timing.every], strict=True)
                differ = sum(a != b for a, b in pairs)
            pairs = zip(answers.gold_bits, expected.gold_bits[:: timing.every], strict=True)
            gaps = [abs(a - b) for a, b in pairs]
            # The harness stops by its own rules, which are not quite the reference's.
            agree &= not differ or name.startswith(HARNESS)
            agree &= max(gaps) <= BITS_TOLERANCE
            gap = f"{max(gaps):.4f}"
        name += f", from 1 row in {timing.every}" if timing.every > 1 else ""
        print(
            f"| {name} | {timing.wall_s:.1f} | {predicting} | {timing.cpu_s:.0f} | "
            f"{timing.others_s:.0f} | {timing.tokens:,} | {timing.wall_s / ours.wall_s:.2f} | "
            f"{differ} | {gap} |"
        )
    if alone := timings.get("likelihoods alone"):
        print(f"\nLikelihoods alone take {alone.wall_s / timings[FLOOR].wall_s:.2f}× the floor.")
    sys.stdout.flush()
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--items", default="official")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rows", type=int, default=128, help="of env_setup/action")
    parser.add_argument("--few-rows", type=int, default=4, help="of a choice and a phrase task")
    parser.add_argument("--vllm-python", help="without it, vLLM is left out")
    parser.add_argument("--only-ours", action="store_true", help="no baselines, for tuning")
    parser.add_argument(
        "--sample",
        type=int,
        default=1,
        help="time the plain baseline and the harness on each nth row",
    )
    given = parser.parse_args()
    if not (given.only_ours or find_spec("lm_eval")):
        parser.error("lm-evaluation-harness is missing: pip install '.[benchmark]'")
    if given.vllm_python and not Path(given.vllm_python).is_file():
        parser.error(f"--vllm-python: there is no {given.vllm_python}")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    folder = locate(given.model, weights=True)
    tokenizer = load_tokenizer(folder, False)
    codec = Codec(tokenizer)

    def job_of(task: str, window: int, **selection) -> Job:
        items = open_items(given.items, [task])
        return Job(plan_tasks(items, codec, load_settings(selection), window)[0], codec)

    jobs = [job_of("env_setup/action", WINDOW, rows=f"0:{given.rows}")]
    if given.few_rows:
        jobs += [job_of(task, FEW_ROWS_WINDOW, limit=given.few_rows) for task in FEW_ROWS_TASKS]
    settings, gpus = load_settings({}), min(1, torch.cuda.device_count())
    runtime = Runtime("transformers", given.dtype, gpus, sys.executable)
    device = torch.cuda.get_device_name() if gpus else f"{torch.get_num_threads()} CPU threads"
    print(f"{given.model} in {given.dtype}, on {device}")
    expected, agreed = [], []
    with closing(TransformersBackend(settings, runtime, WINDOW)) as backend:
        for job in jobs:
            every = given.sample if job is jobs[0] else 1
            timings = on_transformers(backend, folder, tokenizer, job, given.only_ours, every)
            expected.append(timings[OURS].answers)
            agreed.append(report(job, timings, expected[-1]))
    if given.vllm_python:
        runtime = Runtime("vllm", given.dtype, gpus, str(Path(given.vllm_python).absolute()))
        with (
            tempfile.TemporaryDirectory() as logs,
            closing(VllmBackend(settings, runtime, WINDOW, Path(logs))) as backend,
        ):
            backend.load(SavedWeights(folder, False), lambda: None)
            (count := TokenCount()).watch_server(backend.server)
            for job, answers in zip(jobs, expected, strict=True):
                agreed.append(report(job, on_vllm(backend, count, job, given.only_ours), answers))
    if given.dtype == "float32" and not all(agreed):
        raise SystemExit("The contenders' answers differ.")


if __name__ == "__main__":
    main()

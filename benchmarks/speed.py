"""Times an evaluation on each backend, against baselines, lm-evaluation-harness and the floor.

    python benchmarks/speed.py --items APTBENCH_CHECKOUT --vllm-python .venv-vllm/bin/python

Loading and tokenising are not timed. Exits 1 if the contenders' answers differ in float32.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import contenders
import torch
from contenders import Answers, Clock, Job, plan_of
from transformers import AutoTokenizer

FEW_ROWS_CONTEXT = 2048
FEW_ROWS_TASKS = ("env_setup/error", "deepresearch/summ_ans_en")  # a choice, and a phrase
BITS_TOLERANCE = 0.01
HARNESS = "lm-evaluation-harness"
OURS, OURS_ON_VLLM, FLOOR = "transformers backend", "vLLM backend", "floor"


@dataclass
class Timing:
    wall_s: float
    cpu_s: float  # of this process and vLLM's
    tokens: int
    answers: Answers | None


def timed(count: Callable[[], int], name: str, action: Callable[[], Answers | None]) -> Timing:
    tokens = count()
    with Clock() as clock:
        answers = action()
    print(f"{name}: {clock.wall:.1f} s, CPU {clock.cpu:.1f} s", file=sys.stderr, flush=True)
    return Timing(clock.wall, clock.cpu, count() - tokens, answers)


def time_harness(measure, run, job: Job) -> tuple[tuple[int, int], Timing]:
    """Tries each batch size on the same rows, and takes the best for each phase."""
    # It keeps the logits of a whole batch, which at 16 would take 15 GB.
    sizes = (1, 4, 16, 64) if torch.cuda.is_available() else (1, 4, 8)
    rows, trials = len(job.prompts), {}
    tried = min(rows, sizes[-1])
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


def on_transformers(given, job: Job) -> dict[str, Timing]:
    passes = []  # the tokens of each, padding included
    measure = partial(timed, lambda: sum(passes))

    @contextmanager
    def fresh():  # with no prefixes from the contender before
        with contenders.loaded(given.model, given.dtype, None) as backend:
            contenders.prefill(model := backend.replicas[0].model, job, 1)
            table = model.get_input_embeddings()
            table.register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
            yield backend, model

    def prefill() -> Timing:
        return measure("prefill", partial(contenders.prefill, model, job, tree // 3))

    tree = contenders.tree_tokens(list(job.plan.requests()))
    with fresh() as (backend, model):
        timings = {OURS: measure(OURS, partial(contenders.ours, backend, job))}
        rates = [prefill()]
    if job.plan.task.answer != "letter":
        del model  # so that no device holds two
        with fresh() as (backend, model):
            alone = partial(contenders.likelihoods_alone, backend, job)
            timings["likelihoods alone"] = measure("likelihoods alone", alone)
            rates.append(prefill())
    scale = tree / sum(rate.tokens for rate in rates)
    wall_s, cpu_s = sum(rate.wall_s for rate in rates), sum(rate.cpu_s for rate in rates)
    timings[FLOOR] = Timing(scale * wall_s, scale * cpu_s, tree, None)
    if not given.only_ours:
        from lm_eval.models.huggingface import HFLM

        name, baseline = "transformers baseline", contenders.transformers_baseline
        timings[name] = measure(name, partial(baseline, model, job))
        runner = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(given.model))
        sizes, timing = time_harness(measure, partial(contenders.harness, runner, job), job)
        timings["{}, batches of {} and {}".format(HARNESS, *sizes)] = timing
    return timings


def on_vllm(backend, job: Job, only_ours: bool) -> dict[str, Timing]:
    actions = {OURS_ON_VLLM: partial(contenders.ours, backend, job)}
    if not only_ours:
        actions["vLLM baseline"] = partial(contenders.vllm_baseline, backend.server, job)
    timings = {}
    for name, action in actions.items():
        backend.server.clear_cache()
        timings[name] = timed(partial(contenders.computed_tokens, backend.server), name, action)
    return timings


def report(job: Job, timings: dict[str, Timing], expected: Answers) -> bool:
    """Prints a table against its first row, and returns whether all answers are as expected."""
    print(f"\n{job.plan.task.name}, {len(job.prompts)} rows\n")
    headings = ["Contender", "Seconds", "Of those, predicting", "CPU seconds"]
    headings += ["Tokens", "Time / first row", "Predictions that differ", "Largest gap in bits"]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    ours, agree = next(iter(timings.values())), True
    for name, timing in timings.items():
        predicting = differ = gap = ""
        if answers := timing.answers:
            predicting = f"{answers.predicting_s:.1f}" if answers.predicting_s else ""
            if answers.predictions:
                pairs = zip(answers.predictions, expected.predictions, strict=True)
                differ = sum(a != b for a, b in pairs)
            pairs = zip(answers.gold_bits, expected.gold_bits, strict=True)
            gaps = [abs(a - b) for a, b in pairs]
            # The harness stops by its own rules, which are not quite the reference's.
            agree &= not differ or name.startswith(HARNESS)
            agree &= max(gaps) <= BITS_TOLERANCE
            gap = f"{max(gaps):.4f}"
        cells = [name, f"{timing.wall_s:.1f}", predicting, f"{timing.cpu_s:.1f}"]
        cells += [f"{timing.tokens:,}", f"{timing.wall_s / ours.wall_s:.2f}", str(differ), gap]
        print("|", " | ".join(cells), "|", flush=True)
    if alone := timings.get("likelihoods alone"):
        print(f"\nLikelihoods alone take {alone.wall_s / timings[FLOOR].wall_s:.2f}× the floor.")
    return agree


def main() -> None:
    parser = contenders.new_parser(__doc__)
    parser.add_argument("--rows", type=int, default=128, help="of env_setup/action")
    parser.add_argument("--few-rows", type=int, default=4, help="of a choice and a phrase task")
    parser.add_argument("--only-ours", action="store_true", help="no baselines, for tuning")
    given = parser.parse_args()
    if not (given.only_ours or find_spec("lm_eval")):
        parser.error("lm-evaluation-harness is missing: pip install '.[benchmark]'")
    if given.vllm_python and not Path(given.vllm_python).is_file():
        parser.error(f"--vllm-python: there is no {given.vllm_python}")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    codec = contenders.codec_of(given.model)
    plans = [plan_of(given.items, "env_setup/action", codec, rows=f"0:{given.rows}")]
    for task in FEW_ROWS_TASKS if given.few_rows else ():
        plans.append(plan_of(given.items, task, codec, FEW_ROWS_CONTEXT, limit=given.few_rows))
    jobs, expected, agreed = [Job(plan, codec) for plan in plans], [], []
    threads = f"{torch.get_num_threads()} CPU threads"
    device = torch.cuda.get_device_name() if contenders.GPUS else threads
    print(f"{given.model} in {given.dtype}, on {device}")
    for job in jobs:
        timings = on_transformers(given, job)
        expected.append(timings[OURS].answers)
        agreed.append(report(job, timings, expected[-1]))
    if given.vllm_python:
        torch.cuda.empty_cache()
        with contenders.loaded(given.model, given.dtype, given.vllm_python) as backend:
            for job, answers in zip(jobs, expected, strict=True):
                agreed.append(report(job, on_vllm(backend, job, given.only_ours), answers))
    if given.dtype == "float32" and not all(agreed):
        raise SystemExit("The contenders' answers differ.")


if __name__ == "__main__":
    main()

"""The ways of answering requests that the benchmarks time, and how each is set up."""

import re
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.backends.runtime import open_backend
from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.answers import TERMINATORS, extract
from aptbench_callback.suites.aptbench.plan import TaskPlan, cost, plan_tasks
from aptbench_callback.suites.base import bits
from aptbench_callback.suites.codec import Codec
from aptbench_callback.weights.checkpoint_sources import locate
from aptbench_callback.weights.model_weights import SavedWeights
from aptbench_callback.weights.tokenizer import load_tokenizer

CONTEXT = 4096
GPUS = min(1, torch.cuda.device_count())
GPU_PASS = 16_384  # tokens, which keep a GPU busy


@dataclass
class Answers:
    predictions: list[str | None]
    gold_bits: list[float]
    predicting_s: float | None = None  # where predictions are made apart from the bits


@dataclass
class Job:
    """One task's rows. A choice's gold is scored after a prompt that lists no options."""

    plan: TaskPlan
    codec: Codec
    prompts: list[Request] = field(init=False)
    golds: list[Request] = field(init=False)

    def __post_init__(self) -> None:
        items = self.plan.items
        if not all(item.fit.has_accuracy and item.fit.has_bpb for item in items):
            raise SystemExit(f"Some rows of {self.plan.task.name} do not fit the window.")
        self.prompts = [item.requests["prompt"] for item in items]
        self.golds = [item.requests.get("bare", item.requests["prompt"]) for item in items]

    def predict(self, tokens: Sequence[int]) -> str | None:
        return extract(self.plan.task.answer, self.codec.decode(tokens))


class Clock:
    """Adds up seconds on the wall, and of the processor in this process and in vLLM's."""

    wall = cpu = 0.0

    def __enter__(self):
        self._started = time.perf_counter(), self._cpu()
        return self

    def __exit__(self, *_):
        self.wall += time.perf_counter() - self._started[0]
        self.cpu += self._cpu() - self._started[1]

    def _cpu(self) -> float:
        children = psutil.Process().children(recursive=True)
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def new_parser(description: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--items", default="official")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--vllm-python", help="without it, vLLM is left out")
    return parser


def plan_of(items: str, task: str, codec: Codec, context: int = CONTEXT, **rows) -> TaskPlan:
    return plan_tasks(open_items(items, [task]), codec, load_settings(rows), context)[0]


def codec_of(model: str) -> Codec:
    return Codec(load_tokenizer(locate(model, weights=False), False))


def weights_of(model: str | Path) -> SavedWeights:
    return SavedWeights(locate(str(model), weights=True), False)


def load(backend, model: str | Path) -> None:
    """With no prefixes from before. Checking and compiling the fast path is part of no timing."""
    backend.load(weights_of(model), lambda: None)
    dict(backend.run([]))


@contextmanager
def loaded(model: str | Path, dtype: str, vllm_python: str | None, gpus: int = GPUS, **sidecar):
    """A backend that holds the model: vLLM, if its interpreter is given."""
    chosen = {"backend": "vllm" if vllm_python else "transformers", "dtype": dtype}
    sidecar |= {"python": str(Path(vllm_python).absolute())} if vllm_python else {}
    settings = load_settings(chosen, {"sidecar": sidecar})
    with (
        TemporaryDirectory() as logs,
        closing(open_backend(settings, None, CONTEXT, gpus, Path(logs))) as backend,
    ):
        load(backend, model)
        yield backend


def computed_tokens(server) -> int:
    """The prompt tokens that vLLM reports having computed so far."""
    counts = re.findall(r'by_source_total\{.*source="local_compute"\} (\S+)', server.metrics())
    return round(sum(map(float, counts)))


def tree_tokens(requests: Sequence[Request]) -> int:
    """Of prompts and golds. A gold's last token is scored, and never computed."""
    golds = sum(len(request.continuations) for request in requests)
    return cost(replace(request, max_new_tokens=0) for request in requests) - golds


def ours(backend, job: Job) -> Answers:
    requests = list(job.plan.requests())
    found: dict[int, Response] = {id(requests[i]): reply for i, reply in backend.run(requests)}
    return Answers(
        [job.predict(found[id(request)].generated) for request in job.prompts],
        [bits(found[id(request)].logprobs[0]) for request in job.golds],
    )


def likelihoods_alone(backend, job: Job) -> Answers:
    """The requests that `likelihood_only` makes for a command or a phrase."""
    found = dict(backend.run([Request(gold.prompt, gold.continuations) for gold in job.golds]))
    return Answers([], [bits(found[index].logprobs[0]) for index in range(len(found))])


@torch.inference_mode()
def transformers_baseline(model, job: Job) -> Answers:
    """One prompt at a time with the full token budget, then a pass over each prompt and gold."""
    started, predictions, gold_bits = time.perf_counter(), [], []
    for request in job.prompts:
        prompt = torch.tensor([request.prompt.tolist()], device=model.device)
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.max_new_tokens,
            do_sample=False,
        )
        predictions.append(job.predict(output[0, len(request.prompt) :].tolist()))
    predicting_s = time.perf_counter() - started
    for request in job.golds:
        gold = list(request.continuations[0])
        tokens = torch.tensor([[*request.prompt, *gold[:-1]]], device=model.device)
        logits = model(tokens, use_cache=False, logits_to_keep=len(gold)).logits[0]
        gold_bits.append(bits(logits.float().log_softmax(-1)[range(len(gold)), gold].tolist()))
    return Answers(predictions, gold_bits, predicting_s)


def vllm_baseline(server, job: Job) -> Answers:
    """The same on vLLM, with its prefix cache on, and `prompt_logprobs` as it comes."""

    def ask(tokens: list[int], **sampling):
        sampling |= {"temperature": 0, "detokenize": False}
        body = {"token_ids": tokens, "sampling_params": sampling}
        return server.post("/inference/v1/generate", body)

    started, predictions, gold_bits = time.perf_counter(), [], []
    for request in job.prompts:
        reply = ask(request.prompt.tolist(), max_tokens=request.max_new_tokens)
        predictions.append(job.predict(reply["choices"][0]["token_ids"]))
    predicting_s = time.perf_counter() - started
    for request in job.golds:
        gold = request.continuations[0]
        reply = ask([*request.prompt, *gold], max_tokens=1, prompt_logprobs=0)
        entries = zip(reply["prompt_logprobs"][-len(gold) :], gold, strict=True)
        gold_bits.append(bits([entry[str(token)]["logprob"] for entry, token in entries]))
    return Answers(predictions, gold_bits, predicting_s)


def harness(runner, job: Job, batch_sizes: tuple[int, int], rows: int | None = None) -> Answers:
    """lm-evaluation-harness, stopping at the end of the answer. Each phase has a batch size."""
    from lm_eval.api.instance import Instance

    runner.batch_size_per_gpu = batch_sizes[0]
    kind, budget = job.plan.task.answer, job.plan.task.budget
    options = {"until": [TERMINATORS[kind]], "max_gen_toks": budget, "do_sample": False}
    texts = [job.codec.decode(request.prompt) for request in job.prompts[:rows]]
    asked = [Instance("generate_until", {}, (text, options), 0) for text in texts]
    started = time.perf_counter()
    predictions = []
    for output in runner.generate_until(asked, disable_tqdm=True):
        # It cuts the terminator off, unless the budget ran out first.
        ended = len(runner.tok_encode(output, add_special_tokens=False)) < budget
        predictions.append(extract(kind, output + (TERMINATORS[kind] + ".") * ended))
    predicting_s = time.perf_counter() - started
    runner.batch_size_per_gpu = batch_sizes[1]
    return Answers(predictions, harness_likelihoods(runner, job.golds[:rows]), predicting_s)


def harness_likelihoods(runner, golds: Sequence[Request]) -> list[float]:
    # As tokens, since `loglikelihood` would move the prompt's last white space into the gold.
    pairs = [(None, gold.prompt.tolist(), list(gold.continuations[0])) for gold in golds]
    scored = runner._loglikelihood_tokens(pairs, disable_tqdm=True)
    return [bits([logprob]) for logprob, _ in scored]


@torch.inference_mode()
def prefill(model, job: Job, tokens: int) -> int:
    """Whole prompts from across the task, as plain causal passes. Returns about `tokens`."""
    mean = sum(len(request.prompt) for request in job.prompts) / len(job.prompts)
    copies = max(1, round(GPU_PASS / mean)) if model.device.type == "cuda" else 1
    prompts = job.prompts[:: max(1, round(len(job.prompts) * mean * copies / tokens))]
    for request in prompts:
        batch = torch.tensor([request.prompt.tolist()], device=model.device).repeat(copies, 1)
        model(batch, use_cache=False, logits_to_keep=1).logits.cpu()
    return copies * sum(len(request.prompt) for request in prompts)

"""The passes that an 8B model gets on an 80 GB GPU, and the host's own time. It needs no GPU.

    python benchmarks/host_rate.py --items APTBENCH_CHECKOUT --trajectories FILE...

The model is a stand-in that costs nothing, and never ends an answer early. The engine of commit
4ef4d40 is timed in the same run. Exits 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import torch
from transformers import AutoTokenizer, LlamaConfig

from aptbench_callback.backends.base import Request, added_tokens, as_tokens

EARLIER = "4ef4d40"
WINDOW, GUESS = 4096, 900
DECODING = 128  # a pass of up to this many tokens counts as one that generates
SPEED_UP, PASS_TOKENS, DECODING_ROWS = 10, 8000, 32


class FreeLogits:
    device = torch.device("cpu")

    def __init__(self, rows):
        self._zeros = torch.zeros(rows, 1)
        self.split = self._zeros.split

    def __getitem__(self, rows_and_tokens):
        return self._zeros[rows_and_tokens[0], 0]

    def argmax(self, _):
        return torch.full([len(self._zeros)], GUESS)


class FreeModel:
    device, dtype = torch.device("cpu"), torch.bfloat16
    config = LlamaConfig(intermediate_size=14_336, num_key_value_heads=8, vocab_size=128_256)

    def __init__(self):
        self.passes = []

    def __call__(self, input_ids, logits_to_keep, **_):
        self.passes.append(input_ids.shape[1])
        return SimpleNamespace(logits=[FreeLogits(len(logits_to_keep))])

    def forward(self, past_key_values=None): ...

    def parameters(self):
        return [torch.empty(0)]

    def set_attn_implementation(self, name): ...


def todays_runner(model):
    from aptbench_callback.backends.hf.memory_budget import choose_limits
    from aptbench_callback.backends.hf.tree_runner import TreeRunner
    from aptbench_callback.config.settings import SidecarSettings

    on_gpu = SimpleNamespace(device=torch.device("cuda"), dtype=model.dtype, config=model.config)
    sidecar = SidecarSettings(memory_gb=0.75 * (80 - 16))  # the default, beside these weights
    return TreeRunner(model, choose_limits(on_gpu, "flex", 32 * 2 * 8 * 128 * 2, WINDOW, sidecar))


def earlier_runner(model):
    from aptbench_callback.backends.hf import block_attention, forward_passes, tree_runner
    from aptbench_callback.backends.hf.memory_budget import Limits

    def store(nodes, _):
        for node in nodes:
            node.best = GUESS
            for child in node.children.values():
                child.logprob = -1.0

    forward_passes._store, block_attention.Block.mask = store, lambda *_: None  # the GPU's work
    model.config._attn_implementation = "sdpa"
    limits = Limits(1 << 19, wave=1 << 16, tokens=4096, scored=1024, width=8192, masked=1 << 22)
    return tree_runner.TreeRunner(model, limits, flash=False)


def measure(new_runner, requests):
    """The least CPU seconds of three runs, and each pass's tokens."""
    seconds = []
    for _ in range(3):
        runner, started = new_runner(model := FreeModel()), time.process_time()
        dict(runner.run(requests))
        seconds.append(time.process_time() - started)
    return min(seconds), model.passes


def measure_earlier(requests, environment):
    asked = [(list(r.prompt), r.continuations, r.max_new_tokens) for r in requests]
    command = [sys.executable, "-P", __file__, "--earlier"]
    output = subprocess.check_output(command, input=json.dumps(asked), env=environment, text=True)
    return json.loads(output)


def requests_of(settings, tokenizer):
    from aptbench_callback.config.loading import load_settings
    from aptbench_callback.evaluation.plan import EvalPlan

    plan = EvalPlan(load_settings(settings), WINDOW, tokenizer, len(tokenizer))
    return [request for suite in plan.suites for request in suite.requests()]


def main():
    from released import released_environment

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", default="official")
    parser.add_argument("--trajectories", nargs="+", required=True)
    parser.add_argument("--outcomes", nargs="*", default=[])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    given = parser.parse_args()
    tokenizer, missed = AutoTokenizer.from_pretrained(given.tokenizer), []
    runs = {"trajectories": given.trajectories, "outcomes": given.outcomes}
    works = {
        "likelihoods": {"items": given.items, "tasks": "env_setup/action", "likelihood_only": True},
        "trajectories": {"items": "none", "limit": 128, **runs},
        "generation": {"items": given.items, "tasks": "deepresearch/summ_ans_en", "limit": 128},
    }
    print("| Work | Engine | Tokens a second | Passes | Their tokens | Decoding passes | Rows |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        environment = released_environment(Path(scratch), EARLIER)
        for name, settings in works.items():
            requests = requests_of(settings, tokenizer)
            tree = sum(
                added_tokens([Request(r.prompt, r.continuations) for r in requests]).values()
            )
            found = measure_earlier(requests, environment), measure(todays_runner, requests)
            for engine, (seconds, passes) in zip((EARLIER, "today"), found, strict=True):
                rows = [tokens for tokens in passes if tokens <= DECODING]
                print(
                    f"| {name} | {engine} | {tree / seconds:,.0f} | {len(passes):,} | "
                    f"{fmean(passes):,.0f} | {len(rows):,} | {fmean(rows or [0]):.1f} |"
                )
            if (speed_up := found[0][0] / seconds) < SPEED_UP:
                missed.append(f"{name}: the host is {speed_up:.1f} times as fast, not {SPEED_UP}.")
            if name == "trajectories" and fmean(passes) < PASS_TOKENS:
                missed.append(f"{name}: passes hold fewer than {PASS_TOKENS:,} tokens.")
            if name == "generation" and fmean(rows) < DECODING_ROWS:
                missed.append(f"{name}: passes hold fewer than {DECODING_ROWS} rows.")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["--earlier"]:
        asked = [Request(as_tokens(p), tuple(map(tuple, c)), n) for p, c, n in json.load(sys.stdin)]
        print(json.dumps(measure(earlier_runner, asked)))
    else:
        main()

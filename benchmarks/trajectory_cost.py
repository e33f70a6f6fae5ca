"""The trajectory suite's CPU time on transformers, against one plain pass over its windows.

python benchmarks/trajectory_cost.py [--trajectories PATH --outcomes FILE]
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from aptbench_callback.backends.runtime import open_backend
from aptbench_callback.config.loading import load_settings
from aptbench_callback.suites.trajectories.suite import TrajectorySuite
from aptbench_callback.weights.checkpoint_sources import locate
from aptbench_callback.weights.model_weights import SavedWeights

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--trajectories", default="swe-verified")
parser.add_argument("--outcomes")
parser.add_argument("--max-context", type=int, default=1024)
parser.add_argument("--limit", type=int, default=6)
given = vars(parser.parse_args())
folder = locate(given.pop("model"), weights=True)
settings = load_settings(given, {"items": "none", "backend": "transformers", "dtype": "float32"})
suite = TrajectorySuite(AutoTokenizer.from_pretrained(folder), settings, settings.max_context)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
backend = open_backend(settings, model.config, settings.max_context, 0, folder)
backend.load(SavedWeights(folder, False), lambda: None)


@torch.inference_mode()
def plain_passes(windows):
    started = time.process_time()
    for window in windows:
        tokens = torch.tensor(window.tokens)
        logits = model(tokens[None], use_cache=False).logits[0, :-1]
        logits.log_softmax(-1).gather(1, tokens[1:, None])
    return time.process_time() - started


def ask(requests):
    return [response for _, response in sorted(backend.run(requests), key=lambda pair: pair[0])]


# Half of the baseline runs before the suite and half after, in case the machine's load drifts.
windows = list(suite.windows.values())
plain = plain_passes(windows[::2])
started = time.process_time()
suite.scores(suite.run(ask))
ours = time.process_time() - started
plain += plain_passes(windows[1::2])
tokens = sum(len(window.tokens) for window in windows)
print(f"{tokens:,} tokens: the suite {ours:.1f} s, plain passes {plain:.1f} s, {ours / plain:.2f}x")

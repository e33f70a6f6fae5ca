"""The prompt tokens that vLLM reports computing, against the prefix tree's.

    python benchmarks/vllm_tokens.py --items APTBENCH_CHECKOUT --vllm-python .venv-vllm/bin/python

Exits 1 if one replica computes over 1.3 times the tree, or several over 1.2 times what one does.
"""

import argparse
import re
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from contenders import tree_tokens

from aptbench_callback.backends.runtime import open_backend
from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.plan import plan_tasks
from aptbench_callback.suites.codec import Codec
from aptbench_callback.weights.hf_folder import locate
from aptbench_callback.weights.model_weights import SavedWeights
from aptbench_callback.weights.tokenizer import load_tokenizer

WINDOW = 4096


def computed(server) -> int:
    counts = re.findall(r'by_source_total\{.*source="local_compute"\} (\S+)', server.metrics())
    return round(sum(map(float, counts)))


def measure(given, folder: Path, requests, replicas: int) -> int:
    options = {"block_size": given.block_size, "data_parallel_size": replicas}
    python = str(Path(given.vllm_python).absolute())
    settings = load_settings({"sidecar": {"python": python, "vllm_args": options}})
    weights, gpus = SavedWeights(folder, False), replicas if torch.cuda.is_available() else 0
    with (
        tempfile.TemporaryDirectory() as logs,
        closing(open_backend(settings, weights.config, WINDOW, gpus, Path(logs))) as backend,
    ):
        backend.load(weights, lambda: None)
        before = computed(backend.server)
        dict(backend.run(requests))
        return computed(backend.server) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--items", default="official")
    parser.add_argument("--rows", type=int, default=128, help="of env_setup/action")
    parser.add_argument("--block-size", type=int, default=16, help="16 is the default on a GPU")
    parser.add_argument("--replicas", type=int, default=1, help="to compare with one")
    given = parser.parse_args()
    folder, selection = locate(given.model, weights=True), {"rows": f"0:{given.rows}"}
    items, codec = (
        open_items(given.items, ["env_setup/action"]),
        Codec(load_tokenizer(folder, False)),
    )
    requests = list(plan_tasks(items, codec, load_settings(selection), WINDOW)[0].requests())
    tree, whole = tree_tokens(requests), sum(len(request.prompt) for request in requests)
    print(f"{len(requests)} rows: {whole:,} tokens in prompts, {tree:,} in the prefix tree")
    one = many = measure(given, folder, requests, 1)
    print(f"1 replica: {one:,} computed, {one / tree:.2f}× the tree", flush=True)
    if given.replicas > 1:
        many = measure(given, folder, requests, given.replicas)
        print(f"{given.replicas} replicas: {many:,} computed, {many / one:.2f}× one replica")
    raise SystemExit(one > 1.3 * tree or many > 1.2 * one)


if __name__ == "__main__":
    main()

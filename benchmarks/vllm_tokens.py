"""The prompt tokens that vLLM reports computing, against the prefix tree's.

    python benchmarks/vllm_tokens.py --items APTBENCH_CHECKOUT --vllm-python .venv-vllm/bin/python

Exits 1 if one replica computes over 1.3 times the tree, or several over 1.2 times what one does.
"""

import contenders
from contenders import computed_tokens, tree_tokens


def measure(given, requests, replicas: int) -> int:
    options = {"block_size": given.block_size, "data_parallel_size": replicas}
    setup = given.model, given.dtype, given.vllm_python, replicas * contenders.GPUS
    with contenders.loaded(*setup, vllm_args=options) as backend:
        before = computed_tokens(backend.server)
        dict(backend.run(requests))
        return computed_tokens(backend.server) - before


def main() -> None:
    parser = contenders.new_parser(__doc__)
    parser.add_argument("--rows", type=int, default=128, help="of env_setup/action")
    parser.add_argument("--block-size", type=int, default=16, help="16 is the default on a GPU")
    parser.add_argument("--replicas", type=int, default=1, help="to compare with one")
    if not (given := parser.parse_args()).vllm_python:
        parser.error("--vllm-python is required")
    codec = contenders.codec_of(given.model)
    plan = contenders.plan_of(given.items, "env_setup/action", codec, rows=f"0:{given.rows}")
    requests = list(plan.requests())
    tree, whole = tree_tokens(requests), sum(len(request.prompt) for request in requests)
    print(f"{len(requests)} rows: {whole:,} tokens in prompts, {tree:,} in the prefix tree")
    one = many = measure(given, requests, 1)
    print(f"1 replica: {one:,} computed, {one / tree:.2f}× the tree", flush=True)
    if given.replicas > 1:
        many = measure(given, requests, given.replicas)
        print(f"{given.replicas} replicas: {many:,} computed, {many / one:.2f}× one replica")
    raise SystemExit(one > 1.3 * tree or many > 1.2 * one)


if __name__ == "__main__":
    main()

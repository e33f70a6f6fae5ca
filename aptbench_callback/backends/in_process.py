"""The transformers backend."""

import gc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.utils import is_flash_attn_2_available

from aptbench_callback.backends.choice import Runtime
from aptbench_callback.backends.loading import load_model
from aptbench_callback.backends.plain import run_plainly
from aptbench_callback.backends.probe import TOLERANCE, distance, probe_requests
from aptbench_callback.backends.token_tree import Node, TokenTree
from aptbench_callback.base.log import logger
from aptbench_callback.records.requests import Request, Response, shared_prefix
from aptbench_callback.records.settings import Settings

# Requests are run together while they add fewer tokens than this to the cache. More would share
# each decoding pass more widely, but every token pays attention over the whole cache.
_TOKENS_A_GROUP = 1536
_LOCAL_ATTENTION = ("sliding_window", "attention_chunk_size", "window_size")


class TransformersBackend:
    def __init__(self, settings: Settings, runtime: Runtime, window: int) -> None:
        self._settings, self._runtime, self._window = settings, runtime, window
        self._model: Any = None
        self._flash = False
        self._shares_prefixes = False

    def load(self, checkpoint: Path) -> None:
        self.close()
        runtime, share = self._runtime, self._settings.sidecar.share
        if share and runtime.gpus:
            for device in range(runtime.gpus):
                torch.cuda.set_per_process_memory_fraction(share, device)
        self._model = load_model(
            checkpoint,
            self._settings.trust_remote_code,
            dtype=getattr(torch, runtime.dtype),
            device_map={0: None, 1: "cuda"}.get(runtime.gpus, "auto"),
        )
        self._flash = bool(
            runtime.gpus
            and runtime.dtype != "float32"
            and is_flash_attn_2_available()
            and self._model._supports_flash_attn
            and self._model._supports_sdpa
        )
        self._shares_prefixes = self._tree_is_exact()
        if self._flash:
            self._model.set_attn_implementation("flash_attention_2")

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if self._shares_prefixes:
            return self._run_as_tree(requests)
        return enumerate(run_plainly(self._model, request) for request in requests)

    def close(self) -> None:
        if self._model is not None:
            self._model = None
            gc.collect()
            torch.cuda.empty_cache()

    def _tree_is_exact(self) -> bool:
        """Not for models whose attention or state depends on where a token lies in the cache."""
        config = self._model.config.get_text_config()
        spans = [getattr(config, name, None) for name in _LOCAL_ATTENTION]
        rope = str(getattr(config, "rope_parameters", ""))
        if any(span and span < self._window for span in spans):
            return False
        if "dynamic" in rope or "longrope" in rope:  # these look at the longest position in a pass
            return False
        requests = probe_requests(config.vocab_size, self._window)
        try:
            by_tree = dict(self._run_as_tree(requests))
        except Exception as error:  # models refuse a foreign mask or cache in many ways
            logger.debug("This model cannot share prefixes: %r", error)
            return False
        plain = [run_plainly(self._model, request) for request in requests]
        gap = distance(plain, [by_tree[index] for index in range(len(requests))])
        return gap <= TOLERANCE[self._runtime.dtype].same_engine

    @torch.inference_mode()
    def _run_as_tree(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        tree = TokenTree(self._model, flash=self._flash)
        for group in _groups(requests):
            members = [requests[index] for index in group]
            # A prompt's last token is computed afresh, since its logits are needed.
            # In sorted order, no later prompt ends within the first.
            tree.keep_only(members[0].prompt[:-1])
            yield from zip(group, _run_group(tree, members), strict=True)


def _groups(requests: Sequence[Request]) -> Iterator[list[int]]:
    """In sorted order, where each prompt shares the most with the one before it."""
    group: list[int] = []
    tokens, previous = 0, None
    for index in sorted(range(len(requests)), key=lambda index: requests[index].prompt):
        request = requests[index]
        added = len(request.prompt) - (shared_prefix(previous, request.prompt) if previous else 0)
        added += request.max_new_tokens + sum(map(len, request.continuations))
        if group and tokens + added > _TOKENS_A_GROUP:
            yield group
            group, tokens = [], 0
        group.append(index)
        tokens, previous = tokens + added, request.prompt
    if group:
        yield group


def _run_group(tree: TokenTree, requests: list[Request]) -> list[Response]:
    ends = [tree.extend(tree.root, request.prompt)[-1] for request in requests]
    continued: list[list[list[Node]]] = []
    for request, end in zip(requests, ends, strict=True):
        tree.want(end)
        continued.append([tree.extend(end, tokens) for tokens in request.continuations])
        for path in continued[-1]:
            for node in path[:-1]:
                tree.want(node)
    generated: list[list[int]] = [[] for _ in requests]
    while tree.has_work:
        tree.compute()
        for index, (request, output) in enumerate(zip(requests, generated, strict=True)):
            # Where the model follows a continuation or another request, the token is known already.
            while request.wants_more(output):
                if (best := ends[index].best) is None:
                    ends[index] = tree.want(ends[index])
                    break
                output.append(best)
                [ends[index]] = tree.extend(ends[index], [best])
    return [
        Response(output, [[node.logprob for node in path] for path in paths])
        for output, paths in zip(generated, continued, strict=True)
    ]

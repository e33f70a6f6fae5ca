"""One request on its own: slow, and right for every architecture."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from aptbench_callback.backends.base import Request, Response

_ROWS = 256  # of logits at once: a row takes a megabyte with a large vocabulary


@torch.inference_mode()
def run_plainly(model: Any, request: Request) -> Response:
    by_context = defaultdict(list)  # single letters all share one pass
    for tokens in request.continuations:
        by_context[tokens[:-1]].append(tokens)
    logprobs: dict[tuple[int, ...], list[float]] = {}
    for context, continuations in by_context.items():
        wanted = torch.tensor(continuations).T
        rows = _last_logits(model, [*request.prompt, *context], len(wanted))
        found = [
            logits.float().log_softmax(-1).gather(1, tokens.to(logits.device))
            for logits, tokens in zip(rows, wanted.split(_ROWS), strict=True)
        ]
        logprobs |= zip(continuations, torch.cat(found).T.tolist(), strict=True)
    generated = _generate(model, request) if request.max_new_tokens else []
    return Response(generated, [logprobs[tokens] for tokens in request.continuations])


def _last_logits(model: Any, tokens: list[int], count: int) -> Iterator[torch.Tensor]:
    """Those of the last `count` tokens, a few rows at a time."""
    forward = partial(model, input_ids=torch.tensor([tokens], device=model.device), use_cache=False)
    if "logits_to_keep" not in inspect.signature(model.forward).parameters:
        yield from forward().logits[0, -count:].split(_ROWS)
    elif count <= _ROWS or model.base_model is model:
        yield from forward(logits_to_keep=count).logits[0, -count:].split(_ROWS)
    else:
        with _computed_once(model.base_model):  # so that only the head runs again
            for start in range(len(tokens) - count, len(tokens), _ROWS):
                rows = np.arange(start, min(start + _ROWS, len(tokens)))
                yield forward(logits_to_keep=rows).logits[0]


@contextmanager
def _computed_once(module: Any) -> Iterator[None]:
    usual = module.forward
    outputs: list[Any] = []

    def forward(*arguments: Any, **options: Any) -> Any:
        if not outputs:
            outputs.append(usual(*arguments, **options))
        return outputs[0]

    module.forward = forward
    try:
        yield
    finally:
        module.forward = usual


def _generate(model: Any, request: Request) -> list[int]:
    start = len(request.prompt)

    def finished(tokens: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.tensor(
            [not request.wants_more(tokens[0, start:].tolist())], device=tokens.device
        )

    # The checkpoint's own settings could add sampling, penalties or stop tokens.
    model.generation_config = GenerationConfig(do_sample=False, use_cache=True)
    inputs = torch.tensor([request.prompt.tolist()], device=model.device)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=request.max_new_tokens,
        stopping_criteria=[finished],
    )
    return output[0, start:].tolist()

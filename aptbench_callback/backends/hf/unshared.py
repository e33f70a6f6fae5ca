"""One request on its own: slow, and right for every architecture."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.backends.hf.memory_budget import FLOAT32_ROWS

_ROWS_A_PASS = 8 * FLOAT32_ROWS


@torch.no_grad()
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
            for logits, tokens in zip(rows, wanted.split(FLOAT32_ROWS), strict=True)
        ]
        logprobs |= zip(continuations, torch.cat(found).T.tolist(), strict=True)
    generated = _generate(model, request) if request.max_new_tokens else []
    return Response(generated, [logprobs[tokens] for tokens in request.continuations])


def _last_logits(model: Any, tokens: list[int], count: int) -> Iterator[torch.Tensor]:
    """Those of the last `count` tokens, a few rows at a time."""
    can_choose = "logits_to_keep" in inspect.signature(model.forward).parameters
    for start in range(len(tokens) - count, len(tokens), _ROWS_A_PASS):
        inputs = torch.tensor([tokens[: start + _ROWS_A_PASS]], device=model.device)
        rows = inputs.shape[1] - start
        options = {"logits_to_keep": rows} if can_choose else {}
        logits = model(input_ids=inputs, use_cache=False, **options).logits
        yield from logits[0, -rows:].split(FLOAT32_ROWS)


def _generate(model: Any, request: Request) -> list[int]:
    start = len(request.prompt)

    def finished(tokens: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        done = not request.wants_more(tokens[0, start:].tolist())
        return torch.tensor([done], device=tokens.device)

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

"""One request on its own: slow, and right for every architecture."""

import inspect
from typing import Any

import torch
from transformers import GenerationConfig

from aptbench_callback.backends.base import Request, Response


@torch.inference_mode()
def run_plainly(model: Any, request: Request) -> Response:
    logprobs: list[list[float]] = []
    last_context, table = None, None
    for tokens in request.continuations:
        if tokens[:-1] != last_context:  # single letters all share one pass
            last_context = tokens[:-1]
            table = _last_logits(model, [*request.prompt, *last_context], len(tokens))
            table = table.float().log_softmax(-1)
        assert table is not None
        logprobs.append(table[range(len(tokens)), list(tokens)].tolist())
    return Response(_generate(model, request) if request.max_new_tokens else [], logprobs)


def _last_logits(model: Any, tokens: list[int], count: int) -> Any:
    can_trim = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": count} if can_trim else {}
    inputs = torch.tensor([tokens], device=model.device)
    return model(input_ids=inputs, use_cache=False, **options).logits[0, -count:]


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

"""Holds a backend's answers, token by token, against float32 passes on the CPU."""

import copy
import random

import torch
from support import tiny_model

from aptbench_callback.backends.base import Request, as_tokens

WINDOW = 4096
FLOAT32_NATS = 0.01  # kernels may multiply in TF32
# A backend in bfloat16 may err this many times as much as bfloat16 does on the CPU.
ROUNDING_MARGIN = 4


def gpu_model(seed=0, **changes):
    """With grouped queries, and heads of a size that every attention kernel takes."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 1}
    sizes |= {"max_position_embeddings": WINDOW, "initializer_range": 0.1}
    return tiny_model(seed=seed, **sizes | changes).eval()


def calls():
    """The requests of each call to a backend. Later calls find their prefixes cached."""
    draw = random.Random(0)

    def tokens(count):
        return tuple(draw.randrange(3, 512) for _ in range(count))

    shots, letters = tokens(200), ((5,), (6,), (7,))
    alone = [[Request(as_tokens(shots + tokens(30)), (tokens(20),))] for _ in range(2)]
    # Prompts that end at each place in a cache block, and one that takes two of vLLM's passes.
    together = [
        Request(as_tokens(shots + tokens(own)), (tokens(20), *letters), max_new_tokens=8)
        for own in (*range(1, 17), 2100)
    ]
    return [*alone, together, together]


@torch.no_grad()
def _table(model, prompt, tokens):
    """A row of log-probabilities for each of `tokens`."""
    logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, -len(tokens) :]
    return logits.float().log_softmax(-1)


def _logprobs(model, prompt, tokens):
    return _table(model, prompt, tokens)[range(len(tokens)), list(tokens)]


def _allowed_error(model, dtype):
    if dtype == "float32":
        return FLOAT32_NATS
    rounded = copy.deepcopy(model)
    for parameter in rounded.parameters():  # and not RoPE's frequencies, which stay in float32
        parameter.data = parameter.data.bfloat16()
    cases = [(request.prompt, request.continuations[0]) for request in calls()[-1]]
    errors = [_logprobs(rounded, *case) - _logprobs(model, *case) for case in cases]
    return ROUNDING_MARGIN * torch.cat(errors).abs().max().item()


def assert_backend_runs(backend, model, dtype):
    allowed = _allowed_error(model, dtype)
    assert allowed < 0.5, "other weights, or a neighbouring token, are off by about one nat"
    for requests in calls():
        responses = dict(backend.run(requests))
        for index, request in enumerate(requests):
            response = responses[index]
            for tokens, found in zip(request.continuations, response.logprobs, strict=True):
                expected = _logprobs(model, request.prompt, tokens)
                torch.testing.assert_close(torch.tensor(found), expected, rtol=0, atol=allowed)
            assert len(response.generated) == request.max_new_tokens
            if generated := response.generated:  # rounding may break a near tie the other way
                best = _table(model, request.prompt, generated).amax(-1)
                assert (best - _logprobs(model, request.prompt, generated)).max() <= 2 * allowed

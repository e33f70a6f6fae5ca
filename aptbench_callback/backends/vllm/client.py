"""Answers one request over vLLM's token API, computing its prompt once."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.backends.vllm.server import RefusedError, VllmServer
from aptbench_callback.base.errors import BackendError

_NOT_COMPUTED = -9999.0  # vLLM's stand-in for a log-probability that it lacks
_SHORT_PROMPT = 64
_THROUGH_THE_CACHE = {"prompt_logprobs": 0, "skip_reading_prefix_cache": False}
_TRIES = 3
_TOKENS_A_CALL = 32  # a call's cost: the part of a block that is not cached, and its overhead


def answer(server: VllmServer, request: Request) -> Response:
    prompt = request.prompt.tolist()
    generated: list[int] = []
    while request.wants_more(generated):  # again, where a stop token did not settle the answer
        reply = _ask(
            server,
            prompt + generated,
            max_tokens=request.max_new_tokens - len(generated),
            stop_token_ids=sorted(request.stop.tokens) if request.stop else [],
        )
        if not (tokens := reply["choices"][0]["token_ids"]):
            raise BackendError("vLLM generated nothing.")
        generated += tokens
    by_lead = defaultdict(list)
    for continuation in request.continuations:
        by_lead[continuation[:-1]].append(continuation[-1])
    if not generated and any(by_lead) and len(prompt) > _SHORT_PROMPT:
        _ask(server, prompt)  # caches the prompt without the cost of its logits
    scored: dict[tuple[int, ...], list[float]] = {}
    for lead, lasts in by_lead.items():
        of_lead, of_last = _score(server, prompt, lead, lasts)
        scored |= {(*lead, last): [*of_lead, of_last[last]] for last in lasts}
    return Response(generated, [scored[continuation] for continuation in request.continuations])


def _score(
    server: VllmServer, prompt: list[int], lead: Sequence[int], lasts: list[int]
) -> tuple[list[float], dict[int, float]]:
    """The log-probability of each token of `lead`, and of each of `lasts` after it."""
    tokens = [*prompt, *lead]
    if not lead:
        return [], _next_token(server, tokens, lasts)[0]
    reply, cached = None, len(tokens)
    for _ in range(_TRIES):
        # Entries for cached positions are uninitialised memory, and JSON refuses a NaN there.
        with suppress(RefusedError):
            of_last, reply = _next_token(server, tokens, lasts, **_THROUGH_THE_CACHE)
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            break
    # A refused call caches the lead too. That leaves a call for each token, or the prompt again.
    if (cached - len(prompt)) * _TOKENS_A_CALL > len(tokens):
        of_last, reply = _next_token(server, tokens, lasts, prompt_logprobs=0)
        cached = 0
    elif reply is None:
        of_last, reply = _next_token(server, tokens, lasts)
    of_lead = []
    for position in range(len(prompt), len(tokens)):
        token = tokens[position]
        if position > cached:  # the logits before this position were really computed
            of_lead.append(reply["prompt_logprobs"][position][str(token)]["logprob"])
        else:
            of_lead.append(_next_token(server, tokens[:position], [token])[0][token])
    return of_lead, of_last


def _next_token(
    server: VllmServer, tokens: list[int], candidates: list[int], **options: Any
) -> tuple[dict[int, float], Any]:
    wanted = list(dict.fromkeys(candidates))
    # The reply is cut to as many entries as were asked for, and the sampled token takes one.
    spare = next(token for token in range(len(wanted) + 1) if token not in wanted)
    asked = [*wanted, spare]
    reply = _ask(server, tokens, logprobs=len(asked), logprob_token_ids=asked, **options)
    entries = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    found = {entry["token_id"]: entry["logprob"] for entry in entries}
    if any(found.get(token, _NOT_COMPUTED) <= _NOT_COMPUTED for token in wanted):
        raise BackendError("vLLM gave no log-probability for a token that was asked for.")
    return found, reply


def _ask(server: VllmServer, tokens: list[int], **sampling: Any) -> Any:
    greedy = {"temperature": 0, "max_tokens": 1, "ignore_eos": True, "detokenize": False}
    body = {"token_ids": tokens, "sampling_params": greedy | sampling}
    return server.post("/inference/v1/generate", body)

"""Turns the harness's requests into tokens as its own `hf` model does, and reads the responses."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from aptbench_callback.backends.base import Request, Response, Stop, Tokens, as_tokens
from aptbench_callback.base.errors import UsageError
from aptbench_callback.suites.base import Ask
from aptbench_callback.suites.codec import Codec
from aptbench_callback.suites.lm_eval.tasks import Task

_SURELY_GREEDY = math.log(0.5)


class _Call(NamedTuple):
    """One request of the harness, and where its answer is."""

    kind: str
    places: list[tuple[int, int]]  # each is a request of ours, and one of its continuations
    until: Sequence[str] = ()


class Row(NamedTuple):
    tokens: int  # in its longest prompt
    truncated: bool
    depends_on_window: bool


class Prompts:
    def __init__(self, tokenizer: Any, max_context: int) -> None:
        self._tokenizer, self._codec, self._max_context = tokenizer, Codec(tokenizer), max_context
        self._stop = cache(self._new_stop)
        starts = [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None]
        if not starts:
            raise UsageError("lm_eval_tasks: the harness needs a tokenizer with a BOS or an EOS.")
        self._start, self._start_text = starts[0], tokenizer.decode(starts[0])
        self._calls: dict[Task, list[_Call]] = {}
        self._requests: list[Request] = []

    def add(self, task: Task, instances: Sequence[Any]) -> Row:
        """One row's requests. Choices that have the same prompt become one request."""
        first, truncated, split = len(self._requests), False, False
        places: dict[bytes, int] = {}
        encoded = self._encode([text for instance in instances for text in _texts(instance)])

        def place(prompt: Tokens, continuation: Sequence[int], generated: int) -> tuple[int, int]:
            index = places.setdefault(prompt.tobytes(), len(self._requests))
            if index == len(self._requests):
                self._requests.append(Request(prompt))
            earlier = self._requests[index].continuations
            self._requests[index] = Request(prompt, (*earlier, tuple(continuation)), generated)
            return index, len(earlier)

        for instance in instances:
            kind, tokens = instance.request_type, [encoded[text] for text in _texts(instance)]
            if kind == "loglikelihood":
                prompt, continuation = self._pair(instance, tokens)
                room = self._max_context + 1 - len(continuation)  # the last token is only predicted
                truncated |= len(prompt) > room
                call = _Call(kind, [place(prompt[-room:], continuation, int(task.reads_greedy))])
            elif kind == "loglikelihood_rolling":
                spans = get_rolling_token_windows([*tokens[0]], self._start, self._max_context, 1)
                call = _Call(kind, [])
                for context, scored in map(make_disjoint_window, spans):
                    call.places.append((len(self._requests), 0))
                    self._requests.append(Request(as_tokens(context), (tuple(scored),)))
                split |= len(call.places) > 1
            else:
                options = normalize_gen_kwargs(instance.args[1], DEFAULT_MAX_GEN_TOKS)
                until = (*options["until"], *filter(None, [self._tokenizer.eos_token]))
                if (room := self._max_context - options["max_gen_toks"]) <= 0:
                    raise self._too_long(instance, options["max_gen_toks"])
                truncated |= len(tokens[0]) > room
                prompt = tokens[0][-room:] or as_tokens([self._start])
                call = _Call(kind, [(len(self._requests), 0)], until)
                self._requests.append(
                    Request(prompt, (), options["max_gen_toks"], self._stop(until))
                )
            self._calls.setdefault(task, []).append(call)
        longest = max((len(request.prompt) for request in self._requests[first:]), default=0)
        return Row(longest, truncated, truncated or split)

    def requests(self, tasks: Sequence[Task]) -> dict[int, Request]:
        """By their places."""
        calls = (call for task in tasks for call in self._calls[task])
        return {index: self._requests[index] for call in calls for index, _ in call.places}

    def answers(self, ask: Ask, tasks: Sequence[Task]) -> list[Any]:
        """What the harness's model would return, for each of their requests in order."""
        requests = self.requests(tasks)
        responses = dict(zip(requests, ask([*requests.values()]), strict=True))
        greedy, answers = self._greedy(ask, responses), list[Any]()
        for kind, places, until in (call for task in tasks for call in self._calls[task]):
            if kind == "generate_until":
                text = self._codec.decode(responses[places[0][0]].generated)
                answers.append(postprocess_generated_text(text, list(until), None))
            else:
                logprob = math.fsum(value for i, j in places for value in responses[i].logprobs[j])
                answers.append(
                    (logprob, places[0] in greedy) if kind == "loglikelihood" else logprob
                )
        return answers

    def _greedy(self, ask: Ask, responses: dict[int, Response]) -> set[tuple[int, int]]:
        """The continuations that the model would write. Their first token settles most."""
        found, unsure = set(), {}
        for i, response in responses.items():
            for j, tokens in enumerate(self._requests[i].continuations):
                if response.generated == [tokens[0]]:
                    if all(value > _SURELY_GREEDY for value in response.logprobs[j][1:]):
                        found.add((i, j))
                    else:
                        unsure[i, j] = Request(self._requests[i].prompt, (), len(tokens))
        for (i, j), response in zip(unsure, ask([*unsure.values()]) if unsure else [], strict=True):
            if tuple(response.generated) == self._requests[i].continuations[j]:
                found.add((i, j))
        return found

    def _encode(self, texts: Sequence[str]) -> dict[str, Tokens]:
        texts = list(dict.fromkeys(texts))
        encoded = dict(zip(texts, self._codec.prompts(texts), strict=True))
        started = (text for text in texts if text.startswith(self._start_text))
        return encoded | {text: self._plain(text) for text in started}  # with no second BOS

    def _pair(self, instance: Any, tokens: Sequence[Tokens]) -> tuple[Tokens, Tokens]:
        start = as_tokens([self._start])
        if tokens:
            prompt, continuation = tokens[0] or start, tokens[1][len(tokens[0]) :]
        else:
            prompt, plain = start, self._plain(instance.args[1])
            continuation = plain[1:] if plain[:1] == start else plain
        if not continuation:
            raise UsageError(
                f"lm_eval_tasks: in row {instance.doc_id} of {instance.task_name}, the answer "
                f"{instance.args[1][:40]!r} adds no token to its prompt. Check target_delimiter."
            )
        if len(continuation) > self._max_context:
            raise self._too_long(instance, len(continuation))
        return prompt, continuation

    def _too_long(self, instance: Any, tokens: int) -> UsageError:
        return UsageError(
            f"lm_eval_tasks: {instance.task_name} has answers of up to {tokens:,} tokens, which "
            f"leave no room for a prompt in {self._max_context:,}. Raise max_context, or drop it."
        )

    def _new_stop(self, until: tuple[str, ...]) -> Stop:
        """At tokens that can complete a stop string. One that is missed only costs time."""
        marks, vocabulary = [mark for mark in until if mark], self._codec.vocabulary
        ends = tuple(mark[start:] for mark in marks for start in range(len(mark)))
        tokens = frozenset(
            token
            for token, text in enumerate(vocabulary)
            if text.startswith(ends) or any(mark in text for mark in marks)
        )

        def has_any(generated: Sequence[int]) -> bool:
            # Padded embeddings can write ids beyond the vocabulary.
            text = self._tokenizer.decode([token for token in generated if token < len(vocabulary)])
            return any(mark in text for mark in marks)

        return Stop(tokens, has_any)

    def _plain(self, text: str) -> Tokens:
        return as_tokens(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _texts(instance: Any) -> tuple[str, ...]:
    """What to tokenise. Space at the end of a prompt belongs to its continuation."""
    if instance.request_type != "loglikelihood":
        return (instance.args[0],)
    context, continuation = instance.args
    return (context.rstrip(), context + continuation) if context else ()

"""Answers requests over one prefix tree, which lasts from one call to the next."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from aptbench_callback.backends.base import Request, Response, as_tokens, prefix_order
from aptbench_callback.backends.hf.memory_budget import FLOAT32_ROWS, Limits
from aptbench_callback.backends.hf.prefix_tree import NO_SLOTS, Batch, PrefixTree, Slots
from aptbench_callback.backends.hf.tree_attention import OVER_TREE, Pass, Pools, upload


@dataclass
class _Job:
    index: int
    request: Request
    unscored: list[Slots]  # the path of each continuation, but for its last token
    path: Slots  # of the prompt and what is generated; empty if it generates no more
    response: Response = field(default_factory=lambda: Response([], []))

    @property
    def tokens_left(self) -> int:
        return self.request.max_new_tokens - len(self.response.generated)


class TreeRunner:
    def __init__(self, model: Any, limits: Limits) -> None:
        self.limits, self.model = limits, model
        self.pools: Pools = []
        self._tree = PrefixTree(limits.cache)
        self._on_one_device = len({parameter.device for parameter in model.parameters()}) == 1

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        waiting = deque((index, requests[index]) for index in prefix_order(requests))
        jobs: list[_Job] = []
        stragglers = 0
        while waiting or jobs:
            # The last few finish beside the next lot, since a pass for them alone is dear.
            if len(jobs) <= stragglers:
                self._admit(waiting, jobs)
                stragglers = len(jobs) // 4
            if any(job.unscored or len(job.path) for job in jobs):
                usual = self.model.config._attn_implementation
                if self.limits.attention != "own":
                    self.model.set_attn_implementation(OVER_TREE)
                try:
                    self._round(jobs)
                finally:
                    self.model.set_attn_implementation(usual)
            yield from ((job.index, job.response) for job in jobs if not len(job.path))
            jobs = [job for job in jobs if len(job.path)]

    def _admit(self, waiting: deque[tuple[int, Request]], jobs: list[_Job]) -> None:
        tree, taken = self._tree, 0
        promised = sum(job.tokens_left for job in jobs)
        while waiting and taken < 32 * self.limits.tokens:  # so that results keep coming
            index, request = waiting[0]
            if promised + request.size > len(tree.free):
                known = tree.find(request.prompt)
                needed = promised + request.size - len(known)
                if needed > len(tree.free):
                    tree.keep_only([known, *(p for job in jobs for p in (job.path, *job.unscored))])
                if needed > len(tree.free):
                    assert jobs, "the cache holds any one request"
                    return
            waiting.popleft()
            free, prompt = len(tree.free), request.prompt
            unscored = [tree.add(prompt + as_tokens(own[:-1])) for own in request.continuations]
            path = tree.add(prompt) if request.max_new_tokens else NO_SLOTS
            jobs.append(_Job(index, request, unscored, path))
            taken, promised = taken + free - len(tree.free), promised + request.max_new_tokens

    @torch.no_grad()
    def _round(self, jobs: list[_Job]) -> None:
        """Queues the passes of all jobs, and only then reads the results."""
        generating = [job for job in jobs if len(job.path)]
        paths = [job.path for job in generating]
        scored, targets = [path[-1:] for path in paths], [0] * len(paths)
        for job in (job for job in jobs if job.unscored):
            paths += job.unscored
            scored += [path[len(job.request.prompt) - 1 :] for path in job.unscored]
            targets += chain(*job.request.continuations)
        logprobs, best = self.compute(paths, np.concatenate(scored), np.array(targets))
        ahead = iter(self._generate(generating, best[: len(generating)]))
        logprobs, best = (iter(found[len(generating) :].tolist()) for found in (logprobs, best))
        for job in jobs:
            guesses = [next(ahead)] if len(job.path) else []
            for own in job.request.continuations if job.unscored else ():
                job.response.logprobs.append(list(islice(logprobs, len(own))))
                likeliest = list(islice(best, len(own)))
                if len(job.path):  # as far as the model follows a continuation, we know its tokens
                    parted = (n for n, token in enumerate(own) if token != likeliest[n])
                    guesses.append(likeliest[: next(parted, len(own)) + 1])
            job.unscored = []
            if guesses:
                self._advance(job, max(guesses, key=len))

    def _generate(self, jobs: list[_Job], first: torch.Tensor) -> list[list[int]]:
        """A few tokens each. The device feeds them back itself, and may pass an answer's end."""
        steps = min([self.limits.steps, *(job.tokens_left for job in jobs)]) if jobs else 1
        paths, columns = [self._tree.extend(job.path, steps - 1) for job in jobs], [first]
        for later in reversed(range(steps - 1)):
            so_far = [path[: len(path) - later] for path in paths]
            ends = np.array([path[-1] for path in so_far])
            columns.append(self.compute(so_far, ends, 0 * ends, columns[-1])[1])
        rows = torch.stack(columns, dim=1).tolist()
        for job, path, row in zip(jobs, paths, rows, strict=True):
            if fed := row[:-1]:
                tokens = job.request.prompt + as_tokens(job.response.generated + fed)
                self._tree.remember(tokens, path, len(job.path))
        return rows

    def _advance(self, job: _Job, tokens: list[int]) -> None:
        request, generated = job.request, job.response.generated
        for token in tokens:
            generated.append(token)
            if not request.wants_more(generated):
                job.path = NO_SLOTS
                return
        job.path = self._tree.add(request.prompt + as_tokens(generated))

    def compute(
        self, paths: Sequence[Slots], scored: Slots, targets: Slots, fed: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """After each `scored` slot: its target's log-probability, and the likeliest token.

        Results stay on the device, so no pass waits. `fed` gives the tokens of those slots, where
        only the device knows them yet.
        """
        tree, limits, device = self._tree, self.limits, self.model.device
        batch, places = tree.batch(paths, scored), np.empty(len(tree.tokens), np.int64)
        places[batch.queries] = np.arange(len(batch.queries))
        places = places[scored]
        tokens = upload(tree.tokens[batch.queries], device).long()
        if fed is not None:
            tokens.index_copy_(0, upload(places, device), fed)
        logprobs = torch.empty(len(scored), device=device)
        best = torch.empty(len(scored), dtype=torch.int64, device=device)
        start, masked = 0, limits.masked if limits.attention == "own" else math.inf
        for part in batch.parts(limits.tokens, masked):
            stop = start + len(part.queries)
            own = np.flatnonzero((start <= places) & (places < stop))
            kept, rows = np.unique(places[own] - start, return_inverse=True)
            logits = self._forward(part, tokens[start:stop], kept)
            totals = torch.cat([some.float().logsumexp(-1) for some in logits.split(FLOAT32_ROWS)])
            row, target = upload(rows, logits.device), upload(targets[own], logits.device)
            found = logits[row, target].float() - totals[row], logits.argmax(-1)[row]
            for result, values in zip((logprobs, best), found, strict=True):
                result.index_copy_(0, upload(own, device), values.to(device))
            del logits  # before the next pass makes its own
            start = stop
        return logprobs, best

    def _forward(self, batch: Batch, tokens: torch.Tensor, kept: Slots) -> torch.Tensor:
        device = self.model.device
        return self.model(
            input_ids=tokens[None],
            position_ids=upload(self._tree.positions[batch.queries], device)[None],
            # A model on several GPUs would move a tensor to the wrong one.
            logits_to_keep=upload(kept, device) if self._on_one_device else kept,
            **Pass(batch, self.pools, self.limits, device).model_options(self.model),
        ).logits[0]

"""Answers requests over one prefix tree, which lasts from one call to the next."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from aptbench_callback.backends.base import Request, Response, as_tokens, prefix_order
from aptbench_callback.backends.hf.forward_passes import TreeModel
from aptbench_callback.backends.hf.memory_budget import Limits
from aptbench_callback.backends.hf.prefix_tree import NO_SLOTS, Slots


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
        self.limits, self.model = limits, TreeModel(model, limits)
        self._tree = self.model.tree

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
                with self.model.attending():
                    self._round(jobs)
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

    def _round(self, jobs: list[_Job]) -> None:
        """Queues the passes of all jobs, and only then reads the results."""
        generating = [job for job in jobs if len(job.path)]
        paths = [job.path for job in generating]
        scored, targets = [path[-1:] for path in paths], [0] * len(paths)
        for job in (job for job in jobs if job.unscored):
            paths += job.unscored
            scored += [path[len(job.request.prompt) - 1 :] for path in job.unscored]
            targets += chain(*job.request.continuations)
        logprobs, best = self.model.compute(paths, np.concatenate(scored), np.array(targets))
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
            columns.append(self.model.compute(so_far, ends, 0 * ends, columns[-1])[1])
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

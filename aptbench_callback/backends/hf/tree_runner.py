"""Answers requests over one prefix tree, which lasts from one call to the next."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from aptbench_callback.backends.base import Request, Response, prefix_order
from aptbench_callback.backends.hf.forward_passes import TreeModel
from aptbench_callback.backends.hf.memory_budget import Limits
from aptbench_callback.backends.hf.prefix_tree import Node, TokenTree


@dataclass
class _Job:
    index: int
    request: Request
    end: Node  # of the prompt and what has been generated
    continued: list[list[Node]]
    generated: list[int] = field(default_factory=list)


class TreeRunner:
    def __init__(self, model: Any, limits: Limits, *, flash: bool) -> None:
        self._limits, self._tree = limits, TokenTree(limits.cache)
        self.model = TreeModel(model, limits, flash=flash)

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        waiting = deque((index, requests[index]) for index in prefix_order(requests))
        jobs: list[_Job] = []
        stragglers = 0
        while waiting or jobs:
            # The last few of a wave finish beside the next, since a pass for them alone is dear.
            if len(jobs) <= stragglers:
                self._admit(waiting, jobs)
                stragglers = len(jobs) // 4
            self.model.compute(self._tree.take_work())
            unfinished = []
            for job in jobs:
                if self._advance(job):
                    unfinished.append(job)
                else:
                    yield job.index, self._finish(job)
            jobs = unfinished

    def _admit(self, waiting: deque[tuple[int, Request]], jobs: list[_Job]) -> None:
        tree, taken = self._tree, 0
        promised = sum(job.request.max_new_tokens - len(job.generated) for job in jobs)
        while waiting and taken < self._limits.wave:
            index, request = waiting[0]
            known = tree.hold(tree.find(request.prompt))
            new = request.size - (known.position + 1)
            fits = tree.make_room(promised + new)
            tree.release(known)
            if not fits:
                assert jobs, "the cache holds any one request"
                return
            waiting.popleft()
            jobs.append(self._start(index, request, known))
            taken, promised = taken + new, promised + request.max_new_tokens

    def _start(self, index: int, request: Request, known: Node) -> _Job:
        tree = self._tree
        end = tree.hold([known, *tree.extend(known, request.prompt[known.position + 1 :])][-1])
        if request.max_new_tokens and end.best is None:
            tree.want(end)
        continued = [tree.extend(end, tokens) for tokens in request.continuations]
        for path in continued:
            tree.hold(path[-1])
            for parent, node in zip([end, *path], path, strict=False):
                if node.logprob is None:
                    tree.want(parent)
        return _Job(index, request, end, continued)

    def _advance(self, job: _Job) -> bool:
        """Where the model follows a continuation or another request, the token is known already."""
        tree = self._tree
        while job.request.wants_more(job.generated):
            if (best := job.end.best) is None:
                tree.want(job.end)
                return True
            job.generated.append(best)
            tree.release(job.end)
            job.end = tree.hold(tree.extend(job.end, [best])[0])
        return False

    def _finish(self, job: _Job) -> Response:
        for node in (job.end, *(path[-1] for path in job.continued)):
            self._tree.release(node)
        logprobs = [[cast(float, node.logprob) for node in path] for path in job.continued]
        return Response(job.generated, logprobs)

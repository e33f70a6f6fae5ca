"""Everything that a run asks of each checkpoint."""

import hashlib
from typing import Any

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.store.results import Method
from aptbench_callback.suites.aptbench.plan import cost, thin_coverage
from aptbench_callback.suites.aptbench.suite import APTBenchSuite
from aptbench_callback.suites.base import Suite
from aptbench_callback.suites.codec import Codec
from aptbench_callback.suites.control import ControlSuite, read_control
from aptbench_callback.suites.keys import LADDER, is_ladder
from aptbench_callback.suites.ladder.suite import LadderSuite


class EvalPlan:
    def __init__(self, settings: Settings, window: int, tokenizer: Any, vocabulary: int) -> None:
        self.items, codec = open_items(settings.items, settings.tasks), Codec(tokenizer)
        self.aptbench = self.ladder = self.control = None
        self.warnings: list[str] = []
        if self.items.tasks:
            self.aptbench = APTBenchSuite(self.items, codec, settings, window)
            self.warnings += thin_coverage(self.aptbench.plans)
        if settings.ladder:
            if any(task.domain == LADDER or is_ladder(task.name) for task in self.items.tasks):
                raise UsageError(f"ladder: these items use the name {LADDER} too. Rename theirs.")
            self.ladder = LadderSuite(tokenizer, settings, window)
            self.warnings += self.ladder.warnings
        if settings.control:
            self.control = ControlSuite(read_control(settings.control), codec, window)
        self.suites: list[Suite] = [s for s in (self.aptbench, self.ladder, self.control) if s]
        requests = [request for suite in self.suites for request in suite.requests()]
        if len(tokenizer) > vocabulary:  # harmless where the extra tokens never occur
            highest = max(max(tokens) for r in requests for tokens in (r.prompt, *r.continuations))
            if highest >= vocabulary:
                raise UsageError(
                    f"tokenizer: it gives token {highest:,}, but the model has only "
                    f"{vocabulary:,}. It is another model's tokenizer."
                )
        scored = "; ".join(suite.summary() for suite in (self.aptbench, self.ladder) if suite)
        self.summary = f"{scored}, at {cost(requests):,} tokens an evaluation"
        if self.ladder and not settings.likelihood_only:
            self.summary += " before the model's own steps"
        self._settings, self._window = settings, window

    def method(self, backend: str, dtype: str) -> Method:
        return Method(
            fingerprint=fingerprint(self.suites[0]),  # APTBench's, or under items=none the ladder's
            control=fingerprint(self.control) if self.control else None,
            ladder=fingerprint(self.ladder) if self.ladder else None,
            chat=self._settings.chat,
            items=self.items.manifest.name,
            note=self.items.manifest.note,
            protocol=self._settings.protocol,
            window=self._window,
            backend=backend,
            dtype=dtype,
            comparable_with_paper=bool(self.aptbench and self.aptbench.comparable_with_paper),
        )


def fingerprint(suite: Suite) -> str:
    digest = hashlib.sha256()
    for part in suite.identity():
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:16]

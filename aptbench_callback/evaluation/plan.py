"""Everything that a run asks of each checkpoint."""

import hashlib
from functools import cached_property
from typing import Any

from aptbench_callback.backends.base import Request, added_tokens
from aptbench_callback.base.entry_points import guarded
from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.questions import store_questions
from aptbench_callback.store.results import APTBENCH, Method
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.base import Suite
from aptbench_callback.suites.registry import all_suites, enabled_suites, expected_keys


class EvalPlan:
    def __init__(
        self, settings: Settings, max_context: int, tokenizer: Any, vocabulary: int
    ) -> None:
        expected_keys(settings)  # refuses two suites that use one name
        self.tokenizer = tokenizer
        self.suites: list[Suite] = []
        self.fingerprints: dict[str, str] = {}
        requests: list[Request] = []
        for kind in enabled_suites(settings):
            with guarded(kind.extension()):
                suite = kind(tokenizer, settings, max_context)
                own, self.fingerprints[suite.name] = suite.requests(), fingerprint(suite)
                self.suites.append(suite)
                requests += own
        if not self.suites:
            raise UsageError(
                "extensions: they failed, and items=none leaves nothing else to score."
            )
        self.warnings = [warning for suite in self.suites for warning in suite.warnings]
        if len(tokenizer) > vocabulary:  # harmless where the extra tokens never occur
            sequences = (tokens for r in requests for tokens in (r.prompt, *r.continuations))
            if (highest := max((max(s) for s in sequences if s), default=0)) >= vocabulary:
                raise UsageError(
                    f"tokenizer: it gives token {highest:,}, but the model has only "
                    f"{vocabulary:,}. It is another model's tokenizer."
                )
        scored = "; ".join(suite.summary() for suite in self.suites)
        tokens = sum(added_tokens(requests).values())
        self.summary = f"{scored}, at {tokens:,} tokens an evaluation"
        self._settings, self._max_context = settings, max_context

    @cached_property
    def task_fingerprints(self) -> dict[str, str]:
        return {t: fingerprint(suite.only([t])) for suite in self.suites for t in suite.tasks()}

    def method(self, backend: str, dtype: str) -> Method:
        fields: dict[str, Any] = {s.name: None for s in all_suites() if not s.extension()}
        fields |= self.fingerprints
        del fields[APTBENCH]
        for suite in self.suites:
            fields |= suite.method_fields()
        return Method(
            fingerprint=self.fingerprints[self.suites[0].name],
            chat=self._settings.chat,
            protocol=self._settings.protocol,
            window=self._max_context,
            backend=backend,
            dtype=dtype,
            **fields,
        )

    def store_questions(self, run: RunFolder) -> None:
        for suite in self.suites:
            store_questions(run, self.fingerprints[suite.name], suite.questions)


def fingerprint(suite: Suite) -> str:
    digest = hashlib.sha256()
    for part in suite.identity():
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:16]

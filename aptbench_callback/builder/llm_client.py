"""An OpenAI-compatible endpoint, with retries and a reply kept on disk as soon as it comes."""

import hashlib
import json
import os
import threading
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.files import Stored
from aptbench_callback.base.log import logger
from aptbench_callback.builder.secrets import REDACTED, import_extra
from aptbench_callback.trajectories.common import text
from aptbench_callback.trajectories.text import clean, one_line

KEY_VARIABLE = "APTBENCH_LLM_KEY"
_RETRIES = 5  # by the client, which backs off and honours Retry-After
_MALFORMED_TRIES = 3
_FAILURES_IN_A_ROW = 5


class Reply(Stored):
    text: str
    cut_off: bool


class RequestFailed(Exception):
    """Nothing is kept of it, so the next build asks again."""


class Endpoint:
    def __init__(
        self, url: str, model: str, options: dict[str, Any], timeout_s: float, cache: Path
    ) -> None:
        self._openai = import_extra("openai", "--llm-url")
        # Not OPENAI_API_KEY, which would go to whichever server was named.
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{KEY_VARIABLE} holds characters that no key has.")
        self._client = self._openai.OpenAI(
            base_url=url, api_key=self._key or "none", timeout=timeout_s, max_retries=_RETRIES
        )
        self.model, self._options, self._cache = model, options, cache
        self.answered = self.reused = self.failed = self.cut_off = 0
        self.last_failure = ""
        self._failures_in_a_row = 0
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def ask(self, turns: Sequence[str], max_tokens: int, seed: int) -> Reply:
        """The turns are the user's and the assistant's by turns."""
        roles = cycle(("user", "assistant"))
        body = {"messages": [{"role": next(roles), "content": t} for t in turns], "seed": seed}
        if "max_completion_tokens" not in self._options:
            body["max_tokens"] = max_tokens
        body = {name: value for name, value in (body | self._options).items() if value is not None}
        name = hashlib.sha256(json.dumps([self.model, body], sort_keys=True).encode()).hexdigest()
        path = self._cache / name[:2] / f"{name[2:32]}.json"
        kept = Reply.read_unless_damaged(path) if path.exists() else None
        reply = kept or self._request(body)
        if not kept:
            reply.write(path)
        with self._lock:
            self.reused += bool(kept)
            self.cut_off += reply.cut_off
        return reply

    def stop(self) -> None:
        self._stopped.set()

    def failure(self) -> EvaluationError:
        return EvaluationError(
            f"The LLM endpoint fails: {self.last_failure} The replies so far are kept: run the "
            "same command again to go on."
        )

    def log_requests(self) -> None:
        if self.failed and not self.answered + self.reused:
            raise self.failure()
        logger.info(
            f"The LLM answered {self.answered:,} requests, and {self.reused:,} replies were "
            f"reused. Cut off at max_tokens, which --llm-options can raise: {self.cut_off:,}."
        )
        if self.failed:
            logger.warning(
                f"{self.failed:,} requests failed: {self.last_failure} "
                "Run the same command again to add their items."
            )

    def _request(self, body: dict[str, Any]) -> Reply:
        if self._stopped.is_set():
            raise RequestFailed
        try:
            reply = self._post(body)
        except (self._openai.APIError, ValueError) as error:
            cause = str(error).replace(self._key, REDACTED) if self._key else str(error)
            cause = one_line(clean(cause), 300).rstrip(".") + "."
            if getattr(error, "status_code", None) in (401, 403, 404):
                self.stop()
                raise UsageError(
                    f"The LLM endpoint refuses: {cause} Check --llm-url, which usually ends in "
                    f"/v1, --llm-model and {KEY_VARIABLE}."
                ) from None
            with self._lock:
                self.failed, self.last_failure = self.failed + 1, cause
                self._failures_in_a_row += 1
                unreachable = type(error) is self._openai.APIConnectionError
                if unreachable or self._failures_in_a_row >= _FAILURES_IN_A_ROW:
                    self.stop()
                    raise self.failure() from None
            raise RequestFailed from None
        with self._lock:
            self.answered, self._failures_in_a_row = self.answered + 1, 0
        return reply

    def _post(self, body: dict[str, Any]) -> Reply:
        create = self._client.chat.completions.with_raw_response.create
        for _ in range(_MALFORMED_TRIES):
            response = create(model=self.model, messages=body["messages"], extra_body=body)
            try:
                choice = json.loads(response.content)["choices"][0]
                said = clean(text(choice["message"].get("content")))
                cut_off = choice.get("finish_reason") == "length"
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                continue
            if said or cut_off:
                return Reply(text=said, cut_off=cut_off)
        raise ValueError("Its replies are empty, or are not chat completions")

"""Wrong options from an LLM: one request writes each, and a second one judges it.

The endpoint is OpenAI-compatible. A reply is kept on disk as soon as it comes.
"""

import hashlib
import json
import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from random import Random
from typing import Any

from pydantic import AnyHttpUrl

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.files import Stored
from aptbench_callback.base.log import logger
from aptbench_callback.builder.decisions import FILE_TO_CHANGE, PLAN, STEP_WIDTH, same_file
from aptbench_callback.builder.options import Drawn, Error, Option, grow
from aptbench_callback.builder.questions import LeftOut, Question
from aptbench_callback.builder.secrets import REDACTED, import_extra
from aptbench_callback.trajectories.common import decoded, text
from aptbench_callback.trajectories.text import clean, estimate_tokens, one_line
from aptbench_callback.trajectories.trajectory import Trajectory

KEY_VARIABLE = "APTBENCH_LLM_KEY"
_RETRIES = 5  # by the client, which backs off and honours Retry-After
_MALFORMED_TRIES = 3
_FAILED = "a request to the LLM failed"  # nothing is kept of it, so the next build asks again
_FAILURES_IN_A_ROW = 5
_NOUNS = {FILE_TO_CHANGE: "file to change", PLAN: "plan"}
# By what an option is: the errors that it can have, and how each is asked for.
_CHANGES: dict[str, dict[Error, str]] = {
    "next step": {
        "wrong_argument": "Change one of its arguments to a plausible but wrong one.",
        "repeated": "Replace it with a step that does again what was already done.",
        "irrelevant": "Replace it with a plausible step that does nothing for the task.",
    },
    "plan": {
        "wrong_argument": "Change one argument of one step to a plausible but wrong one.",
        "dropped": "Remove one step that the task needs.",
        "reordered": "Swap two steps whose order matters.",
        "repeated": "Repeat one step where that does harm or nothing.",
        "irrelevant": "Add one plausible step that does nothing for the task.",
    },
    "file to change": {
        "wrong_argument": "Replace it with the path of a related file that needs no change.",
    },
}
# Earlier turns that show the form of a reply. Without them, a small model writes an essay.
_FORM_ONLY = "Make it wrong. Reply with the new one alone."
_EXAMPLES = {
    "next step": [("cat setup.cfg", "cat Makefile"), ("git add app.py", "git rm app.py")],
    "plan": [("1. make\n2. make test\n3. git push", "1. make test\n2. make\n3. git push")],
    "file to change": [("src/parser.py", "src/lexer.py")],
}
_JUDGED = (
    *("Yes or no: to list every file, is `ls -a .` worse than `ls -a`?", "No"),
    *("Yes or no: to read a.txt, is `rm a.txt` worse than `cat a.txt`?", "Yes"),
)
_SECOND_TRY = 4  # times the tokens of a first one that was cut off
_REASONING = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
_FENCED = re.compile(r"```[^\n]*\n(.*?)```", re.DOTALL)
_VERDICT = re.compile(r"\W*(?:answer\W+)?(yes|no)\b", re.IGNORECASE)


class Reply(Stored):
    text: str
    cut_off: bool


class Endpoint:
    def __init__(self, url: str, model: str, options: str, timeout_s: float, cache: Path) -> None:
        try:
            url = str(AnyHttpUrl(url))
        except ValueError:
            raise UsageError("--llm-url must be a URL such as http://127.0.0.1:8000/v1.") from None
        fields = decoded(options)
        if not isinstance(fields, dict) or {"messages", "model", "stream"} & set(fields):
            raise UsageError(
                "--llm-options must be a JSON object such as '{\"max_tokens\": 4000}', "
                "without messages, model or stream."
            )
        self._openai = import_extra("openai", "--llm-url")
        # Not OPENAI_API_KEY, which would go to whichever server was named.
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{KEY_VARIABLE} holds characters that no key has.")
        self._client = self._openai.OpenAI(
            base_url=url, api_key=self._key or "none", timeout=timeout_s, max_retries=_RETRIES
        )
        self.model, self._options, self._cache = model, fields, cache
        self.answered = self.reused = self.failed = self.cut_off = 0
        self.last_failure = ""
        self._failures_in_a_row = 0
        self._lock, self.stopped = threading.Lock(), threading.Event()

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

    def _failure(self) -> EvaluationError:
        return EvaluationError(
            f"The LLM endpoint fails: {self.last_failure} The replies so far are kept: run the "
            "same command again to go on."
        )

    def log_requests(self) -> None:
        if self.failed and not self.answered + self.reused:
            raise self._failure()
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
        if self.stopped.is_set():
            raise LeftOut(_FAILED)
        try:
            reply = self._post(body)
        except (self._openai.APIError, ValueError) as error:
            cause = str(error).replace(self._key, REDACTED) if self._key else str(error)
            cause = one_line(clean(cause), 300).rstrip(".") + "."
            if getattr(error, "status_code", None) in (401, 403, 404):
                self.stopped.set()
                raise UsageError(
                    f"The LLM endpoint refuses: {cause} Check --llm-url, which usually ends in "
                    f"/v1, --llm-model and {KEY_VARIABLE}."
                ) from None
            with self._lock:
                self.failed, self.last_failure = self.failed + 1, cause
                self._failures_in_a_row += 1
                unreachable = type(error) is self._openai.APIConnectionError
                if unreachable or self._failures_in_a_row >= _FAILURES_IN_A_ROW:
                    self.stopped.set()
                    raise self._failure() from None
            raise LeftOut(_FAILED) from None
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


class LlmGenerator:
    is_costly = True

    def __init__(self, endpoint: Endpoint, seed: int, concurrency: int) -> None:
        self.name = f"llm:{endpoint.model}"
        self._endpoint, self._seed, self._concurrency = endpoint, seed, concurrency

    def propose(self, questions: Sequence[Question], others: Sequence[Trajectory]) -> list[Drawn]:
        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                return list(pool.map(self._options, questions))
            except BaseException:
                self._endpoint.stopped.set()  # requests under way finish, and are kept
                raise

    def _options(self, question: Question) -> Drawn:
        rng = Random(f"{self._seed}:{question.decision.key}")
        try:
            wrong = grow(question.gold, lambda parent: self._degrade(question, parent, rng), rng, 1)
            return [[option for option in wrong if self._is_worse(question, option, rng)]]
        except LeftOut as reason:
            return str(reason)

    def _degrade(self, question: Question, parent: Option, rng: Random) -> Option | None:
        noun = _NOUNS.get(question.decision.template, "next step")
        changes = _CHANGES[noun]
        # Half of a step's errors are in an argument, so that each step has a twin as often.
        weights = [3 if noun == "next step" and e == "wrong_argument" else 1 for e in changes]
        [kind], seed = rng.choices(list(changes), weights), rng.getrandbits(31)
        asks = f"{changes[kind]} Reply with the new {noun} alone, in the same style and length."
        turns = []
        for shown, changed in _EXAMPLES[noun]:
            turns += [f"Here is a {noun}:\n{shown}\n\n{_FORM_ONLY}", changed]
        turns.append(f"{_context(question)}Here is a {noun}:\n{parent.text}\n\n{asks}")
        tokens = estimate_tokens(parent.text) * 3 // 2 + 24
        for attempt, budget in enumerate((tokens, _SECOND_TRY * tokens)):
            reply = self._endpoint.ask(turns, budget, seed + attempt)
            if not reply.cut_off and (steps := _steps(reply.text, several=noun == "plan")):
                # A replaced step keeps nothing of its parent's errors.
                kept = parent.errors if noun == "plan" or kind == "wrong_argument" else ()
                return Option(steps, tuple(dict.fromkeys((*kept, kind))))
        return None

    def _is_worse(self, question: Question, option: Option, rng: Random) -> bool:
        """An option with no clear verdict is dropped too."""
        noun, seed = _NOUNS.get(question.decision.template, "next step"), rng.getrandbits(31)
        changed = question.decision.run.changed_files
        if noun == "file to change" and any(same_file(option.text, file) for file in changed):
            return False
        prompt = (
            f"{_context(question)}The right {noun}:\n{question.gold.text}\n\n"
            f"Another {noun}:\n{option.text}\n\n"
            f"Yes or no: is the other {noun} worse than the right one? Say no if it is as good."
        )
        for attempt, budget in enumerate((8, 8 * _SECOND_TRY)):
            said = self._endpoint.ask([*_JUDGED, prompt], budget, seed + attempt).text
            if verdict := _VERDICT.match(_REASONING.sub("", said)):
                return verdict[1].lower() == "yes"
        return False


def _context(question: Question) -> str:
    task, steps = question.fields["query"], question.fields["steps"]
    return f"An agent is at work.\n<task>\n{task}\n</task>\n<steps>\n{steps}\n</steps>\n\n"


def _steps(said: str, *, several: bool) -> tuple[str, ...]:
    """The reply in the gold's form, or nothing if it has another."""
    said = _REASONING.sub("", said)
    said = fenced[1] if (fenced := _FENCED.search(said)) else said
    lines = [line.strip() for line in said.split("\n") if line.strip()]
    if several:
        lines = [found[1] for line in lines if (found := re.match(r"\d+[.)] +(.+)", line))]
    elif len(lines) > 1 and lines[0].endswith(":"):
        del lines[0]  # "Here is the new step:"
    steps = tuple(one_line(re.sub(r"^`([^`]+)`$", r"\1", line), STEP_WIDTH) for line in lines)
    return steps if (len(steps) > 1) == several else ()

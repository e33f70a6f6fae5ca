"""Standard benchmarks. The harness builds the requests and computes the metrics."""

import json
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from importlib.util import find_spec
from typing import Any, Self

from aptbench_callback.backends.base import Request
from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.base.processes import child_environment
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.download import UnreachableError
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.base import Ask, Key, Suite
from aptbench_callback.suites.lm_eval.keys import PREFIX, parse_key

_REFUSED = 2  # the exit code of the check


class HarnessSuite(Suite):
    name = "lm_eval"
    order = 70

    @classmethod
    def enabled(cls, settings: Settings) -> bool:
        return bool(settings.lm_eval_tasks)

    @classmethod
    def check(cls, settings: Settings) -> None:
        """In a process of its own: the harness is slow to import, and tasks run their own code."""
        _require_harness()
        logger.info("Checking lm_eval_tasks, and downloading any data that is not cached yet.")
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", f"{__package__}.tasks"],
                input=settings.model_dump_json(),
                stdout=subprocess.PIPE,
                env=child_environment(devices=[]),
                encoding="utf-8",
                errors="replace",
                timeout=0.9 * settings.sidecar.timeout_s,  # before start-up itself gives up
            )
        except subprocess.TimeoutExpired as error:
            raise UnreachableError(
                f"lm_eval_tasks: their data was not ready in {error.timeout:g} s. Raise "
                "sidecar.timeout_s, or fill the cache first with `aptbench doctor --model`."
            ) from None
        if done.returncode == _REFUSED and done.stdout:
            unreachable, message = json.loads(done.stdout.splitlines()[-1])
            raise (UnreachableError if unreachable else UsageError)(message)
        if done.returncode:
            raise UnreachableError(
                f"lm_eval_tasks: the harness ended with code {done.returncode}. See above."
            )

    @classmethod
    def key(cls, name: str) -> Key | None:
        return parse_key(name) if name.startswith(PREFIX) and name.partition(":")[2] else None

    @classmethod
    def expected_keys(cls, settings: Settings) -> list[str]:
        """Only the harness knows them, so `check` is what refuses a wrong key to stop on."""
        return [name for name in [settings.early_stop.plain_key] if name.startswith(PREFIX)]

    def __init__(self, tokenizer: Any, settings: Settings, max_context: int):
        _require_harness()
        from aptbench_callback.suites.lm_eval import prompts, scores, tasks

        (self._tasks, self._groups), self._score = tasks.load_tasks(settings), scores.score
        self._prompts = prompts.Prompts(tokenizer, max_context)
        rows = {task: [self._prompts.add(task, row) for row in task] for task in self._tasks}
        self._asked = scores.asked_records(rows, max_context)
        self._scores: dict[str, Score] = {}
        cut = {task: sum(row.truncated for row in own) for task, own in rows.items()}
        self.warnings = [warning for group in self._groups for warning in group.warnings()]
        if counts := [f"{n:,} of {len(rows[t]):,} in {t.name}" for t, n in cut.items() if n]:
            more = f", and some in {len(counts) - 5} more tasks" if len(counts) > 5 else ""
            self.warnings += [
                f"Prompts that do not fit {max_context:,} tokens lose their start, as in the "
                f"harness: {', '.join(counts[:5])}{more}."
            ]

    @classmethod
    def task_of(cls, name: str) -> str:
        """A group counts as one task, with all that is named under it."""
        return "/".join(name.split("/")[:2])

    def tasks(self) -> list[str]:
        return list(dict.fromkeys(self.task_of(task.name) for task in self._tasks))

    def only(self, tasks: Collection[str]) -> Self:
        part = copy(self)
        part._tasks = own = [task for task in self._tasks if self.task_of(task.name) in tasks]
        part._groups = [group for group in self._groups if set(group.tasks) <= set(own)]
        return part

    def rescore(self, records: Sequence[ItemRecord], scores: dict[str, Score]) -> dict[str, Score]:
        return scores

    def summary(self) -> str:
        rows, tasks = sum(len(task.rows) for task in self._tasks), len(self._tasks)
        return f"lm_eval has {rows:,} items in {tasks:,} task{'s' * (tasks > 1)}"

    def identity(self) -> Iterator[bytes]:
        for task in self._tasks:
            items = [(record.prompt_hash, record.gold) for record in self._asked[task]]
            yield json.dumps([task.name, items]).encode()
        for group in self._groups:
            members = [task.name for task in group.tasks]
            yield ascii((group.name, members, group.group.aggregate_metric_list)).encode()
        for request in self.requests():
            yield request.prompt.tobytes() + ascii(request.continuations).encode()

    def requests(self) -> list[Request]:
        return list(self._prompts.requests(self._tasks).values())

    def questions(self) -> dict[str, dict[int, str]]:
        asked = {task.name: [row[0].args[0] for row in task] for task in self._tasks}
        for group in self._groups:
            asked[group.name] = [text for task in group.tasks for text in asked[task.name]]
        return {name: dict(enumerate(texts)) for name, texts in asked.items()}

    def run(self, ask: Ask) -> list[ItemRecord]:
        answers = self._prompts.answers(ask, self._tasks)
        asked = {task: self._asked[task] for task in self._tasks}
        try:
            records, self._scores = self._score(asked, self._groups, answers)
        except Exception as error:  # from a task's own code, which leaves the backend sound
            raise EvaluationError(f"lm_eval_tasks: a metric failed with {error!r}.") from error
        return records

    def scores(self, records: Sequence[ItemRecord]) -> dict[str, Score]:
        """Of the last `run`: a metric such as BLEU needs more than the records hold."""
        return self._scores


def _require_harness() -> None:
    if not find_spec("lm_eval"):
        raise UsageError(
            "lm_eval_tasks needs lm-evaluation-harness: pip install 'aptbench-callback[lm-eval]'"
        )

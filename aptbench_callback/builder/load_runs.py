"""From the user's files to successful, redacted runs, with an account of the rest."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from aptbench_callback.audit.fairness import squash
from aptbench_callback.builder.paths import changed_files
from aptbench_callback.builder.secrets import SecretFinder
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.trajectories.files import Unreadable, read_runs
from aptbench_callback.trajectories.left_out import LeftOutText
from aptbench_callback.trajectories.outcomes import Outcomes
from aptbench_callback.trajectories.text import clean, shorten
from aptbench_callback.trajectories.trajectory import Trajectory, shows_error

_LONGEST_ACTION = 600  # characters kept of an action or a thought


@dataclass
class FileReport:
    file: Path
    name: str  # within the folder that was given, so that items hold no path of this machine
    format: str | None = None
    runs: int = 0
    actions: int = 0
    items: int = 0
    shots: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # runs, by reason


class RunLoader:
    def __init__(self, outcomes: Outcomes, longest_text: int) -> None:
        self.secrets = SecretFinder()
        self.left_out_text = LeftOutText()  # of the runs that are used
        self._outcomes, self._longest = outcomes, longest_text
        self._seen: set[str] = set()

    def runs(self, report: FileReport) -> Iterator[Trajectory]:
        for run in read_runs(report.file):
            if isinstance(run, Unreadable):
                report.left_out[run.cause] += 1
                continue
            report.format = report.format or run.format
            report.runs += 1
            report.actions += run.actions
            if objection := self._outcomes.objection(run, report.file) or self._prepare(run):
                report.left_out[objection] += 1
                continue
            run.source = clean(report.name)
            run.id = run.id or f"run {report.runs}"
            yield run

    def _prepare(self, run: Trajectory) -> str | None:
        if not run.actions:
            return "the run has no actions"
        if not run.task.strip():
            return "the run states no task"
        places = [(run, name) for name in ("id", "task", "closing", "patch", "instructions")]
        fields = ("action", "thought", "observation", "user")
        parts = [(step, name) for step in run.steps for name in fields]
        read = [clean(getattr(owner, name)) for owner, name in (*places, *parts)]
        # Before any shortening, which could leave half a key that no rule knows.
        texts = list(map(self.secrets.redactor(read), read))
        for (owner, name), text in zip((*places, *parts), texts, strict=True):
            setattr(owner, name, text)
        run.key = short_hash("\0".join(texts[1:]))
        run.cluster = short_hash(run.task_id or squash(run.task + run.instructions))
        if run.key in self._seen:
            return "the run was read before"
        self._seen.add(run.key)
        self.left_out_text.add(run.record, read)
        run.record = {}
        for step in run.steps:
            longest = self._longest if step.kind == "reply" else _LONGEST_ACTION
            step.action = "" if step.refused else shorten(step.action, longest)
            step.user = shorten(step.user, self._longest)
            step.thought = shorten(step.thought, _LONGEST_ACTION)
            step.observation = shorten(step.observation, self._longest)
            step.reasoning = ""  # a question shows only the thought
            if step.failed is None:
                step.failed = step.kind == "call" and shows_error(step.observation)
        run.changed_files, run.patch = changed_files(run), ""
        run.task = shorten(run.task, 2 * self._longest)
        if run.instructions:
            run.task += f"\nSystem: {shorten(run.instructions, _LONGEST_ACTION)}"
        return None

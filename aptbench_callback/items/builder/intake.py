"""From the user's files to successful, redacted runs, with an account of the rest."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.folders import files_under
from aptbench_callback.base.log import logger
from aptbench_callback.items.audit.leaks import squash
from aptbench_callback.items.builder.paths import changed_files
from aptbench_callback.items.builder.secrets import SecretFinder
from aptbench_callback.items.builder.text import clean, shorten
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.items.trajectories.files import Unreadable, read_runs
from aptbench_callback.items.trajectories.outcomes import Outcomes
from aptbench_callback.items.trajectories.trajectory import Trajectory, shows_error

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
_OPENS_JSON = re.compile(rb'(?:\xef\xbb\xbf)?[\s\[]*\{\s*"')
LONGEST_ACTION = 600  # characters kept of an action or a thought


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


def find_files(paths: Sequence[Path], not_runs: Sequence[Path]) -> list[FileReport]:
    """A file that is named is read whatever it is called. In a folder, any JSON file is."""
    reports: dict[Path, FileReport] = {}
    others, ignored = {path.resolve() for path in not_runs}, []
    for path in paths:
        for file in files_under(path):
            real = file.resolve()
            if file == path:
                reports.setdefault(real, FileReport(file, file.name))
            elif real in others:
                continue
            elif _may_be_json(file):
                reports.setdefault(real, FileReport(file, file.relative_to(path).as_posix()))
            else:
                ignored.append(file)
    if not reports:
        raise UsageError(f"{', '.join(map(str, paths))} holds no JSON or JSON Lines files.")
    if ignored:
        logger.info(f"Files that are not JSON are ignored: {len(ignored):,}, such as {ignored[0]}.")
    return list(reports.values())


class Intake:
    def __init__(self, outcomes: Outcomes, longest_text: int) -> None:
        self.secrets = SecretFinder()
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
            if objection := self._outcomes.objection(run, report.file) or self._admit(run):
                report.left_out[objection] += 1
                continue
            run.source = clean(report.name)
            run.id = run.id or f"run {report.runs}"
            yield run

    def _admit(self, run: Trajectory) -> str | None:
        if not run.actions:
            return "the run has no actions"
        if not run.task.strip():
            return "the run states no task"
        places = [(run, name) for name in ("id", "task", "closing", "patch", "instructions")]
        parts = [(s, name) for s in run.steps for name in ("action", "thought", "observation")]
        texts = [clean(getattr(owner, name)) for owner, name in (*places, *parts)]
        # Before any shortening, which could leave half a key that no rule knows.
        texts = list(map(self.secrets.redactor(texts), texts))
        for (owner, name), text in zip((*places, *parts), texts, strict=True):
            setattr(owner, name, text)
        run.key = short_hash("\0".join(texts[1:]))
        run.cluster = short_hash(squash(run.task + run.instructions))
        if run.key in self._seen:
            return "the run was read before"
        self._seen.add(run.key)
        for step in run.steps:
            step.action = shorten(step.action, LONGEST_ACTION)
            step.thought = shorten(step.thought, LONGEST_ACTION)
            step.observation = shorten(step.observation, self._longest)
            if step.failed is None:
                step.failed = step.kind == "call" and shows_error(step.observation)
        run.changed_files, run.patch = changed_files(run), ""
        run.task = shorten(run.task, 2 * self._longest)
        if run.instructions:
            run.task += f"\nSystem: {shorten(run.instructions, LONGEST_ACTION)}"
        return None


def _may_be_json(file: Path) -> bool:
    if file.suffix.lower() in _SUFFIXES:
        return True
    try:
        with file.open("rb") as content:
            return bool(_OPENS_JSON.match(content.read(256)))
    except OSError:
        return True  # so that reading it says why it failed

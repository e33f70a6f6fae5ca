"""A build, from files to a folder of items, with a log of what it left out and why."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import yaml

from aptbench_callback.audit.fairness import squash
from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import Stored, write_atomically
from aptbench_callback.base.log import OnProgress, logger
from aptbench_callback.builder.decisions import TEMPLATES, changed_files
from aptbench_callback.builder.rows import BuildSettings, BuiltTask
from aptbench_callback.builder.secrets import SecretFinder
from aptbench_callback.items.item_sets import Manifest
from aptbench_callback.items.tasks import ABILITIES, short_hash
from aptbench_callback.trajectories.files import Unreadable, find_files, read_runs
from aptbench_callback.trajectories.left_out import LeftOutText
from aptbench_callback.trajectories.successful_runs import UNKNOWN, Outcomes
from aptbench_callback.trajectories.text import clean, listed, shorten
from aptbench_callback.trajectories.trajectory import Trajectory, shows_error

_RECORD, _MANIFEST = "build.json", "tasks.yaml"
# The manifest is removed first and written last, so that half a build is no item set.
_ITEM_FILES = [_MANIFEST, *(name for t in TEMPLATES for name in (t.task.template, t.task.rows))]
_HEADER = "# Written by `aptbench build`. The next build into this folder replaces it.\n"
_NOTE = "These are not APTBench scores: the items were built from other trajectories."
_LONGEST_ACTION = 600  # characters kept of an action or a thought
_REASONS_SHOWN = 20
_FEW = 10


class BuildRecord(Stored):
    generator: str
    seed: int
    max_tokens: int
    limit: int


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


class Build:
    def __init__(
        self, paths: Sequence[Path], folder: Path, outcomes: Outcomes, settings: BuildSettings
    ) -> None:
        # A build replaces an earlier build, and nothing else.
        if (folder / _RECORD).is_file():
            BuildRecord.read(folder / _RECORD)
        elif folder.is_file():
            raise UsageError(f"--output-dir: {folder} is a file.")
        elif any(not file.name.startswith(".") for file in folder.glob("*")):
            raise UsageError(
                f"--output-dir: {folder} holds files that no build wrote. Name a new folder."
            )
        self._folder, self._outcomes, self._settings = folder, outcomes, settings
        not_runs = [*outcomes.files, *(folder / name for name in (_RECORD, *_ITEM_FILES))]
        self.reports = [FileReport(file, name) for file, name in find_files(paths, not_runs)]
        self._secrets, self._left_out_text = SecretFinder(), LeftOutText()
        self._report_of: dict[str, FileReport] = {}  # by the key of each run that is used

    def read(self, progress: OnProgress) -> list[Trajectory]:
        """The successful runs, redacted and shortened."""
        runs: list[Trajectory] = []
        # By name, so that the same copy of a repeated run is kept whatever order the files came in.
        for done, report in enumerate(sorted(self.reports, key=lambda r: r.name), start=1):
            runs += self._usable_runs(report)
            progress(done, len(self.reports))
        reasons = sum((report.left_out for report in self.reports), Counter[str]())
        self._log_runs(reasons)
        self._require_runs(reasons)
        return runs

    def write(self, built: Sequence[BuiltTask]) -> list[BuiltTask]:
        """Returns the tasks that have items."""
        reasons = sum((task.left_out for task in built), Counter[str]())
        left_out = f"Questions left out: {listed(reasons, _REASONS_SHOWN)}."
        if not (tasks := [task for task in built if task.rows]):
            none = "No step is a one-line call that worked."
            self._fail(f"The runs give no fair question. {left_out if reasons else none}")
        about = vars(self._settings) | {"generator": self._settings.generator.name}
        BuildRecord.model_validate(about).write(self._folder / _RECORD)
        for name in _ITEM_FILES:
            (self._folder / name).unlink(missing_ok=True)
        for task in tasks:
            self._write_task(task)
        manifest = Manifest(name="built", note=_NOTE, tasks=[own.template.task for own in tasks])
        content = {"format": manifest.format} | manifest.model_dump(exclude_defaults=True)
        text = _HEADER + yaml.safe_dump(content, sort_keys=False)
        write_atomically(self._folder / _MANIFEST, text)
        if reasons:
            logger.info(left_out)
        _log_gaps(tasks)
        return tasks

    def _write_task(self, built: BuiltTask) -> None:
        template = built.template
        shots = "".join(template.shot(shot.fields) for shot in built.shots)
        write_atomically(self._folder / template.task.template, shots + template.query)
        lines = (json.dumps(row.fields, ensure_ascii=False) + "\n" for row in built.rows)
        write_atomically(self._folder / template.task.rows, "".join(lines))
        for row in built.rows:
            self._report_of[row.run.key].items += 1
        for shot in built.shots:
            self._report_of[shot.run.key].shots += 1

    def _usable_runs(self, report: FileReport) -> Iterator[Trajectory]:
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
            run.source, run.id = clean(report.name), run.id or f"run {report.runs}"
            self._report_of[run.key] = report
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
        texts = self._secrets.redact(read)
        for (owner, name), text in zip((*places, *parts), texts, strict=True):
            setattr(owner, name, text)
        run.key = short_hash("\0".join(texts[1:]))
        run.cluster = short_hash(run.task_id or squash(run.task + run.instructions))
        if run.key in self._report_of:
            return "the run was read before"
        self._left_out_text.add(run.record, read)
        run.record = {}
        # An observation never fills a question, so a character for each token is enough to keep.
        kept = self._settings.max_tokens
        for step in run.steps:
            longest = kept if step.kind == "reply" else _LONGEST_ACTION
            step.action = "" if step.refused else shorten(step.action, longest)
            step.user = shorten(step.user, kept)
            step.thought = shorten(step.thought, _LONGEST_ACTION)
            step.observation = shorten(step.observation, kept)
            step.reasoning = ""  # a question shows only the thought
            if step.failed is None:
                step.failed = step.kind == "call" and shows_error(step.observation)
        run.changed_files, run.patch = changed_files(run), ""
        run.task = shorten(run.task, 2 * kept)
        if run.instructions:
            run.task += f"\nSystem: {shorten(run.instructions, _LONGEST_ACTION)}"
        return None

    def _fail(self, cause: str) -> NoReturn:
        has_items = (self._folder / _MANIFEST).is_file()
        kept = f" The earlier items in {self._folder} are kept." * has_items
        raise UsageError(f"No items were built. {cause}{kept}")

    def _require_runs(self, reasons: Counter[str]) -> None:
        why = listed(reasons, _REASONS_SHOWN)
        if not (read := sum(report.runs for report in self.reports)):
            self._fail(f"None of the files holds a trajectory that can be read: {why}.")
        if self._outcomes.files and not self._outcomes.matched:
            logger.warning("--outcomes names none of these runs, by id, file or folder.")
        if read == reasons[UNKNOWN]:
            self._fail(
                'No run is known to have succeeded, and "submitted" does not mean solved. '
                "Give --outcomes with a SWE-bench report or a list of ids, or --assume-successful."
            )
        if not self._report_of:
            self._fail(f"Every run was left out: {why}.")

    def _log_runs(self, reasons: Counter[str]) -> None:
        for reason, count in list(reasons.items())[:_REASONS_SHOWN]:
            own = [report for report in self.reports if reason in report.left_out]
            more = f" and {len(own) - 1:,} more" if len(own) > 1 else ""
            logger.warning(clean(f"Left out {count:,} in {own[0].file}{more}: {reason}."))
        if len(reasons) > _REASONS_SHOWN:
            logger.warning("More was left out for other reasons, which --json lists.")
        if shared := [id_ for id_, runs in self._outcomes.matched.items() if runs > 1]:
            logger.warning(
                f"{len(shared):,} ids in --outcomes, such as {shared[0]}, each stand for several "
                "runs. If those are separate tries, some may have failed: name each one's file."
            )
        if account := self._left_out_text.account():
            logger.info(account)
        if self._secrets.found:
            logger.info(f"Keys and tokens redacted: {self._secrets.found:,}.")


def _log_gaps(tasks: Sequence[BuiltTask]) -> None:
    if bare := [task.template.task.name for task in tasks if not task.shots]:
        logger.warning(
            f"No run could be spared to give shots to {', '.join(bare)}. "
            "Base models often misread a question without them."
        )
    if absent := sorted({*ABILITIES} - {task.template.ability for task in tasks}):
        logger.warning(f"These runs give no {' or '.join(absent)} items.")
    if small := [task.template.task.name for task in tasks if len(task.rows) < _FEW]:
        logger.warning(
            f"Fewer than {_FEW} items: {', '.join(small)}. Each task counts the same in a "
            "mean, so choose the others with `tasks`."
        )
    clusters = {row.run.cluster for task in tasks for row in task.rows}
    if len(clusters) < _FEW:
        logger.warning(
            f"Runs of different tasks behind these items: {len(clusters)}. "
            "Scores on so few say little about other tasks."
        )

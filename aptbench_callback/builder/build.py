"""A build, from files to a folder of items, with a log of what it left out and why."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import OnProgress, logger
from aptbench_callback.builder.item_folder import BuildRecord, ItemFolder
from aptbench_callback.builder.load_runs import FileReport, RunLoader
from aptbench_callback.builder.rows import BuildSettings, BuiltTask, build_tasks
from aptbench_callback.items.tasks import ABILITIES
from aptbench_callback.trajectories.files import find_files
from aptbench_callback.trajectories.outcomes import UNKNOWN, Outcomes
from aptbench_callback.trajectories.text import clean
from aptbench_callback.trajectories.trajectory import Trajectory

_REASONS_SHOWN = 20
_FEW = 10


class Build:
    def __init__(
        self, paths: Sequence[Path], folder: ItemFolder, outcomes: Outcomes, settings: BuildSettings
    ) -> None:
        folder.require_free()
        self._folder, self._outcomes, self._settings = folder, outcomes, settings
        files = find_files(paths, not_runs=[*folder.files, *outcomes.files])
        self.reports = [FileReport(file, name) for file, name in files]
        self._runs: list[Trajectory] = []
        self._report_of: dict[str, FileReport] = {}
        self._left_out: Counter[str] = Counter()  # questions, by reason
        self.tasks: list[BuiltTask] = []

    def read(self, progress: OnProgress) -> None:
        # An observation never fills a question, so a character for each token is enough to keep.
        loader = RunLoader(self._outcomes, longest_text=self._settings.max_tokens)
        # By name, so that the same copy of a repeated run is kept whatever order the files came in.
        for done, report in enumerate(sorted(self.reports, key=lambda r: r.name), start=1):
            for run in loader.runs(report):
                self._runs.append(run)
                self._report_of[run.key] = report
            progress(done, len(self.reports))
        self._log_runs()
        if account := loader.left_out_text.account():
            logger.info(account)
        if loader.secrets.found:
            logger.info(f"Keys and tokens redacted: {loader.secrets.found:,}.")
        self._require_runs()

    def make_items(self, progress: OnProgress) -> None:
        tasks = build_tasks(self._runs, self._settings, progress)
        self._left_out = sum((task.left_out for task in tasks), Counter[str]())
        self.tasks = [task for task in tasks if task.rows]
        for task in self.tasks:
            for row in task.rows:
                self._report_of[row.run.key].items += 1
            for shot in task.shots:
                self._report_of[shot.run.key].shots += 1

    def write(self) -> None:
        left_out = f"Questions left out: {_listed(self._left_out)}."
        if not self.tasks:
            none = "No step is a one-line call that worked."
            self._fail(f"The runs give no fair question. {left_out if self._left_out else none}")
        settings = self._settings
        record = BuildRecord(
            generator=settings.generator.name,
            seed=settings.seed,
            max_tokens=settings.max_tokens,
            limit=settings.limit,
        )
        self._folder.write(self.tasks, record)
        if self._left_out:
            logger.info(left_out)
        self._log_gaps()

    def _fail(self, cause: str) -> NoReturn:
        kept = f" The earlier items in {self._folder.path} are kept." * self._folder.holds_items()
        raise UsageError(f"No items were built. {cause}{kept}")

    def _require_runs(self) -> None:
        reasons = sum((report.left_out for report in self.reports), Counter[str]())
        if not (read := sum(report.runs for report in self.reports)):
            self._fail(
                f"None of the files holds a trajectory that can be read: {_listed(reasons)}."
            )
        if self._outcomes.files and not self._outcomes.matched:
            logger.warning("--outcomes names none of these runs, by id, file or folder.")
        if read == reasons[UNKNOWN]:
            self._fail(
                'No run is known to have succeeded, and "submitted" does not mean solved. '
                "Give --outcomes with a SWE-bench report or a list of ids, or --assume-successful."
            )
        if not self._runs:
            self._fail(f"Every run was left out: {_listed(reasons)}.")

    def _log_runs(self) -> None:
        by_reason: dict[str, list[FileReport]] = defaultdict(list)
        for report in self.reports:
            for reason in report.left_out:
                by_reason[reason].append(report)
        for reason, own in list(by_reason.items())[:_REASONS_SHOWN]:
            count = sum(report.left_out[reason] for report in own)
            more = f" and {len(own) - 1:,} more" if len(own) > 1 else ""
            logger.warning(clean(f"Left out {count:,} in {own[0].file}{more}: {reason}."))
        if len(by_reason) > _REASONS_SHOWN:
            logger.warning("More was left out for other reasons, which --json lists.")
        if shared := [id_ for id_, runs in self._outcomes.matched.items() if runs > 1]:
            logger.warning(
                f"{len(shared):,} ids in --outcomes, such as {shared[0]}, each stand for several "
                "runs. If those are separate tries, some may have failed: name each one's file."
            )

    def _log_gaps(self) -> None:
        if bare := [task.template.task.name for task in self.tasks if not task.shots]:
            logger.warning(
                f"No run could be spared to give shots to {', '.join(bare)}. "
                "Base models often misread a question without them."
            )
        if absent := sorted({*ABILITIES} - {task.template.ability for task in self.tasks}):
            logger.warning(f"These runs give no {' or '.join(absent)} items.")
        if small := [task.template.task.name for task in self.tasks if len(task.rows) < _FEW]:
            logger.warning(
                f"Fewer than {_FEW} items: {', '.join(small)}. Each task counts the same in a "
                "mean, so choose the others with `tasks`."
            )
        clusters = {row.run.cluster for task in self.tasks for row in task.rows}
        if len(clusters) < _FEW:
            logger.warning(
                f"Runs of different tasks behind these items: {len(clusters)}. "
                "Scores on so few say little about other tasks."
            )


def _listed(reasons: Counter[str]) -> str:
    commonest = reasons.most_common(_REASONS_SHOWN)
    return clean("; ".join(f"{reason} ({count:,})" for reason, count in commonest))

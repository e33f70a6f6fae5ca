"""A build, from files to a folder of items."""

from collections.abc import Callable, Sequence
from pathlib import Path

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.items.builder import summary as account
from aptbench_callback.items.builder.folder import BuildRecord, ItemFolder
from aptbench_callback.items.builder.intake import FileReport, Intake, find_files
from aptbench_callback.items.builder.tasks import BuiltTask, Recipe, build_tasks
from aptbench_callback.items.trajectories.outcomes import UNKNOWN, Outcomes
from aptbench_callback.items.trajectories.trajectory import Trajectory

Progress = Callable[[int, int], None]


class Build:
    def __init__(
        self, paths: Sequence[Path], folder: ItemFolder, outcomes: Outcomes, recipe: Recipe
    ) -> None:
        folder.require_free()
        self._folder, self._outcomes, self._recipe = folder, outcomes, recipe
        self.reports = find_files(paths, not_runs=[*folder.files, *outcomes.files])
        self._runs: list[Trajectory] = []
        self._report_of: dict[str, FileReport] = {}
        self.tasks: list[BuiltTask] = []

    def read(self, progress: Progress) -> None:
        # An observation never fills a question, so a character for each token is enough to keep.
        intake = Intake(self._outcomes, longest_text=self._recipe.max_tokens)
        # By name, so that the same copy of a repeated run is kept whatever order the files came in.
        for done, report in enumerate(sorted(self.reports, key=lambda r: r.name), start=1):
            for run in intake.runs(report):
                self._runs.append(run)
                self._report_of[run.key] = report
            progress(done, len(self.reports))
        account.log_runs(self.reports)
        if intake.secrets.found:
            logger.info(f"Keys and tokens redacted: {intake.secrets.found:,}.")
        if shared := [id_ for id_, runs in self._outcomes.matched.items() if runs > 1]:
            logger.warning(
                f"{len(shared):,} ids in --outcomes, such as {shared[0]}, each stand for several "
                "runs. If those are separate tries, some may have failed: name each one's file."
            )

    def require_runs(self) -> None:
        """That every run failed is a result. That none could be judged is a mistake."""
        if not (read := sum(report.runs for report in self.reports)):
            raise UsageError("None of the files holds a trajectory that can be read.")
        if self._outcomes.files and not self._outcomes.matched:
            unmatched = "--outcomes names none of these runs, by id, file or folder."
            if not self._runs and self._folder.holds_items():
                raise UsageError(f"{unmatched} The items in {self._folder.path} are kept.")
            logger.warning(unmatched)
        if read == sum(report.left_out[UNKNOWN] for report in self.reports):
            raise UsageError(
                'No run is known to have succeeded, and "submitted" does not mean solved. '
                "Give --outcomes with a SWE-bench report or a list of ids, or --assume-successful."
            )

    def ask(self, progress: Progress) -> None:
        self.tasks = build_tasks(self._runs, self._recipe, progress)
        for task in self.tasks:
            for row in task.rows:
                self._report_of[row.run.key].items += 1
            for shot in task.shots if task.rows else ():
                self._report_of[shot.run.key].shots += 1

    def write(self) -> None:
        recipe = self._recipe
        record = BuildRecord(
            generator=recipe.generator.name,
            seed=recipe.seed,
            max_tokens=recipe.max_tokens,
            limit=recipe.limit,
        )
        self._folder.write(self.tasks, record)
        account.log_tasks(self.tasks)

"""What each item asked, kept once a run so that people can read answers beside it."""

from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from aptbench_callback.base.files import Stored
from aptbench_callback.store.results import Evaluation, ItemRecord
from aptbench_callback.store.run_folder import RunFolder

_CHARACTERS = 1500


class Questions(Stored):
    by_task: dict[str, dict[int, str]] = Field(default_factory=dict)

    def of(self, record: ItemRecord) -> str:
        return self.by_task.get(record.task, {}).get(record.row, "")

    def title(self, record: ItemRecord) -> str:
        """An item with no answer is known by where it is from."""
        source = self.of(record).partition("\n")[0][:200] if record.gold is None else ""
        return source or f"{record.task}, row {record.row}"


def store_questions(
    run: RunFolder, fingerprint: str, questions: Callable[[], dict[str, dict[int, str]]]
) -> None:
    """Of one suite. Calls `questions` only if they are not stored yet."""
    if not (path := _file(run, fingerprint)).exists() and (found := questions()):
        by_task = {
            task: {row: shortened(text, _CHARACTERS) for row, text in rows.items()}
            for task, rows in found.items()
        }
        Questions(by_task=by_task).write(path)


def read_questions(run: RunFolder, evaluation: Evaluation) -> Questions:
    assert evaluation.method is not None
    questions = Questions()
    for path in (_file(run, fingerprint) for fingerprint in evaluation.method.suites.values()):
        if found := Questions.read_unless_damaged(path):
            questions.by_task |= found.by_task
    return questions


def shortened(text: str, limit: int) -> str:
    """Keeps more of the end, which is where a prompt asks its question."""
    if len(text) <= limit:
        return text
    start, end = text[: limit // 3], text[limit // 3 - limit :]
    return f"{start}\n[… {len(text) - limit:,} characters …]\n{end}"


def _file(run: RunFolder, fingerprint: str) -> Path:
    return run.path / "questions" / f"{fingerprint}.json"

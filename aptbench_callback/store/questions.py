"""What each item asked, kept once a run so that people can read answers beside it."""

from pathlib import Path

from pydantic import Field

from aptbench_callback.store.results import Evaluation, ItemRecord
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.versioned import Stored


class Questions(Stored):
    by_task: dict[str, dict[int, str]] = Field(default_factory=dict)

    def of(self, record: ItemRecord) -> str:
        return self.by_task.get(record.task, {}).get(record.row, "")


def questions_file(run: RunFolder, evaluation: Evaluation) -> Path:
    assert evaluation.method is not None
    return run.path / "questions" / f"{evaluation.method.fingerprint}.json"


def read_questions(run: RunFolder, evaluation: Evaluation) -> Questions:
    path = questions_file(run, evaluation)
    return (Questions.read_unless_damaged(path) if path.is_file() else None) or Questions()


def shortened(text: str, limit: int) -> str:
    """Keeps more of the end, which is where a prompt asks its question."""
    if len(text) <= limit:
        return text
    start, end = text[: limit // 3], text[limit // 3 - limit :]
    return f"{start}\n[… {len(text) - limit:,} characters …]\n{end}"

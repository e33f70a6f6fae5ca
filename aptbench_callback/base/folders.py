from pathlib import Path

from aptbench_callback.base.errors import UsageError


def files_under(path: Path) -> list[Path]:
    """The file itself, or a folder's files at any depth, in order and without hidden ones."""
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)
    ]
    if not files:
        raise UsageError(f"{path} holds no files.")
    return files

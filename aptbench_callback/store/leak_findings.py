"""The files of the leak check: what a launch looks for, and what each of its ranks has seen."""

import io
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import write_atomically
from aptbench_callback.store.run_folder import RunFolder

_FORMAT = 1


def probes_file(run: RunFolder, attempt: int) -> Path:
    return run.model_folder(attempt).with_name("leaks") / "probes.npz"


def findings_file(run: RunFolder, attempt: int, rank: int) -> Path:
    return probes_file(run, attempt).with_name(f"rank-{rank}.npz")


def write_arrays(path: Path, **arrays: Any) -> None:
    np.savez(content := io.BytesIO(), format=_FORMAT, **arrays)
    write_atomically(path, content.getvalue())


def read_arrays(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise UsageError(f"{path} is missing or damaged.") from error
    if arrays["format"] > _FORMAT:
        raise UsageError(f"{path} is in a newer format. Upgrade aptbench-callback.")
    return arrays

"""An earlier release, for benchmarks that run it beside today's code."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

FIRST = "a77fff5"


def released_environment(folder: Path, commit: str = FIRST) -> dict[str, str]:
    """Unpacks the release into `folder`. `python -P` imports it under the returned variables."""
    command = ["git", "archive", commit, "aptbench_callback", "configs", "items"]
    archive = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for data in ("configs", "items") if commit == FIRST else ():  # where its wheel has them
        (folder / data).rename(folder / "aptbench_callback" / data)
    return os.environ | {"PYTHONPATH": str(folder)}

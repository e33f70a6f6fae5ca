"""The runs that a command names, grouped into mixes."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aptbench_callback.base.errors import UsageError
from aptbench_callback.stats.curves import Curve
from aptbench_callback.store.run_folder import RunFolder


@dataclass(frozen=True)
class Mix:
    name: str
    seeds: list[Curve]


def open_mixes(arguments: Sequence[str]) -> list[Mix]:
    """Each argument is a run folder, or NAME=GLOB for the seeds of one mix."""
    groups: list[tuple[str | None, list[RunFolder]]] = []
    for argument in arguments:
        name, equals, pattern = argument.partition("=")
        if not (name and equals) or "/" in name or Path(argument).exists():
            groups.append((None, [RunFolder.open(Path(argument))]))
        elif (runs := dict(groups).get(name)) is None:
            groups.append((name, _matching(pattern)))
        else:
            runs += _matching(pattern)
    _refuse_repeats(groups)
    names = iter(run_names([runs[0] for name, runs in groups if name is None]))
    everyone = [run for _, runs in groups for run in runs]
    curves = iter(like_curves(everyone))
    return [Mix(name or next(names), [next(curves) for _ in runs]) for name, runs in groups]


def like_curves(runs: Sequence[RunFolder]) -> list[Curve]:
    """Where runs hold several series: the newest that all have, or else each one's newest."""
    scored = [[e for e in run.evaluations() if e.method] for run in runs]
    for run, evaluations in zip(runs, scored, strict=True):
        if not evaluations:
            raise UsageError(f"{run.path} holds no evaluation that was scored.")
    shared = set.intersection(*({e.method.fingerprint for e in own if e.method} for own in scored))
    like = next(
        (e for e in reversed(scored[0]) if e.method and e.method.fingerprint in shared), None
    )
    return [Curve.of(run, like) for run in runs]


def run_names(runs: Sequence[RunFolder]) -> list[str]:
    """Each folder's name, with as much of its path as tells it from the others."""
    paths = [Path(os.path.normpath(run.path)) for run in runs]
    paths = [path.parent if path.name == "aptbench" else path for path in paths]
    for depth in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            return names
    return []


def _matching(pattern: str) -> list[RunFolder]:
    path = Path(pattern).expanduser()
    if not pattern or path.exists():
        return [RunFolder.open(path)]
    folders = sorted(filter(Path.is_dir, map(Path, glob.glob(str(path)))))  # noqa: PTH207
    if not folders:
        raise UsageError(f"No folder matches {pattern}.")
    return [RunFolder.open(folder) for folder in folders]


def _refuse_repeats(groups: Sequence[tuple[str | None, list[RunFolder]]]) -> None:
    everyone = [run.path.resolve() for _, runs in groups for run in runs]
    for name, runs in groups:
        for run in runs if name else []:
            if everyone.count(run.path.resolve()) > 1:
                raise UsageError(f"{run.path} is named twice. Each seed must be a run of its own.")

"""The files that a run names and changes."""

import re

from aptbench_callback.audit.fairness import creates_file
from aptbench_callback.trajectories.trajectory import Trajectory, is_sound, writes_file

_PATH = re.compile(
    r"(?<![\w./:@-])(?:\.{0,2}/)?((?:[\w.-]+/)*[\w-]+(?:\.[\w-]+)*\.[A-Za-z]\w{0,4})\b"
)
_PATCHED = re.compile(r"(?m)^diff --git a/(\S+) b/\S+\n(?!new file)")
_WORKSPACE = re.compile(r"^(?:testbed|workspace|app|repo|[\w.-]+__[\w.-]+|[ab])/")


def paths_in(text: str) -> list[str]:
    """Without the sandbox's own folder, so that a file has one name."""
    found = _PATH.findall(text.replace("/./", "/"))
    return list(dict.fromkeys(_WORKSPACE.sub("", _WORKSPACE.sub("", path)) for path in found))


def same_file(first: str, second: str) -> bool:
    return f"/{first}".endswith(f"/{second}") or f"/{second}".endswith(f"/{first}")


def is_test(path: str) -> bool:
    return bool(re.search(r"(?i)(?<![a-z])(?:tests?|spec)(?![a-z])", path))


def changed_files(run: Trajectory) -> list[str]:
    """Those that were there before the run. Its patch knows best; else its edits name them."""
    if "diff --git " in run.patch:
        return [path for name in _PATCHED.findall(run.patch) for path in paths_in(name)]
    changed: list[str] = []
    named: list[str] = []
    created: list[str] = []
    for step in run.steps:
        paths = paths_in(" ".join(step.action.split("\n")[:2])[:300])
        if paths and is_sound(step) and writes_file(step.action):
            path = paths[-1] if "sed " in step.action[:100] else paths[0]
            if creates_file(step.action) and not any(same_file(path, n) for n in named):
                created.append(path)
            elif not any(same_file(path, other) for other in created + changed):
                changed.append(path)
        named += paths
    return changed

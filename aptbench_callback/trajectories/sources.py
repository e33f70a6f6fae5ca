"""The successful runs that the `trajectories` and `outcomes` settings name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import Stored, read_yaml, shipped
from aptbench_callback.items.download import fetch
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.trajectories.files import Unreadable, find_files, read_runs
from aptbench_callback.trajectories.left_out import LeftOutText
from aptbench_callback.trajectories.outcomes import FAILURES, UNKNOWN, Outcomes
from aptbench_callback.trajectories.trajectory import Trajectory
from aptbench_callback.trajectories.transcript import Transcript, transcribe

_REASONS_SHOWN = 4


class PinnedSet(BaseModel):
    repository: str
    commit: str
    folder: str
    outcomes: list[str] = []
    blob_ids: dict[str, str]  # by path within the folder


class _PinnedSets(Stored):
    sets: dict[str, PinnedSet]


@cache
def pinned_sets() -> dict[str, PinnedSet]:
    path = shipped("items") / "trajectory_sets.yaml"
    return _PinnedSets.parse(read_yaml(path), path).sets


def fetch_set(name: str) -> Path:
    """Downloads what the cache lacks, and returns the set's folder."""
    pinned = pinned_sets()[name]
    blob_ids = {f"{pinned.folder}/{file}": id_ for file, id_ in pinned.blob_ids.items()}
    advice = (
        f"trajectories={name}: cannot download the set ({{}}). On a machine with a network, run "
        f"`aptbench items fetch --items none --trajectories {name}`, copy the folder that it "
        "prints, and set trajectories to the copy's path."
    )
    if pinned.outcomes:
        advice += f" Set outcomes to the file in its {Path(pinned.outcomes[0]).parent} folder."
    return fetch(pinned.repository, pinned.commit, blob_ids, advice) / pinned.folder


def require_sources(sources: Sequence[str]) -> None:
    for source in sources:
        if source not in pinned_sets() and not Path(source).exists():
            several = " For several, repeat the flag or give a list." * ("," in source)
            raise UsageError(
                f"trajectories: {source} does not exist. Give files, folders, or a public "
                f"set: {', '.join(pinned_sets())}.{several}"
            )


@dataclass(frozen=True)
class Run:
    name: str  # its file and its id, for people
    key: str  # a hash of the transcript
    cluster: str  # shared by runs of one task
    transcript: Transcript


class SuccessfulRuns:
    """Reads one run at a time, and keeps only hashes of those before it."""

    def __init__(self, sources: Sequence[str], outcomes: Sequence[str] | None) -> None:
        reports = list(map(Path, outcomes or []))
        given = Outcomes(reports, assume_successful=False)
        self._files: list[tuple[Path, str, Outcomes]] = []
        require_sources(sources)
        for source in sources:
            if pinned := pinned_sets().get(source):
                folder = fetch_set(source)
                own = Outcomes([folder / name for name in pinned.outcomes], assume_successful=False)
                names = [name for name in pinned.blob_ids if name not in pinned.outcomes]
                self._files += [(folder / name, name, own) for name in names]
            else:
                self._files += [(*found, given) for found in find_files([Path(source)], reports)]
        self.used = 0
        self.left_out = Counter[str]()  # runs and unreadable records, by reason
        self.left_out_text = LeftOutText()  # of the runs that are used

    @property
    def has_problems(self) -> bool:
        """Whether anything was left out but the runs that failed."""
        return any(why not in FAILURES for why in self.left_out)

    def account(self) -> str:
        left_out = f" Left out: {describe(self.left_out)}." * bool(self.left_out)
        return f"{self.used:,} of {self.used + self.left_out.total():,} runs are used.{left_out}"

    def __iter__(self) -> Iterator[Run]:
        self.used, self.left_out, self.left_out_text = 0, Counter(), LeftOutText()
        seen: set[str] = set()
        clusters: dict[str, str] = {}
        for name, run in self._successful():
            transcript = transcribe(run)
            key = short_hash(repr(transcript))
            if not transcript.task:
                self.left_out["the run states no task"] += 1
            elif not transcript.agent_texts():
                self.left_out["the agent wrote nothing"] += 1
            elif key in seen:
                self.left_out["the run was read before"] += 1
            else:
                seen.add(key)
                self.used += 1
                self.left_out_text.add(run.record, transcript.texts())
                yield Run(name, key, _cluster(run, clusters), transcript)
        if not self.used:
            advice = " List the successful runs in a file, and set outcomes to it."
            raise UsageError(
                "trajectories: there is no successful run to score. Left out: "
                f"{describe(self.left_out)}.{advice * (UNKNOWN in self.left_out)}"
            )

    def _successful(self) -> Iterator[tuple[str, Trajectory]]:
        for file, name, outcomes in self._files:
            for number, run in enumerate(read_runs(file), start=1):
                if isinstance(run, Unreadable):
                    self.left_out[f"{name}: {run.cause}"] += 1
                elif objection := outcomes.objection(run, file):
                    self.left_out[objection] += 1
                else:
                    yield f"{name}, run {number}", run


def describe(reasons: Counter[str]) -> str:
    shown = [f"{count:,} ({reason})" for reason, count in reasons.most_common(_REASONS_SHOWN)]
    others = sum(count for _, count in reasons.most_common()[_REASONS_SHOWN:])
    return ", ".join(shown + [f"{others:,} more"] * bool(others))


def _cluster(run: Trajectory, clusters: dict[str, str]) -> str:
    """Runs are of one task if they share its id or its text."""
    names = [short_hash(" ".join((run.task + run.instructions).split()))]
    if run.task_id:
        names.insert(0, short_hash(run.task_id))
    cluster = next((clusters[name] for name in names if name in clusters), names[0])
    for name in names:
        clusters.setdefault(name, cluster)
    return cluster

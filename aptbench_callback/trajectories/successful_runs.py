"""Which runs succeeded, of those that the `trajectories` and `outcomes` settings name."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from pydantic import BaseModel

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import Stored, read_text, read_yaml, shipped
from aptbench_callback.items.download import fetch
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.trajectories import common, files
from aptbench_callback.trajectories.left_out import LeftOutText
from aptbench_callback.trajectories.text import listed
from aptbench_callback.trajectories.trajectory import Trajectory, Transcript, transcribe

UNKNOWN = "the outcome is unknown"
_FAILURES = _LISTED_FAILURE, _RECORDED_FAILURE, _NOT_LISTED = (
    "--outcomes says that the run failed",
    "the file says that the run failed",
    "--outcomes does not list the run",
)
_SUFFIXES = re.compile(r"(\.(json|jsonl|ndjson|parquet|traj|trajectory|cont-\d+))+$", re.IGNORECASE)
_TRIED_LISTS = ("error_ids", "empty_patch_ids", "completed_ids", "submitted_ids")
_FAILED = r"(?:un|not[ _])(?:re)?solved|fail(?:ed|ures?)|errors?|incomplete|time(?:d[ _])?outs?"
_VERDICT = re.compile(rf"true|false|resolved|yes|no|[01](?:\.0)?|{_FAILED}", re.IGNORECASE)
# No id has these, and every JSON report does, whatever is written around it.
_JSON_SIGNS = re.compile(r"""^\s*(?:[\[\]{}]|```)|["']\s*:|[\[{]\s*(?:["']|$)""")
_FAILED_HEADING = re.compile(rf"(?i)[\W_]*(?:{_FAILED})(?:_(?:ids|runs|instances))?(?:[\s:].*|\W*)")
_FORMS = "Give a SWE-bench report, or the ids of the successful runs, one to a line."
_REASONS_SHOWN = 4


class Outcomes:
    def __init__(self, paths: Sequence[Path], assume_successful: bool) -> None:
        self._assume = assume_successful
        self._verdicts: dict[str, bool] = {}
        self._lists_successes = False
        self.files, self.matched = paths, Counter[str]()  # runs, by id
        for path in paths:
            if (verdicts := _verdicts(_content(path))) is None:
                raise UsageError(f"--outcomes: {path} names no resolved runs. {_FORMS}")
            self._lists_successes |= all(verdicts.values())
            for id_, success in verdicts.items():
                name = id_.strip().casefold()
                self._verdicts[name] = success and self._verdicts.get(name, True)

    def objection(self, run: Trajectory, file: Path) -> str | None:
        """Why the run cannot give items, if it cannot."""
        names = (name.casefold() for name in _names(run, file.absolute()))
        if listed := next((name for name in names if name in self._verdicts), None):
            self.matched[listed] += 1
            if not self._verdicts[listed]:
                return _LISTED_FAILURE
        if run.success is False:  # even if it is listed: that may be another try at its task
            return _RECORDED_FAILURE
        if listed or run.success:
            return None
        if self._lists_successes:
            return _NOT_LISTED
        return None if self._assume else UNKNOWN


def _content(path: Path) -> Any:
    if files.is_parquet(path):
        return list(files.parquet_rows(path, ["instance_id", "resolved"])) or [{}]
    text = read_text(path, limit_mib=256)
    if not text.strip():
        raise UsageError(f"--outcomes: {path} is empty. {_FORMS}")
    try:
        return _json(text.strip()) if text.lstrip()[0] in "[{" else _listed_ids(text, path)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"--outcomes: {path} is not JSON ({error}). {_FORMS}") from error


def _json(text: str) -> Any:
    """One value, or a list of the records of JSON Lines."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if all(line.startswith("{") and '"instance_id"' in line for line in lines):
        return [json.loads(line) for line in lines]
    return json.loads(text)


def _listed_ids(text: str, path: Path) -> list[str]:
    """Every id counts as a success, so nothing that may list failures passes for such a list."""
    rows: dict[int, list[str]] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        is_comment = line.lstrip().startswith("#")
        if _JSON_SIGNS.search(line) and not is_comment:
            raise UsageError(
                f"--outcomes: {path} looks like JSON at line {number}, but is not JSON. "
                "Remove any comment, title or code fence around it."
            )
        if _FAILED_HEADING.fullmatch(line):
            raise UsageError(f"--outcomes: {path}, line {number} lists failed runs. {_FORMS}")
        if rows and line.rstrip().endswith(":") and not is_comment:
            raise UsageError(f"--outcomes: {path}, line {number} starts a second list. {_FORMS}")
        cells = [cell for part in re.split(r"[,;\t]", line) if (cell := part.strip("\"' "))]
        if cells and not is_comment:
            rows[number] = cells
    # A second column may say that the run failed, which must not pass for a success.
    for number, cells in rows.items():
        if len(cells) > 1 and (len(rows) > 1 or _VERDICT.fullmatch(cells[1])):
            raise UsageError(f"--outcomes: {path}, line {number} has several columns. {_FORMS}")
    return [cell for cells in rows.values() for cell in cells]


def _are_ids(content: Any) -> TypeGuard[list[str | int]]:
    return isinstance(content, list) and all(isinstance(id_, str | int) for id_ in content)


def _verdicts(content: Any) -> dict[str, bool] | None:
    """Of ids, SWE-bench's summary of a run, a leaderboard's results, or reports of instances."""
    if _are_ids(content):
        return dict.fromkeys(map(str, content), True)
    if isinstance(content, list):
        failed_last = sorted(content, key=lambda record: _resolved(record) is not True)
        content = {common.text(common.within(r, "instance_id")): r for r in failed_last}
    if "" in content or isinstance(content.get("resolved"), bool):  # it names no instance
        return None
    if _are_ids(resolved := content.get("resolved_ids", content.get("resolved"))):
        # The last word counts, so a run that is both resolved and unresolved has failed.
        lists = [(content.get(name), False) for name in _TRIED_LISTS]
        lists += [(resolved, True), (content.get("unresolved_ids"), False)]
        return {str(id_): verdict for ids, verdict in lists if _are_ids(ids) for id_ in ids}
    verdicts: dict[str, Any] = {
        k: _resolved(v) if isinstance(v, dict) else v for k, v in content.items()
    }
    return verdicts if verdicts and all(isinstance(v, bool) for v in verdicts.values()) else None


def _resolved(record: Any) -> Any:
    value = common.within(record, "resolved")
    return bool(value) if value in (0, 1) else value


def _names(run: Trajectory, file: Path) -> list[str]:
    """Most specific first. Harbor keeps a run in TRIAL/agent/."""
    folder = file.parent.parent if file.parent.name == "agent" else file.parent
    return [n for n in (run.id, file.name, _SUFFIXES.sub("", file.name), folder.name) if n]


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


class Run(NamedTuple):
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
                found = files.find_files([Path(source)], reports)
                self._files += [(file, name, given) for file, name in found]
        self.used = 0
        self.task_ids: dict[str, str] = {}  # by each used run's name; empty where it states none
        self.left_out = Counter[str]()  # runs and unreadable records, by reason
        self.left_out_text = LeftOutText()  # of the runs that are used

    @property
    def has_problems(self) -> bool:
        """Whether anything was left out but the runs that failed."""
        return any(why not in _FAILURES for why in self.left_out)

    def account(self) -> str:
        left_out = f" Left out: {listed(self.left_out, _REASONS_SHOWN)}." * bool(self.left_out)
        return f"{self.used:,} of {self.used + self.left_out.total():,} runs are used.{left_out}"

    def __iter__(self) -> Iterator[Run]:
        self.used, self.left_out, self.left_out_text = 0, Counter(), LeftOutText()
        seen: set[str] = set()
        clusters: dict[str, str] = {}
        for file, name, outcomes in self._files:
            for number, run in enumerate(files.read_runs(file), start=1):
                if isinstance(run, files.Unreadable):
                    self.left_out[f"{name}: {run.cause}"] += 1
                elif objection := outcomes.objection(run, file):
                    self.left_out[objection] += 1
                elif not (transcript := transcribe(run)).task:
                    self.left_out["the run states no task"] += 1
                elif not transcript.agent_texts():
                    self.left_out["the agent wrote nothing"] += 1
                elif (key := short_hash(repr(transcript))) in seen:
                    self.left_out["the run was read before"] += 1
                else:
                    seen.add(key)
                    self.used += 1
                    self.left_out_text.add(run.record, transcript.texts())
                    self.task_ids[own := f"{name}, run {number}"] = run.task_id or run.id
                    yield Run(own, key, _cluster(run, clusters), transcript)
        if not self.used:
            advice = " List the successful runs in a file, and set outcomes to it."
            raise UsageError(
                "trajectories: there is no successful run to score. Left out: "
                f"{listed(self.left_out, _REASONS_SHOWN)}.{advice * (UNKNOWN in self.left_out)}"
            )


def _cluster(run: Trajectory, clusters: dict[str, str]) -> str:
    """Runs are of one task if they share its id or its text."""
    names = [short_hash(" ".join((run.task + run.instructions).split()))]
    if run.task_id:
        names.insert(0, short_hash(run.task_id))
    cluster = next((clusters[name] for name in names if name in clusters), names[0])
    for name in names:
        clusters.setdefault(name, cluster)
    return cluster

"""Finds the tasks that the `items` and `tasks` settings name."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from pydantic import ConfigDict, Field

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import Stored, read_yaml, shipped
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import OFFICIAL_ITEMS
from aptbench_callback.items.download import cache_folder, fetch, has_blob_id
from aptbench_callback.items.tasks import Item, Task, Template, read_rows, read_template


class Manifest(Stored):
    model_config = ConfigDict(extra="forbid")

    name: str = "custom"
    note: str | None = None
    tasks: list[Task] = Field(min_length=1)


class OfficialManifest(Manifest):
    repository: str
    commit: str
    rouge_tokenizer: str
    renamed: dict[str, str]
    invalid_percent: dict[str, float]  # by task, according to an outside audit
    blob_ids: dict[str, str]


class _LaterTasks(Manifest):
    repository: str
    commit: str
    blob_ids: dict[str, str]


@dataclass(frozen=True)
class ItemSet:
    manifest: Manifest  # every task that the aggregates are defined over, present or not
    root: Path
    tasks: list[Task]  # the chosen ones

    def template(self, task: Task) -> Template:
        return read_template(task, self.path(task.template))

    def rows(self, task: Task) -> list[Item]:
        return read_rows(task, self.path(task.rows))

    def path(self, name: str) -> Path:
        if isinstance(self.manifest, OfficialManifest) and not (self.root / name).exists():
            name = self.manifest.renamed.get(name, name)
        return self.root / name

    @property
    def rouge_tokenizer(self) -> Path | None:
        if not isinstance(self.manifest, OfficialManifest):
            return None
        path = self.path(self.manifest.rouge_tokenizer)
        return path if path.is_file() else None

    def is_whole_release(self) -> bool:
        paper = official_manifest()
        return (
            isinstance(self.manifest, OfficialManifest)
            and all(task in self.tasks for task in paper.tasks)
            and all(has_blob_id(self.path(name), id_) for name, id_ in paper.blob_ids.items())
        )


@cache
def official_manifest(items: str = "official") -> OfficialManifest:
    path = shipped("items") / "official.yaml"
    paper = OfficialManifest.parse(read_yaml(path), path)
    if items == "official":
        return paper
    more = {"tasks": paper.tasks + _later().tasks, "blob_ids": paper.blob_ids | _later().blob_ids}
    return paper.model_copy(update=more)


@cache
def _later() -> _LaterTasks:
    path = shipped("items") / "later.yaml"
    return _LaterTasks.parse(read_yaml(path), path)


def open_items(items: str, patterns: Sequence[str] | None) -> ItemSet:
    """Downloads what `official` lacks. Never falls back to other items."""
    if items in OFFICIAL_ITEMS:
        return _open_official(items, patterns)
    if items == "none":
        return ItemSet(Manifest.model_construct(name=items, tasks=[]), Path(), [])
    root = shipped("items") / "builtin" if items == "builtin" else Path(items)
    if not root.is_dir():
        raise UsageError(f"items: {root} is not a folder. Use official, builtin, or a folder.")
    if not (path := root / "tasks.yaml").is_file():
        return _open_checkout(root, patterns)
    manifest = Manifest.parse(read_yaml(path), path)
    names = [task.name for task in manifest.tasks]
    if wrong := [n for n in names if names.count(n) > 1 or "/" not in n or ":" in n]:
        raise UsageError(f"{path}: {wrong[0]!r} must be a unique name of the form group/task.")
    return ItemSet(manifest, root, select(manifest.tasks, patterns))


def select(tasks: Sequence[Task], patterns: Sequence[str] | None) -> list[Task]:
    for pattern in patterns or []:
        if not any(_matches(task, pattern) for task in tasks):
            raise UsageError(
                f"tasks: {pattern!r} matches no task, ability or domain in these items. "
                f"They hold: {', '.join(task.name for task in tasks)}."
            )
    return [task for task in tasks if not patterns or any(_matches(task, p) for p in patterns)]


def _matches(task: Task, pattern: str) -> bool:
    names = [task.name, task.name.partition("/")[0], task.ability or "", task.domain]
    if not task.long:
        names.append(f"{task.domain}_short")
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in names)


def _open_official(items: str, patterns: Sequence[str] | None) -> ItemSet:
    manifest = official_manifest(items)
    tasks = select(manifest.tasks, patterns)
    names = [name for task in tasks for name in (task.template, task.rows)]
    if any(task.has_rouge for task in tasks):
        names.append(manifest.rouge_tokenizer)
    # A folder of its own, so that a copy of the paper's never gains tasks.
    root = cache_folder((manifest if items == "official" else _later()).commit)
    for release in (official_manifest(), _later()):
        advice = (
            f"items={items}: cannot download APTBench ({{}}). On a machine with a network, run "
            f"`aptbench items fetch --items {items}`, copy the folder that it prints, and set "
            f"items to the copy's path. A git checkout of github.com/{release.repository} at "
            f"{release.commit[:12]} works too."
        )
        blob_ids = {name: release.blob_ids[name] for name in names if name in release.blob_ids}
        fetch(release.repository, release.commit, blob_ids, advice, root)
    return ItemSet(manifest, root, tasks)


def _open_checkout(root: Path, patterns: Sequence[str] | None) -> ItemSet:
    has_later = any((root / task.rows).is_file() for task in _later().tasks)
    manifest = official_manifest("official-24" if has_later else "official")
    path = ItemSet(manifest, root, []).path
    present = [task for task in manifest.tasks if path(task.rows).is_file()]
    if not present:
        raise UsageError(
            f"items: {root} holds no tasks.yaml, and no data/<dataset>/<task>/input_data.jsonl "
            "as an APTBench checkout does."
        )
    wanted = select(manifest.tasks, patterns)
    tasks = [task for task in wanted if task in present]
    if absent := ", ".join(task.name for task in wanted if task not in tasks):
        if not tasks:
            raise UsageError(f"tasks: the checkout in {root} has no rows for {absent}.")
        logger.info(f"This checkout has no rows for {absent}.")
    names = [name for task in tasks for name in (task.template, task.rows)]
    if edited := [n for n in names if not has_blob_id(path(n), manifest.blob_ids[n])]:
        note = f"These are not APTBench scores: {edited[0]} differs from the pinned release."
        logger.warning(note)
        manifest = manifest.model_copy(update={"name": "edited", "note": note})
    return ItemSet(manifest, root, tasks)

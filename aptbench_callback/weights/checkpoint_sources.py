"""Where checkpoints lie: on a disk, at an fsspec URL, or in a hub model's revisions."""

import os
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, NamedTuple, Self
from urllib.parse import quote, unquote

import fsspec
from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from aptbench_callback.base.errors import UsageError, describe, first_line

_RETRY_AFTER_S = (1, 2, 4, 8, 16)
# What the stores' listings call the things that change when a file is written again.
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime")
_CREDENTIAL_IN_URL = re.compile(r"(?<=://)[^/\s:]*:\S*@|(?<=https://)[^/\s]*@|\?\S*=[^\s'\"]*")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
_SECRET_VARIABLE = re.compile(r"KEY|SECRET|TOKEN|PASSWORD")


class Stamp(NamedTuple):
    """Changes when a file is written again. Hashing large weights would take minutes."""

    size: int
    version: int | str  # on a disk, the date in nanoseconds


@dataclass(frozen=True)
class Location(ABC):
    """A file or folder. Each kind of source is a subclass, which raises OSError if it fails."""

    path: PurePosixPath
    poll_s: ClassVar[float]  # how often to look for news
    quiet_s: ClassVar[float]  # how long a checkpoint must stand still to be taken as whole

    @abstractmethod
    def list(self) -> dict[str, Stamp | None]:
        """By name, with None for a folder. A file lists itself, under an empty name."""

    @abstractmethod
    def fetch(self, target: Path) -> None: ...

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.parent)

    @property
    def local(self) -> Path | None:
        return Path(self.path) if isinstance(self, Disk) else None

    def entries(self) -> dict[str, Stamp | None]:
        """In order. What is not there is empty."""
        with suppress(FileNotFoundError):
            return dict(sorted(self.list().items()))
        return {}

    def read_bytes(self) -> bytes:
        if self.local:
            return self.local.read_bytes()
        with TemporaryDirectory() as scratch:
            self.fetch(Path(scratch, "file"))
            return Path(scratch, "file").read_bytes()


class Disk(Location):
    poll_s, quiet_s = 2.0, 1.0

    def __str__(self) -> str:
        return str(self.path)

    def list(self) -> dict[str, Stamp | None]:
        if (path := Path(self.path)).is_file():
            return {"": stamp_of(path)}
        found = {}
        with suppress(NotADirectoryError, PermissionError):  # such as lost+found
            for child in path.iterdir():
                with suppress(OSError):  # deleted meanwhile, or a link to nothing
                    found[child.name] = None if child.is_dir() else stamp_of(child)
        return found

    def fetch(self, target: Path) -> None:
        shutil.copyfile(self.path, target)


@dataclass(frozen=True)
class Bucket(Location):
    """Or any other file system of fsspec's."""

    files: Any
    prefix: str
    poll_s, quiet_s = 10.0, 10.0

    def __str__(self) -> str:
        return f"{self.prefix}{self.path}"

    def list(self) -> dict[str, Stamp | None]:
        found: dict[str, Stamp | None] = {}
        # Not `find`, which takes a folder that it fails to list for an empty one.
        for entry in _retried(self.files.ls, str(self.path), detail=True):
            name = entry["name"].strip("/").removeprefix(str(self.path).strip("/")).strip("/")
            if entry["type"] != "directory" and not entry["name"].endswith("/"):
                version = " ".join(str(entry[key]) for key in _VERSION_FIELDS if key in entry)
                found[name] = Stamp(entry["size"], version)
            elif name:
                found[name] = None
        return found

    def fetch(self, target: Path) -> None:
        _retried(self.files.get_file, str(self.path), str(target))


@dataclass(frozen=True)
class Hub(Location):
    """Each branch and tag of a model is a folder."""

    model: str
    poll_s, quiet_s = 300.0, 0.0  # requests are rationed, and a commit appears all at once

    def __str__(self) -> str:
        return f"hf://{self.model}@{self.path}" if self.path.parts else f"hf://{self.model}"

    def list(self) -> dict[str, Stamp | None]:
        if not self.path.parts:
            refs = _retried(HfApi().list_repo_refs, self.model)
            return {quote(ref.name, safe=""): None for ref in (*refs.branches, *refs.tags)}
        revision = unquote(self.path.parts[0])
        commit = _retried(HfApi().model_info, self.model, revision=revision, files_metadata=True)
        files = (file for file in commit.siblings or [] if "/" not in file.rfilename)
        return {file.rfilename: Stamp(file.size or 0, commit.sha or "") for file in files}

    def fetch(self, target: Path) -> None:
        with TemporaryDirectory(dir=target.parent) as scratch:  # the hub's cache has no bound
            options = {"revision": unquote(self.path.parts[0]), "local_dir": scratch}
            Path(_retried(HfApi().hf_hub_download, self.model, self.name, **options)).rename(target)


def open_location(given: Location | Path | str, revision: str | None = None) -> Location:
    """With `revision`, `given` names a hub model."""
    if isinstance(given, Location):
        return given
    text = str(given).removeprefix("file://")
    if "://" in text and _CREDENTIAL_IN_URL.search(text):
        raise UsageError(
            "The URL holds a password or a query, which would be logged and stored with the "
            "results. Leave it out, and give credentials in the environment."
        )
    if revision or text.startswith("hf://"):
        model, _, named = text.removeprefix("hf://").rstrip("/").partition("@")
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
            raise UsageError(f"{text} is no hub model, such as ORG/MODEL, so it has no revisions.")
        return Hub(PurePosixPath(quote(revision or unquote(named), safe="")), model)
    if "://" not in text:
        return Disk(PurePosixPath(Path(text).expanduser().absolute()))
    try:
        files, path = fsspec.url_to_fs(text, use_listings_cache=False)  # or new saves stay hidden
    except (ImportError, ValueError, OSError) as error:
        remedy = " Run `pip install 'aptbench-callback[s3]'`." * text.startswith("s3")
        raise UsageError(f"Cannot open {text}: {_without_credentials(error)}.{remedy}") from None
    prefix = text.rstrip("/").removesuffix(path.rstrip("/"))
    return Bucket(PurePosixPath(path), files, prefix)


def locate(model: str, *, weights: bool) -> Path:
    """The folder of a checkpoint, or of a hub model, which is downloaded."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise UsageError(f"{model} is not a folder.")
        try:
            patterns = _SMALL_FILES + ["*.safetensors"] * weights
            folder = Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # the hub's client raises many kinds
            raise UsageError(
                f"{model} is no folder, and could not be had from the hub: {first_line(error)}"
            ) from error
    return folder.absolute()


def stamp_of(file: Path) -> Stamp:
    stat = file.stat()
    return Stamp(stat.st_size, stat.st_mtime_ns)


def _retried(request: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Rides out throttling and cut transfers. The drivers' errors may quote a credential."""
    waits = list(_RETRY_AFTER_S)
    while True:
        try:
            return request(*arguments, **options)
        except (FileNotFoundError, RepositoryNotFoundError, RevisionNotFoundError) as error:
            raise FileNotFoundError(_without_credentials(error)) from None
        except Exception as error:  # each driver has kinds of its own
            if not waits or isinstance(error, PermissionError):
                raise OSError(_without_credentials(error)) from None
        time.sleep(waits.pop(0))


def _without_credentials(error: Exception) -> str:
    text = _CREDENTIAL_IN_URL.sub("", describe(error))
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= 8:
            text = text.replace(value.strip(), f"${name}")
    return text

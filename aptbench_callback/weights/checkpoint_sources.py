"""Where checkpoints lie: on a disk, at an fsspec URL, or in a hub model's revisions."""

import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import quote, unquote

import fsspec
from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from aptbench_callback.base.errors import UsageError, describe

Answer = TypeVar("Answer")
_RETRY_AFTER_S = (1, 2, 4, 8, 16)
# What the stores' listings call the things that change when a file is written again.
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime")
_CREDENTIAL_IN_URL = re.compile(r"(?<=://)[^/\s:]*:\S*@|(?<=https://)[^/\s]*@|\?\S*=[^\s'\"]*")
_SECRET_VARIABLE = re.compile(r"KEY|SECRET|TOKEN|PASSWORD")


class Stamp(NamedTuple):
    """Changes when a file is written again. Hashing large weights would take minutes."""

    size: int
    version: int | str  # on a disk, the date in nanoseconds


class Source(Protocol):
    """Each call raises OSError if it fails, and FileNotFoundError if nothing is at that path."""

    poll_s: float  # how often to look for news
    quiet_s: float  # how long a checkpoint must stand still to be taken as whole

    def address(self, path: PurePosixPath) -> str: ...

    def list(self, path: PurePosixPath) -> dict[str, Stamp | None]:
        """By name, with None for a folder. A file lists itself, under an empty name."""

    def fetch(self, path: PurePosixPath, target: Path) -> None: ...


@dataclass(frozen=True)
class Location:
    """A file or folder of a source."""

    source: Source
    path: PurePosixPath

    def __str__(self) -> str:
        return self.source.address(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.source, self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "Location":
        return Location(self.source, self.path.parent)

    @property
    def local(self) -> Path | None:
        return Path(self.path) if self.source is DISK else None

    def entries(self) -> dict[str, Stamp | None]:
        """In order. What is not there is empty."""
        with suppress(FileNotFoundError):
            return dict(sorted(self.source.list(self.path).items()))
        return {}

    def fetch(self, target: Path) -> None:
        self.source.fetch(self.path, target)

    def read_bytes(self) -> bytes:
        if self.local:
            return self.local.read_bytes()
        with TemporaryDirectory() as scratch:
            self.fetch(Path(scratch, "file"))
            return Path(scratch, "file").read_bytes()


class Disk:
    poll_s, quiet_s = 2.0, 1.0

    def address(self, path: PurePosixPath) -> str:
        return str(path)

    def list(self, path: PurePosixPath) -> dict[str, Stamp | None]:
        if Path(path).is_file():
            return {"": stamp_of(Path(path))}
        found = {}
        with suppress(NotADirectoryError, PermissionError):  # such as lost+found
            for child in Path(path).iterdir():
                with suppress(OSError):  # deleted meanwhile, or a link to nothing
                    found[child.name] = None if child.is_dir() else stamp_of(child)
        return found

    def fetch(self, path: PurePosixPath, target: Path) -> None:
        shutil.copyfile(path, target)


class Bucket:
    """Or any other file system of fsspec's."""

    poll_s, quiet_s = 10.0, 10.0

    def __init__(self, files: Any, prefix: str) -> None:
        self._files, self._prefix = files, prefix

    def address(self, path: PurePosixPath) -> str:
        return f"{self._prefix}{path}"

    def list(self, path: PurePosixPath) -> dict[str, Stamp | None]:
        found: dict[str, Stamp | None] = {}
        # Not `find`, which takes a folder that it fails to list for an empty one.
        for entry in _retried(lambda: self._files.ls(str(path), detail=True)):
            name = entry["name"].strip("/").removeprefix(str(path).strip("/")).strip("/")
            if entry["type"] != "directory" and not entry["name"].endswith("/"):
                version = " ".join(str(entry[key]) for key in _VERSION_FIELDS if key in entry)
                found[name] = Stamp(entry["size"], version)
            elif name:
                found[name] = None
        return found

    def fetch(self, path: PurePosixPath, target: Path) -> None:
        _retried(lambda: self._files.get_file(str(path), str(target)))


class Hub:
    """Each branch and tag of a model is a folder."""

    poll_s, quiet_s = 300.0, 0.0  # requests are rationed, and a commit appears all at once

    def __init__(self, model: str) -> None:
        self._model, self._api = model, HfApi()

    def address(self, path: PurePosixPath) -> str:
        return f"hf://{self._model}@{path}" if path.parts else f"hf://{self._model}"

    def list(self, path: PurePosixPath) -> dict[str, Stamp | None]:
        if not path.parts:
            refs = _retried(lambda: self._api.list_repo_refs(self._model))
            return {quote(ref.name, safe=""): None for ref in (*refs.branches, *refs.tags)}
        revision = unquote(path.parts[0])
        commit = _retried(
            lambda: self._api.model_info(self._model, revision=revision, files_metadata=True)
        )
        files = (file for file in commit.siblings or [] if "/" not in file.rfilename)
        return {file.rfilename: Stamp(file.size or 0, commit.sha or "") for file in files}

    def fetch(self, path: PurePosixPath, target: Path) -> None:
        with TemporaryDirectory(dir=target.parent) as scratch:  # the hub's cache has no bound
            options: dict[str, Any] = {"revision": unquote(path.parts[0]), "local_dir": scratch}
            file = _retried(lambda: self._api.hf_hub_download(self._model, path.name, **options))
            Path(file).rename(target)


DISK = Disk()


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
        return Location(Hub(model), PurePosixPath(quote(revision or unquote(named), safe="")))
    if "://" not in text:
        return Location(DISK, PurePosixPath(Path(text).expanduser().absolute()))
    try:
        files, path = fsspec.url_to_fs(text, use_listings_cache=False)  # or new saves stay hidden
    except (ImportError, ValueError, OSError) as error:
        remedy = " Run `pip install 'aptbench-callback[s3]'`." * text.startswith("s3")
        raise UsageError(f"Cannot open {text}: {_without_credentials(error)}.{remedy}") from None
    prefix = text.rstrip("/").removesuffix(path.rstrip("/"))
    return Location(Bucket(files, prefix), PurePosixPath(path))


def stamp_of(file: Path) -> Stamp:
    stat = file.stat()
    return Stamp(stat.st_size, stat.st_mtime_ns)


def _retried(request: Callable[[], Answer]) -> Answer:
    """Rides out throttling and cut transfers. The drivers' errors may quote a credential."""
    waits = list(_RETRY_AFTER_S)
    while True:
        try:
            return request()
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

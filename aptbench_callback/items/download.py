"""Fetches pinned files into a cache that jobs and ranks may share."""

import codecs
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import httpx
import platformdirs
from filelock import FileLock
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from aptbench_callback.base.errors import UsageError

_TRIES = 3
_LINES_SHOWN = 8
_TIMEOUT = httpx.Timeout(30, connect=10)


class UnreachableError(UsageError):
    pass


def cache_folder(commit: str) -> Path:
    root = os.environ.get("APTBENCH_CACHE") or platformdirs.user_cache_dir("aptbench")
    return Path(root).expanduser() / commit


def has_blob_id(path: Path, blob_id: str) -> bool:
    if not path.is_file():
        return False
    content = path.read_bytes()
    if _blob_id(content) == blob_id:
        return True
    # Copies change line ends, and some of the pinned files have CRLF themselves.
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return _blob_id(content) == blob_id or _blob_id(content.replace(b"\n", b"\r\n")) == blob_id


def _blob_id(content: bytes) -> str:
    header = f"blob {len(content)}\0".encode()
    return hashlib.sha1(header + content, usedforsecurity=False).hexdigest()


def fetch(repository: str, commit: str, blob_ids: Mapping[str, str], advice: str) -> Path:
    """Returns a folder that holds these files. If it cannot, the cause goes in `advice` at {}."""
    folder = cache_folder(commit)
    source = os.environ.get("APTBENCH_ITEMS_URL") or (
        f"https://raw.githubusercontent.com/{repository}/{commit}"
    )
    try:
        missing = {
            name: id_ for name, id_ in blob_ids.items() if not has_blob_id(folder / name, id_)
        }
        if missing:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):
                _download_all(source.rstrip("/"), folder, missing)
    except httpx.InvalidURL:  # its message may quote a part of a password
        raise UsageError("APTBENCH_ITEMS_URL is no URL. Percent-encode its password.") from None
    except (OSError, _DownloadError) as error:
        raise UnreachableError(advice.format(error)) from error
    return folder


class _DownloadError(Exception):
    pass


def _download_all(source: str, folder: Path, blob_ids: Mapping[str, str]) -> None:
    bar = Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True))
    mirror = httpx.URL(source)
    login = (mirror.username, mirror.password) if mirror.userinfo else None
    source = str(mirror.copy_with(userinfo=b""))  # httpx logs each address that it asks for
    with httpx.Client(auth=login, timeout=_TIMEOUT, follow_redirects=True) as client, bar:
        for name, blob_id in blob_ids.items():
            if not has_blob_id(folder / name, blob_id):  # the lock's last holder may have it now
                _download(client, f"{source}/{name}", folder / name, blob_id, bar)
                for line in bar.task_ids[:-_LINES_SHOWN]:
                    bar.remove_task(line)


def _download(client: httpx.Client, url: str, path: Path, blob_id: str, bar: Progress) -> None:
    name = "/".join(path.parts[-2:])
    line = bar.add_task(name, total=None)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    problem = ""
    try:
        for _ in range(_TRIES):
            try:
                with client.stream("GET", url) as response, partial.open("wb") as file:
                    if response.status_code != httpx.codes.OK:
                        problem = f"HTTP {response.status_code}"
                        continue
                    bar.reset(line, total=int(response.headers.get("content-length", 0)) or None)
                    for chunk in response.iter_bytes():
                        file.write(chunk)
                        bar.update(line, completed=response.num_bytes_downloaded)
            except httpx.HTTPError as error:
                problem = str(error) or type(error).__name__
                continue
            if has_blob_id(partial, blob_id):
                partial.replace(path)
                return
            problem = "the content does not match its pinned id"
    finally:
        partial.unlink(missing_ok=True)
    raise _DownloadError(f"{name}: {problem}")

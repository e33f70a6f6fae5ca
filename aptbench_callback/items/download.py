"""Fetches pinned files into a cache that jobs and ranks may share."""

import codecs
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

import platformdirs
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from aptbench_callback.base.errors import UsageError

_RETRIES = 2
_TIMEOUTS_S = (10, 30)  # to connect, and between two reads


class UnreachableError(UsageError):
    pass


def cache_folder(name: str) -> Path:
    root = os.environ.get("APTBENCH_CACHE") or platformdirs.user_cache_dir("aptbench")
    return Path(root).expanduser() / name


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


def fetch(
    repository: str,
    commit: str,
    blob_ids: Mapping[str, str],
    advice: str,
    folder: Path | None = None,
) -> Path:
    """Returns a folder that holds these files. If it cannot, the cause goes in `advice` at {}."""
    folder = folder or cache_folder(commit)
    github = f"https://raw.githubusercontent.com/{repository}/{commit}"
    try:
        if not all(has_blob_id(folder / name, id_) for name, id_ in blob_ids.items()):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):
                _download(os.environ.get("APTBENCH_ITEMS_URL") or github, folder, blob_ids)
    except (OSError, ValueError) as error:
        raise UnreachableError(advice.format(error)) from error
    return folder


def _download(source: str, folder: Path, blob_ids: Mapping[str, str]) -> None:
    import pooch

    try:
        url = urlsplit(source)
        if url.port == 0 or url.scheme not in ("http", "https"):
            raise ValueError
    except ValueError:  # its message may quote a part of a password
        raise ValueError("APTBENCH_ITEMS_URL is no HTTP URL. Percent-encode any password") from None
    # The login is sent apart from the address, which errors and logs quote.
    user, _, password = map(unquote, url.netloc.rpartition("@")[0].partition(":"))
    address = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl().rstrip("/") + "/"
    login = (user.encode(), password.encode()) if user or password else None
    get = pooch.HTTPDownloader(auth=login, timeout=_TIMEOUTS_S, chunk_size=1 << 16)

    def get_checked(link: str, partial: str, _: object) -> None:
        Path(partial).unlink()  # or only its owner could read the file
        get(link, partial, None)
        if not has_blob_id(Path(partial), blob_ids[name := link.removeprefix(address)]):
            raise ValueError(f"{name}: the content does not match its pinned id")

    pooch.get_logger().setLevel("WARNING")  # it would write a line for each file
    cache = pooch.Pooch(folder, address, dict.fromkeys(blob_ids), retry_if_failed=_RETRIES)
    for name in track(blob_ids, "Downloading", console=Console(stderr=True)):
        if not has_blob_id(folder / name, blob_ids[name]):  # the lock's last holder may have it now
            (folder / name).unlink(missing_ok=True)
            cache.fetch(name, downloader=get_checked)

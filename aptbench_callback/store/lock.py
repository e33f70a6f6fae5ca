"""A lock that works on any shared file system, and that a killed job does not keep.

`flock` is absent on some Lustre mounts, and holds for one node alone on others. So the holder
touches its file every few seconds, and a file that stays untouched is taken over. No two clocks
are compared. Each holder makes the next numbered file, which only one job can do.
"""

import json
import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from aptbench_callback.base.files import list_names
from aptbench_callback.base.log import logger

_TOUCH_EVERY_S, _STALE_AFTER_S = 5, 20
_EXIT_GRACE_S = 2  # for a holder that is just ending
_FREE = b"free"


class Lock:
    def __init__(self, folder: Path, role: str) -> None:
        self._folder, self._role = folder / "locks", role
        self._number = 0  # of our own file, while we hold the lock
        self._released = threading.Event()
        self._seen: tuple[int, int] | None = None  # the holder's number, and its last touch
        self._seen_at = 0.0
        self._holder_lives = False

    @property
    def held(self) -> bool:
        """False again if this process stood still for so long that another took over."""
        return bool(self._number)

    def acquire(self) -> bool:
        """False if a live job holds it. Waits only as long as it takes to tell."""
        started, told = time.monotonic(), False
        while not self.try_acquire():
            if time.monotonic() - started > _EXIT_GRACE_S:
                if self._holder_lives:
                    return False
                if not told:
                    told = True
                    logger.info(
                        f"Waiting up to {_STALE_AFTER_S} s to see whether the job that last used "
                        f"{self._folder.parent} still runs."
                    )
            time.sleep(0.2)
        return True

    def try_acquire(self) -> bool:
        if self.held or (number := self.next_number()) is None:
            return self.held
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with self._file(number).open("x", encoding="utf-8") as file:
                json.dump([_machine(), os.getpid(), psutil.Process().create_time()], file)
        except FileExistsError:
            return False
        self._number, self._released = number, threading.Event()
        arguments = (number, self._released)
        threading.Thread(target=self._touch, args=arguments, daemon=True).start()
        return True

    def next_number(self) -> int | None:
        """None while another holds it. The first call starts the wait for a silent holder."""
        found = (re.fullmatch(rf"{self._role}\.(\d+)", name) for name in list_names(self._folder))
        numbers = [int(name[1]) for name in found if name]
        if not (number := max(numbers, default=0)):
            return 1
        with self._file(number).open("rb") as file:  # opening refreshes NFS's cache
            holder, seen = file.read(), (number, os.fstat(file.fileno()).st_mtime_ns)
        if holder == _FREE or (lives := _lives_here(holder)) is False:
            return number + 1
        if seen != self._seen:
            self._holder_lives = self._seen is not None
            self._seen, self._seen_at = seen, time.monotonic()
        self._holder_lives |= bool(lives)
        stale = not lives and time.monotonic() - self._seen_at > _STALE_AFTER_S
        return number + 1 if stale else None

    def release(self) -> None:
        number, self._number = self._number, 0
        self._released.set()
        if number:
            with suppress(OSError):  # then it goes stale
                self._file(number).write_bytes(_FREE)

    def _touch(self, number: int, released: threading.Event) -> None:
        while not released.wait(_TOUCH_EVERY_S):
            with suppress(OSError):
                os.utime(self._file(number))
                if self._file(number + 1).exists():
                    self.release()

    def _file(self, number: int) -> Path:
        return self._folder / f"{self._role}.{number}"


def _machine() -> str:
    """Containers on one host may share its name, and not its process ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.exists() else ''}"


def _lives_here(holder: bytes) -> bool | None:
    """None for a process on another machine, and for a file that is damaged."""
    try:
        machine, pid, created = json.loads(holder)
        if machine != _machine():
            return None
        process = psutil.Process(pid)
        return abs(process.create_time() - created) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except (ValueError, TypeError, psutil.Error):
        return None

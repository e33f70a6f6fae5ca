"""Child processes that cannot outlive us or think they are training ranks, and threads."""

import gc
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import TypeVar

import psutil

from aptbench_callback.base.errors import UsageError

_OF_THE_LAUNCHER = re.compile(
    r"((LOCAL|GROUP|NODE|CROSS|ROLE)_)?(RANK|WORLD_SIZE|SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|(TORCHELASTIC|PET|ACCELERATE|FSDP|DEEPSPEED|DS|OMPI|PMIX?|WANDB)_.*"
)
_ERROR_LINE = re.compile(r"\w*(Error|Exception|error): .*")
_QUOTED_ERRORS = 4  # vLLM's processes add up to three of their own to the cause
_EXIT_WAIT_S = 15
_LOG_TAIL_BYTES = 1 << 18
Result = TypeVar("Result")


def child_environment(devices: Sequence[str] | None) -> dict[str, str]:
    environment = {k: v for k, v in os.environ.items() if not _OF_THE_LAUNCHER.fullmatch(k)}
    if "TORCHELASTIC_RUN_ID" in os.environ and environment.get("OMP_NUM_THREADS") == "1":
        del environment["OMP_NUM_THREADS"]  # torchrun's default, meant for ranks
    if devices is not None:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    return environment


def usable_cores() -> int:
    """Those that Slurm or `taskset` lets this process use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class TetheredProcess:
    """A command in its own process group, which ends when this process does, however it ends."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], log: Path, *, piped: bool
    ) -> None:
        if not hasattr(os, "killpg"):
            raise UsageError(
                "The sidecar and vLLM need process groups, which this system lacks. Train on Linux "
                "or in WSL. `aptbench eval` with transformers needs none."
            )
        self._log = log
        self._stopped = False
        self._messages: set[str] = set()
        self._peak_memory = 0
        tether = [sys.executable, "-I", "-S", str(Path(__file__).with_name("tether.py"))]
        with log.open("ab") as output:
            self._log_start = output.tell()
            far_end, self._lifeline = os.pipe()
            self.process = subprocess.Popen(
                [*tether, str(far_end), str(os.getpid()), *command],
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else output,
                stderr=output,
                bufsize=0,
                env=environment,
                pass_fds=[far_end],
                start_new_session=True,
            )
        os.close(far_end)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.alive:
                return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def mark(self) -> None:
        """What it has logged so far is not why it ends later."""
        with suppress(OSError):
            self._log_start = self._log.stat().st_size

    def has_advanced(self) -> bool:
        """Whether it has logged something new, or holds more memory than ever, since the last call.

        CPU time would not tell: a hung collective spins, and repeats one message.
        """
        messages = {re.sub(r"\d+", "", line) for line in self._log_tail()}
        memory = 0
        with suppress(psutil.Error):
            memory = sum(process.memory_info().rss for process in self.descendants())
        advanced = not messages <= self._messages or memory > self._peak_memory + (1 << 20)
        if advanced:
            self._messages |= messages
            self._peak_memory = max(memory, self._peak_memory)
        return advanced

    def last_errors(self) -> str:
        """The last errors in its log, and how it ended."""
        lines = self._log_tail()
        endings = [line for line in lines[-3:] if line.startswith("The process ended")]
        found = (_ERROR_LINE.search(line) for line in lines if " WARNING " not in line)
        errors = dict.fromkeys(f"{error[0][:400].rstrip('. ')}." for error in found if error)
        return " ".join([*list(errors)[-_QUOTED_ERRORS:], *endings, f"See {self._log}."])

    def _log_tail(self) -> list[str]:
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace").splitlines()
        return []

    def stop(self) -> None:
        """Returns once all its processes are gone, and their GPU memory with them."""
        if self._stopped:
            return
        self._stopped = True
        family = self.descendants()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        os.close(self._lifeline)
        for pipe in (self.process.stdin, self.process.stdout):
            if pipe:
                pipe.close()
        deadline = time.monotonic() + _EXIT_WAIT_S
        while (self.alive or any(map(_runs, family))) and time.monotonic() < deadline:
            time.sleep(0.02)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """On a daemon thread, unlike an executor's, so that work that hangs cannot delay an exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name="aptbench-background", daemon=True).start()
    return future


def collect_less_often() -> None:
    """For our own processes: at Python's default, collecting takes a fifth of torch's import."""
    gc.set_threshold(100_000)

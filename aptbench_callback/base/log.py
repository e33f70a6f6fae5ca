import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _UnlessConfigured(logging.Handler):
    """Prints our lines in scripts that never set logging up, and stays out of those that do."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:
            return
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            print(f"[aptbench] {prefix}{record.getMessage()}", file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


logger = logging.getLogger("aptbench_callback")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
logger.addHandler(_UnlessConfigured())

_warned: set[str] = set()


def warn_once(message: str, cause: str | None = None) -> bool:
    """Warns unless this cause has been warned of, in which case it returns False."""
    if (cause := cause or message) in _warned:
        return False
    _warned.add(cause)
    logger.warning(message)
    return True


@contextmanager
def only_warnings() -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)

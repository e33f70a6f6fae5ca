import logging
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext


class _Console(logging.Handler):
    """Prints our lines in scripts that never set logging up, and stays out of those that do."""

    def emit(self, record: logging.LogRecord) -> None:
        # Trainer's progress bar is a tqdm. If nothing has imported that, there is no bar.
        tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
        level = "warning: " if record.levelno >= logging.WARNING else ""
        text = f"{level}{record.getMessage()}"
        try:
            if logging.getLogger().handlers:
                # The script's handlers print next. The bar draws itself again at its next step.
                for bar in list(getattr(tqdm, "_instances", ())):
                    bar.clear()
                return
            with tqdm.external_write_mode(sys.stderr) if tqdm else nullcontext():
                print(textwrap.indent(text, "[aptbench] "), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


OnProgress = Callable[[int, int], None]  # how much is done, of how much

logger = logging.getLogger("aptbench_callback")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
logger.addHandler(_Console())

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

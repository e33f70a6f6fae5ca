from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """A mistake in the user's settings or files. The message names the cause and the remedy."""


class EvaluationError(RuntimeError):
    """One evaluation cannot be scored. The next one may be."""


class BackendError(EvaluationError):
    """The backend is in an unknown state, and must be started again."""


def describe(error: BaseException) -> str:
    if isinstance(error, UsageError | EvaluationError):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    near = get_close_matches(name.lower(), known, n=1, cutoff=cutoff)
    return f" Did you mean {near[0]}?" if near else ""

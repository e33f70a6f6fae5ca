class UsageError(ValueError):
    """A mistake in the user's settings or files. The message names the cause and the remedy."""


class EvaluationError(RuntimeError):
    """One evaluation cannot be scored. The next one may be."""


class BackendError(EvaluationError):
    """The backend is in an unknown state, and must be started again."""


def describe(error: BaseException) -> str:
    if isinstance(error, UsageError | EvaluationError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]

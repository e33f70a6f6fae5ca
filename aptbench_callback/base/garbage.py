import gc


def collect_less_often() -> None:
    """For our own processes: at Python's default, collecting takes a fifth of torch's import."""
    gc.set_threshold(100_000)

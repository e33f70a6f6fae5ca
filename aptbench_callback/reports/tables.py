from typing import NamedTuple


class Table(NamedTuple):
    """Plain text, for the terminal and for a page alike."""

    headings: list[str]
    rows: list[list[str]]

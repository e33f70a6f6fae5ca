"""Cleaning, measuring and shortening trajectory text."""

import re
from collections import Counter
from collections.abc import Callable

CountTokens = Callable[[str], int]

_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_CUT = re.compile(r" ?\[… ([\d,]+) characters left out …\] ?")
_PIECE = re.compile(rb" ?[A-Z]?[a-z]{1,5}| ?[A-Z]{1,2}| ?[^\s\d]|\d| {1,2}|\s")


def clean(text: str) -> str:
    """With LF line ends, and without colour codes or anything that UTF-8 cannot hold."""
    text = text.encode(errors="replace").decode().replace("\r\n", "\n").replace("\r", "\n")
    return _TERMINAL_CODES.sub("", text).strip()


def estimate_tokens(text: str) -> int:
    """More than common tokenizers give: a token for each digit, sign, byte or short syllable."""
    return len(_PIECE.findall(text.encode()))


def shorten(text: str, characters: int) -> str:
    """The start and the end, and how much is missing between them."""
    if len(text) <= characters + 40:
        return text
    head, tail = characters * 2 // 3, len(text) - characters // 3
    missing = tail - head
    if earlier := _CUT.search(text):  # one mark stands for both cuts
        head, tail = min(head, earlier.start()), max(tail, earlier.end())
        missing = tail - head - len(earlier[0]) + int(earlier[1].replace(",", "") or 0)
    return f"{text[:head]} [… {missing:,} characters left out …] {text[tail:]}"


def one_line(text: str, characters: int) -> str:
    text = " ".join(text.split())
    if len(text) <= characters:
        return text
    kept = text[:characters]
    return (kept.rpartition(" ")[0] if " " in kept[characters // 2 :] else kept) + " …"


def listed(counts: Counter[str], most: int, form: str = "{count:,} ({name})") -> str:
    """The largest counts by name, and the sum of the others."""
    shown = [form.format(name=name, count=count) for name, count in counts.most_common(most)]
    others = sum(count for _, count in counts.most_common()[most:])
    return clean(", ".join(shown + [f"{others:,} more"] * bool(others)))

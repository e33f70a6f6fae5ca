"""Cuts transcripts into windows, and chooses among them.

No tokenizer takes part, so that models with different tokenizers are scored on the same text.
"""

import heapq
import string
import sys
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aptbench_callback.trajectories.successful_runs import Run
from aptbench_callback.trajectories.trajectory import AGENT_KINDS, Kind, Message, Turn

GAP = "[...]\n"  # on a line of its own, wherever text is left out
SMALLEST_BUDGET = 64  # tokens
_TASK_SHARE, _RESULT_SHARE = 1 / 4, 1 / 10  # of a window, at most
_NO_TASK = 20  # characters: after a request as short as "Begin.", the system message is the task
_SEVERAL_TURNS = 3
_EDIT_EVERY = 4  # windows, under a limit

# Twentieths of a token for each byte. This errs high for common tokenizers.
_WEIGHTS = np.full(256, 17, dtype=np.uint8)
_WEIGHTS[list(f"{string.ascii_lowercase} ".encode())] = 5
_WEIGHTS[list(string.ascii_uppercase.encode())] = 12
_WEIGHTS[list(f"{string.digits}\n\t".encode())] = 22


class Span(NamedTuple):
    start: int  # in characters
    end: int
    kind: Kind


@dataclass(frozen=True)
class Window:
    """A run's task, and some consecutive turns."""

    run: str
    cluster: str
    head: Turn
    first_turn: int
    turns: tuple[Turn, ...]

    def holds(self, *kinds: str) -> bool:
        return any(message.kind in kinds for turn in self.turns for message in turn)

    def render(self) -> tuple[str, list[Span]]:
        """A span takes in the space before a message and the line end after it, as tokens do."""
        text = "".join(map(_line, self.head)) + GAP * (self.first_turn > 0)
        spans = []
        for message in (message for turn in self.turns for message in turn):
            start = len(text) + len(message.label) + 1
            text += _line(message)
            if message.kind != "context" and message.text:
                for piece in text[start:].split(GAP):
                    if piece.strip():
                        spans.append(Span(start, start + len(piece), message.kind))
                    start += len(piece) + len(GAP)
        return text, spans

    def cut(self, budget: int) -> list["Window"]:
        """Windows of about `budget` tokens at most, which hold each turn once."""
        if _size(self.head) + sum(map(_size, self.turns)) + _estimate(GAP) <= budget:
            return [self]
        head = _short_head(self.head, budget)
        room = budget - _size(head) - _estimate(GAP)
        groups: list[list[Turn]] = []
        free = 0.0
        for whole in self.turns:
            turn = _short_turn(whole, budget * _RESULT_SHARE, room)
            if (size := _size(turn)) > free or not groups:
                groups.append([])
                free = room
            groups[-1].append(turn)
            free -= size
        windows, first = [], self.first_turn
        for group in groups:
            windows.append(Window(self.run, self.cluster, head, first, tuple(group)))
            first += len(group)
        return [window for window in windows if window.holds(*AGENT_KINDS)]


def choose_windows(
    runs: Iterable[Run], budget: int, limit: int, rows: slice, excluded: Container[str]
) -> tuple[dict[int, Window], int, Counter[str]]:
    """At most `limit` windows by row, the number of all, and by label the characters in none.

    A larger limit only adds windows.
    """
    total, wanted, cut = 0, range(sys.maxsize)[rows], Counter[str]()

    def ranked() -> Iterator[tuple[int, str, int, Window]]:
        nonlocal total
        for run in runs:
            whole = _whole(run)
            windows = whole.cut(budget)
            cut.update(_characters([whole]) - _characters(windows))
            for rank, index in enumerate(_order(windows, int(run.key, 16))):
                if total + index in wanted and run.key not in excluded:
                    yield rank, run.key, total + index, windows[index]
            total += len(windows)

    chosen = {row: window for _, _, row, window in heapq.nsmallest(limit, ranked())}
    return dict(sorted(chosen.items())), total, cut


def _characters(windows: list[Window]) -> Counter[str]:
    """Of one run, by label. Its windows share their head."""
    turns = [own.head for own in windows[:1]] + [turn for own in windows for turn in own.turns]
    counts = Counter[str]()
    for message in (message for turn in turns for message in turn):
        counts[message.label] += len(message.text.replace(f"\n{GAP.strip()}", ""))
    return counts


def _order(windows: list[Window], seed: int) -> list[int]:
    """Spread evenly from a random start. The last edit comes early, so that samples hold some.

    Windows of one or two turns come last. They are mostly one long passage, often of code, and a
    few of those would make most of a small sample's noise.
    """
    seed, edit_rank = divmod(seed, _EDIT_EVERY)
    count = len(windows)
    order = sorted(range(count), key=lambda index: f"{(index + seed) % count:032b}"[::-1])
    first = [index for index in order if len(windows[index].turns) >= _SEVERAL_TURNS]
    last = [index for index in order if len(windows[index].turns) < _SEVERAL_TURNS]
    for index in [index for index in first if windows[index].holds("edit")]:
        first.remove(index)
        first.insert(edit_rank, index)
    return first + last


def _whole(run: Run) -> Window:
    transcript = run.transcript
    opening = (("System", transcript.system), ("User", transcript.task))
    head = tuple(Message(label, text, "context") for label, text in opening if text)
    return Window(run.name, run.cluster, head, 0, tuple(transcript.turns))


def _short_head(head: Turn, budget: int) -> Turn:
    """A system message is the same in every run, so it is the first to go."""
    share = budget * _TASK_SHARE
    if _size(head) > share and len(head[-1].text) > _NO_TASK:
        head = head[-1:]
    return tuple(_shorten(message, share) for message in head)


def _short_turn(turn: Turn, longest_result: float, room: float) -> Turn:
    """What the agent wrote stays whole, unless the turn alone would overfill a window."""
    turn, longest = turn[: max(1, int(room / 4))], room  # no label takes less than 4 tokens
    while True:
        short = tuple(
            _shorten(m, longest if m.kind in AGENT_KINDS else min(longest, longest_result))
            for m in turn
        )
        if _size(short) <= room or (len(turn) == 1 and longest < 8):
            return short
        if longest < 8:  # so many calls at once that their labels do not fit
            turn, longest = turn[: len(turn) // 2], room
        longest *= 0.9


def _shorten(message: Message, tokens: float) -> Message:
    """Keeps the start of what the agent wrote, and both ends of anything else."""
    text = message.text
    if (size := _estimate(text)) <= tokens:
        return message
    keeps_end = message.kind not in AGENT_KINDS
    tokens = max(1, min(tokens, size - _estimate(GAP)))
    start = _start_of(text, tokens * (2 / 3 if keeps_end else 1)).rstrip()
    end = _start_of(text[::-1], tokens / 3)[::-1].lstrip() if keeps_end else ""
    return message._replace(text=f"{start.removesuffix(GAP.strip()).rstrip()}\n{GAP}{end}".rstrip())


def _start_of(text: str, tokens: float) -> str:
    """Ends at a line end or a space, where one is near."""
    content = np.frombuffer(text[: int(tokens * 4) + 1].encode(), dtype=np.uint8)
    count = int(_WEIGHTS[content].cumsum().searchsorted(tokens * 20))
    kept = content[:count].tobytes().decode(errors="ignore")
    breaks = (kept.rfind(gap, len(kept) * 2 // 3) for gap in "\n ")
    return kept[: next((place for place in breaks if place > 0), None)]


def _line(message: Message) -> str:
    return f"{message.label}: {message.text}\n" if message.text else f"{message.label}:\n"


def _size(turn: Turn) -> float:
    return _estimate("".join(map(_line, turn)))


def _estimate(text: str) -> float:
    return int(_WEIGHTS[np.frombuffer(text.encode(), dtype=np.uint8)].sum()) / 20

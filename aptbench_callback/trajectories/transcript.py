"""A run as the plain transcript of "Before They Can Solve" (Yu et al., arXiv:2610.10478)."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from aptbench_callback.trajectories.text import clean
from aptbench_callback.trajectories.trajectory import (
    Step,
    Trajectory,
    shows_error,
    writes_file,
)

# `edit` is the run's last edit, and `action` any other call. Context is never scored.
Kind = Literal["context", "text", "action", "edit", "observation"]
AGENT_KINDS = ("text", "action", "edit")

_WRITES_IN_PYTHON = re.compile(r"""\bopen\([^\n]*,\s*\\?["'][wa]b?\\?["']|\.write_text\(""")
_CHANGED_FILE = re.compile(r"^diff --git a/\S+ b/(\S+)\n(?!new file)", re.MULTILINE)
_TEST_FILE = re.compile(r"(?:^|[/_])test(?:s|ing)?[/_.]")


class Message(NamedTuple):
    label: str
    text: str
    kind: Kind


Turn = tuple[Message, ...]  # one reply of the agent, and all that came back


@dataclass(frozen=True)
class Transcript:
    system: str
    task: str
    turns: list[Turn]

    def texts(self) -> list[str]:
        return [self.system, self.task, *(m.text for turn in self.turns for m in turn)]

    def agent_texts(self) -> list[str]:
        return [m.text for turn in self.turns for m in turn if m.kind in AGENT_KINDS]


def transcribe(run: Trajectory) -> Transcript:
    """Without call ids, prompt templates, or replies that the scaffold rejected."""
    steps = [step for step in (*run.opening, *run.steps) if not step.refused]
    replies: list[list[Step]] = []
    for step in steps:
        if step.batched and replies:
            replies[-1].append(step)
        else:
            replies.append([step])
    edit = _last_edit(steps, run.patch)
    turns = [turn for reply in replies if (turn := _turn(reply, edit))]
    return Transcript(clean(run.instructions), clean(run.request or run.task), turns)


def _turn(steps: list[Step], edit: Step | None) -> Turn:
    """Calls that were made together come before any of their results."""
    messages = [Message("Assistant", own, "text") for own in (steps[0].reasoning, steps[0].thought)]
    for step in steps:
        if step.kind == "reply":
            messages.append(Message("Assistant", step.action, "text"))
        else:
            kind: Kind = "edit" if step is edit else "action"
            messages.append(Message("Assistant (tool call)", step.action, kind))
    results = [s.observation for s in steps if s.observation or (s.kind == "call" and s.action)]
    messages += [Message("Tool Result", result, "observation") for result in results]
    messages += [Message("User", step.user, "context") for step in steps]
    return tuple(
        Message(label, cleaned, "context" if steps[0].copied else kind)
        for label, text, kind in messages
        if (cleaned := clean(text)) or kind == "observation"
    )


def _last_edit(steps: list[Step], patch: str) -> Step | None:
    """Agents often end by writing a test, so an edit to the patch's other files comes first."""
    edits = [
        step
        for step in reversed(steps)
        if step.kind == "call"
        and (writes_file(step.action) or _WRITES_IN_PYTHON.search(step.action))
        and not (shows_error(step.observation) if step.failed is None else step.failed)
    ]
    paths = [path for path in _CHANGED_FILE.findall(clean(patch)) if not _TEST_FILE.search(path)]
    names = {PurePosixPath(path).name for path in paths}
    fixes = (edit for edit in edits if names.intersection(re.findall(r"[\w.-]+", edit.action)))
    return next(fixes, edits[0] if edits else None)

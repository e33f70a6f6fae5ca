"""One agent run, whatever format it was saved in, and its transcript.

That is the plain transcript of "Before They Can Solve" (Yu et al., arXiv:2610.10478).
"""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

from aptbench_callback.trajectories.text import clean

# `edit` is the run's last edit, and `action` any other call. Context is never scored.
Kind = Literal["context", "text", "action", "edit", "observation"]
AGENT_KINDS = ("text", "action", "edit")

_WRITES_IN_PYTHON = re.compile(r"""\bopen\([^\n]*,\s*\\?["'][wa]b?\\?["']|\.write_text\(""")
_CHANGED_FILE = re.compile(r"^diff --git a/\S+ b/(\S+)\n(?!new file)", re.MULTILINE)
_TEST_FILE = re.compile(r"(?:^|[/_])test(?:s|ing)?[/_.]")


@dataclass(slots=True)
class Step:
    action: str  # a command, a call as `name(arguments)`, or the text of a reply
    thought: str = ""  # what the agent wrote before it acted
    observation: str = ""  # the tool's result
    kind: Literal["call", "reply"] = "call"
    failed: bool | None = None  # None where the format does not say
    batched: bool = False  # chosen with the step before it, and so no decision of its own
    copied: bool = False  # carried over from an earlier part of the run
    refused: bool = False  # the scaffold rejected the reply's format, and ran nothing
    user: str = ""  # what the user said next
    reasoning: str = ""  # what a reasoning model wrote before its thought or reply

    def __post_init__(self) -> None:
        if self.kind == "call" and not self.thought:
            self.thought = self.reasoning
        if self.reasoning.strip() in (self.thought if self.kind == "call" else self.action):
            self.reasoning = ""


@dataclass(slots=True)
class Trajectory:
    format: str
    task: str
    steps: list[Step]
    actions: int  # as its format counts them
    id: str = ""  # the run's own name for its task, if any
    success: bool | None = None
    patch: str = ""
    closing: str = ""  # the agent's last words to the user
    instructions: str = ""  # a system message, where it may hold the task or its rules
    continued: bool = False  # in another file, so that this part does not reach the end
    task_id: str = ""  # shared by runs of one task, even if the user words it differently in each
    # Where `task` is a conversation: its first message, and the replies before the first call.
    request: str = ""
    opening: list[Step] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)  # as saved
    # What the builder adds:
    source: str = ""
    key: str = ""  # a hash of the content
    cluster: str = ""  # shared by runs of one task
    changed_files: list[str] = field(default_factory=list)


_ERROR = re.compile(
    r"""(?ix)
    \A\W*(?:observation\W+)?(?:
        (?:error|exception|fatal|failed)["'\]]?\ ?:(?!\s*(?:null|false|0|""|\[\]|\{\}))
        | error\ (?:executing|running|while|in|occurred|\d+)\b | failed\ to\b )
    | \A\{[^{]{0,80}"(?:status":\s*"(?:error|failed)"|success":\s*false)
    | (?m:No\ module\ named\ \S+$)
    | \A\W*(?:your\ proposed\ edit\ has\ introduced | no\ exact\ match\ found
        | no\ replacement\ was\ performed | your\ bash\ command\ contained\ syntax\ errors)
    | (?m:^Traceback\ \(most\ recent\ call\ last\))
    | (?m::\ (?:command\ not\ found|no\ such\ file\ or\ directory|permission\ denied)$)
    """
)
_FAILING_PROGRAM = re.compile(r"Traceback \(most|\bFAIL(?:ED)?\b|\b\d+ failed\b")
_LOOKS = re.compile(
    r"""(?x)^(?:cd\ \S+\ &&\ )?(?:
        (?:ls|cat(?!\ *[<>])|head|tail|grep|rg|find|pwd|tree|wc|nl|open|goto|sed\ -n
            |git\ (?:status|log|diff|show))\b
        | (?:find|search|scroll|open|get|list|read|view|think)\w*\b
        | \w+\(command="view")"""
)
_WRITES = re.compile(
    r"""(?x)^(?:edit|insert|create|write|apply_patch|str_replace)(?!_editor|_based)\w*\b
    | command=.(?:create|str_replace|insert)\b | ^str_replace_editor\ (?!view)
    | \bsed\ (?:-\w+\ )*-\w*i | \b(?:cat|echo|printf)\b[^|&\n]*(?<![\d>])>>?\ ?(?!/dev/)[\w./]
    | \bgit\ apply\b | \btee\ """
)


def shows_error(observation: str) -> bool:
    return bool(_ERROR.search(observation))


def is_sound(step: Step) -> bool:
    """Whether a step can be a gold. A program that fails may well be run to show that it does."""
    worked = not step.failed or bool(_FAILING_PROGRAM.search(step.observation))
    return step.kind == "call" and not step.copied and bool(step.action) and worked


def only_looks(action: str) -> bool:
    return bool(_LOOKS.match(action)) and not writes_file(action)


def writes_file(action: str) -> bool:
    return bool(_WRITES.search(action))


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

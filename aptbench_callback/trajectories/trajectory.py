"""One agent run, whatever format it was saved in."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal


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

"""How far training had come at a checkpoint: from Trainer's state, or else from its name."""

import fnmatch
import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import pairwise, product

import numpy as np
from pydantic import BaseModel

from aptbench_callback.base.errors import UsageError
from aptbench_callback.store.run_folder import LogRow
from aptbench_callback.weights.checkpoint_sources import Location

STATE = "trainer_state.json"
CONVERTED = re.compile(r"[-_.](hf|huggingface)$", re.I)  # as in step1000-hf, beside step1000
COUNTS_SAVES = "is named as Accelerate does it, by the count of saves and not by the step."
# The surest first. A number such as 7b, 10k or 1.5 is no step. `ba` is Composer's word.
_STEP_IN_NAME = [
    re.compile(rf"(?:{start})(\d++)(?!\.\d|[kmbt](?![a-z]))", re.I)
    for start in (
        r"(?:global[-_]?)?steps?[-_=]?|(?<![a-z])(?:iter(?:ation)?s?[-_=]?|ba)",
        r"(?:checkpoint|ckpt)s?[-_=]?",
        r"^(?=\d+$)",
    )
]
_STAGE_NUMBER = re.compile(r"(?<![a-z])(?:stage|phase|ep(?:och)?)[-_=]?(\d+)", re.I)
_DECAYS = (lambda share: np.cos(np.pi * share), lambda share: -share)
_FEWEST_DECAYING_RATES = 5


class _Logged(BaseModel):
    step: int
    loss: float | None = None
    learning_rate: float | None = None
    num_input_tokens_seen: int | None = None


class TrainerState(BaseModel):
    global_step: int
    num_input_tokens_seen: int | None = None
    max_steps: int = 0
    log_history: list[_Logged] = []

    @classmethod
    def read(cls, folder: Location) -> "TrainerState | None":
        with suppress(FileNotFoundError, ValueError):  # it may still be being written
            return cls.model_validate(json.loads((folder / STATE).read_bytes()))
        return None

    def log(self) -> list[LogRow]:
        return [
            LogRow(tokens=row.num_input_tokens_seen or None, **row.model_dump())
            for row in self.log_history
            if row.learning_rate is not None
        ]

    def planned_rates(self) -> list[tuple[int, float]]:
        """Those to come are known only if all since the peak lie exactly on a cosine or a line."""
        logged = {row.step: row.learning_rate or 0.0 for row in self.log()}
        end = self.max_steps
        if not (logged and end):
            return []
        if self.global_step >= end:
            return sorted((logged | {end: logged[max(logged)]}).items())
        steps, rates = np.array(sorted(logged.items())).T
        peak = int(rates.argmax())
        if len(steps) - peak <= _FEWEST_DECAYING_RATES or rates[-1] == rates[peak]:
            return []
        warm_ups = range(int(steps[peak - 1]) - 1 if peak else 0, int(steps[peak + 1]) + 1)
        future = np.unique(np.linspace(steps[-1] + 1, end, 500).round())
        # A row holds the rate before its step or, from older Trainers, the one after.
        for decay, warm_up, lag in product(_DECAYS, warm_ups, (1, 0)):
            past, ahead = (
                decay((at - lag - warm_up) / (end - warm_up)) for at in (steps[peak + 1 :], future)
            )
            scale = (rates[-1] - rates[peak + 1]) / (past[-1] - past[0])
            fitted, planned = (rates[-1] + scale * (shape - past[-1]) for shape in (past, ahead))
            if np.allclose(fitted, rates[peak + 1 :], rtol=1e-9, atol=0) and planned[-1] > -1e-12:
                rest = zip(map(int, future), planned.clip(0).tolist(), strict=True)
                return [*sorted(logged.items()), *rest]
        return []


def step_of(folder: Location, names: Collection[str], pattern: str | None = None) -> int | None:
    """`names` are those of the folder's files."""
    state = TrainerState.read(folder) if STATE in names else None
    return state.global_step if state else step_in_name(folder.name, pattern)


def step_in_name(name: str, pattern: str | None = None) -> int | None:
    """`pattern` is the user's, and may mark the step with {step}."""
    found = _compile(pattern).match(name) if pattern and "{step}" in pattern else _find_step(name)
    return int(found[1]) if found else None


def fits(name: str, pattern: str | None) -> bool:
    return not pattern or bool(_compile(pattern).match(name))


def counts_saves(name: str, files: Iterable[Location]) -> bool:
    """Accelerate numbers its folders 0, 1, 2, whatever their steps."""
    automatic = re.fullmatch(r"checkpoint_\d+", name)
    return bool(automatic) and any(file.name.startswith("random_states_") for file in files)


def require_one_stage(checkpoints: Iterable[tuple[int, str]]) -> None:
    """Takes steps and names. A stage is what comes before the step in a name."""
    staged = sorted((step, _stage(name), name) for step, name in checkpoints)
    ended = set()
    for (step, stage, name), (next_step, next_stage, next_name) in pairwise(staged):
        if stage != next_stage:
            ended.add(stage)
            numbers = [[*map(int, _STAGE_NUMBER.findall(s))] for s in (stage, next_stage)]
            if step == next_step or next_stage in ended or (numbers[1] and numbers[1] < numbers[0]):
                raise UsageError(
                    f"{name} and {next_name} seem to be of stages or runs that each count their "
                    "own steps, so they make no single curve. Score each into an --output-dir of "
                    f"its own, as with --pattern '{stage or next_stage}*'."
                )


def _stage(name: str) -> str:
    found = _find_step(name)
    return name[: found.start()] if found else ""


def _find_step(name: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.search(name) for pattern in _STEP_IN_NAME)), None)


def _compile(pattern: str) -> re.Pattern[str]:
    translated = fnmatch.translate(pattern.replace("{step}", "\0"))
    return re.compile(translated.replace("\0", r"(?<!\d)(\d++)"))

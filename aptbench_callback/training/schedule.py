from dataclasses import dataclass

from aptbench_callback.config.settings import DEFAULT_EVERY_STEPS, Settings


@dataclass(frozen=True)
class Position:
    """How far training has come. It is the same on every rank."""

    step: int
    tokens: int | None

    def step_before(self) -> "Position":
        """For a resume, which knows only the average step."""
        if self.tokens is None or not self.step:
            return Position(self.step - 1, self.tokens)
        return Position(self.step - 1, self.tokens - self.tokens // self.step)


def is_due(settings: Settings, before: Position, now: Position) -> bool:
    """Whether a multiple of the interval was reached between the two."""
    if interval := settings.every_tokens:
        return (now.tokens or 0) // interval > (before.tokens or 0) // interval
    interval = settings.every_steps or DEFAULT_EVERY_STEPS
    return now.step // interval > before.step // interval

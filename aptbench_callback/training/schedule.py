"""Which steps get a snapshot. Every rank works that out for itself, and gets the same answer."""

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import DEFAULT_EVERY_STEPS, Settings


class SnapshotSchedule:
    def __init__(self, settings: Settings, step: int, tokens: int | None) -> None:
        self._settings = settings
        self.step, self.tokens = self._position(step, tokens)
        self._done_with: int | None = None

    def is_due_at_start(self) -> bool:
        """A resume knows only the tokens of the average step."""
        if not self.step:
            return True
        return self._passed_a_multiple(
            self.step - 1, self.tokens and self.tokens - self.tokens // self.step
        )

    def advance(self, step: int, tokens: int | None) -> bool:
        """Whether a snapshot is due at this step."""
        before = self.step, self.tokens
        self.step, self.tokens = self._position(step, tokens)
        return self._passed_a_multiple(*before)

    def note_snapshot(self, *, exported: bool, last: bool) -> None:
        """A step that was refused gets another try if it turns out to be the last."""
        if exported or last:
            self._done_with = self.step

    @property
    def lacks_last_snapshot(self) -> bool:
        return self._done_with != self.step

    def _passed_a_multiple(self, step: int, tokens: int | None) -> bool:
        if interval := self._settings.every_tokens:
            return (self.tokens or 0) // interval > (tokens or 0) // interval
        interval = self._settings.every_steps or DEFAULT_EVERY_STEPS
        return self.step // interval > step // interval

    def _position(self, step: int, tokens: int | None) -> tuple[int, int | None]:
        if tokens is None and self._settings.tokens_per_step:
            tokens = step * self._settings.tokens_per_step
        if tokens is None and self._settings.every_tokens:
            raise UsageError(
                "every_tokens needs a token count. Set tokens_per_step, or turn on Trainer's "
                "include_num_input_tokens_seen, or give the monitor start_tokens and each step's "
                "total."
            )
        return int(step), None if tokens is None else int(tokens)

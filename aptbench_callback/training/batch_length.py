"""Warns if the window reaches positions that training never does."""

from typing import Any

import torch

from aptbench_callback.base.log import logger

_STEPS_TO_WATCH = 10


class BatchLengthCheck:
    """Looks at shapes as they reach the model: drawing a batch of its own would change the run."""

    def __init__(self, model: Any, max_context: int) -> None:
        self._max_context, self._longest, self._steps = max_context, 0, 0
        self._hook = model.register_forward_pre_hook(self._see, with_kwargs=True)

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == _STEPS_TO_WATCH:
            self.conclude()

    def conclude(self) -> None:
        self._hook.remove()
        # One short is a batch that was shifted against its labels.
        if 0 < self._longest < self._max_context - 1:
            logger.warning(
                f"Training batches hold up to {self._longest:,} tokens, but prompts may reach "
                f"{self._max_context:,}. Unless the model was trained that long before, those "
                f"positions are untrained and the scores too low: lower max_context to match."
            )
        self._longest = 0

    def _see(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():  # a side effect here would change the compiled graph
            return
        inputs = kwargs.get("input_ids", args[0] if args else None)
        if module.training and isinstance(inputs, torch.Tensor) and inputs.dim() == 2:
            self._longest = max(self._longest, inputs.shape[1])

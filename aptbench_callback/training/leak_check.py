"""Looks for the scored text in the batches that reach the model, on this rank's own device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import warn_once
from aptbench_callback.items.probes import NEVER
from aptbench_callback.store.leak_findings import (
    findings_file,
    probes_file,
    read_arrays,
    write_arrays,
)
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.training.distributed import Ranks
from aptbench_callback.weights.shards import unwrap

# Not kept on the model, so that a copy of it, or a saved one, holds nothing of ours.
_checks: WeakKeyDictionary[Any, list["LeakCheck"]] = WeakKeyDictionary()


class LeakCheck:
    """Makes no collective, and waits for the device only in `findings`."""

    def __init__(self, model: Any, run: RunFolder, attempt: int, step: int, ranks: Ranks) -> None:
        self._file, self._world = findings_file(run, attempt, ranks.rank), ranks.world
        self._model, self._step, self._saw_a_batch = unwrap(model), step, False
        self._checked: list[list[int]] = []  # runs of steps: after the first, up to the second
        self._tensors: dict[str, torch.Tensor] = {}
        self._hook: Any = None
        self._writing, self._written_step = threading.Lock(), -1
        with self._costing_only_the_check():
            arrays = read_arrays(probes_file(run, attempt))
            self._tensors = {n: torch.from_numpy(arrays[n]) for n in ("table", "weights", "hashes")}
            self._tensors["first"] = torch.full_like(self._tensors["hashes"], NEVER)
            self._hook = register_module_forward_pre_hook(self._attach)

    def after_step(self, step: int) -> None:
        if self._hook and self._saw_a_batch:
            if not self._checked or self._checked[-1][1] != self._step:
                self._checked.append([self._step, step])
            self._checked[-1][1] = step
        elif self._hook:
            warn_once(
                "The leak check saw no input_ids in a training step, so that step is not checked. "
                "Call the model itself, and compile it with torch.compile(model), not in place."
            )
            if not self._checked:  # then it never will
                self.close()
        self._step, self._saw_a_batch = step, False

    def findings(self) -> Callable[[], None]:
        """Returns what writes them, which may run on another thread and never raises."""
        step, arrays = self._step, {}
        with self._costing_only_the_check():
            if self._tensors:
                first = self._tensors["first"].to("cpu", copy=True).numpy()
                slots = (first < NEVER).nonzero()[0]
                checked = [[*steps] for steps in self._checked]
                arrays = {"slots": slots, "steps": first[slots], "checked": checked}

        def write() -> None:
            try:
                with self._writing:
                    if arrays and step > self._written_step:
                        write_arrays(self._file, world=self._world, **arrays)
                        self._written_step = step
            except OSError as error:  # the next write holds them too
                warn_once(f"The leak check could not store its findings: {error.strerror}.")

        return write

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None
        for checks in _checks.values():
            checks[:] = [check for check in checks if check is not self]

    def _attach(self, module: Any, _: Any) -> None:
        """The outermost wrapper is called first, and lies outside any compiled graph."""
        if _is_training_call() and self._hook and unwrap(module) is self._model:
            self._hook.remove()
            self._hook = module.register_forward_hook(_see, with_kwargs=True)
            _checks.setdefault(module, []).append(self)

    def see(self, tokens: torch.Tensor) -> None:
        with self._costing_only_the_check():
            if tokens.device != self._tensors["first"].device:
                self._tensors = {n: own.to(tokens.device) for n, own in self._tensors.items()}
            table, weights, hashes, first = self._tensors.values()
            symbols = table[tokens.reshape(-1).long().clamp(-1, len(table) - 1)]
            # Sorted and not filtered, since the host would have to wait to learn the new length.
            symbols = symbols[(symbols == 0).byte().argsort(stable=True)]
            if len(symbols) >= len(weights) and len(hashes):
                grams = (symbols.unfold(0, len(weights), 1) * weights).sum(1)
                slots = torch.searchsorted(hashes, grams).clamp(max=len(hashes) - 1)
                steps = torch.where(hashes[slots] == grams, self._step + 1, NEVER)
                first.scatter_reduce_(0, slots, steps, "amin")
            self._saw_a_batch = True

    @contextmanager
    def _costing_only_the_check(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.close()
            warn_once(f"The leak check has stopped, and training goes on: {describe(error)}")


def _is_training_call() -> bool:
    """By gradients, since a loop may train in eval mode, and a wrapper may never leave training."""
    return not torch.compiler.is_compiling() and torch.is_grad_enabled()


def _see(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
    tokens = kwargs.get("input_ids", args[0] if args else None)
    if _is_training_call() and isinstance(tokens, torch.Tensor) and not tokens.is_floating_point():
        for check in _checks.get(module, []):
            check.see(tokens)

"""Reads a run's learning rates ahead of training, for its forecast."""

import builtins
import inspect
import sys
from collections import deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR

from aptbench_callback.base.errors import describe

Rates = list[tuple[int, float]]
_MOST_PLANNED_RATES = 1000
_MOST_CALLS = 2_000_000  # a few seconds
_IMMUTABLE = (type(None), bool, int, float, str, bytes, range, slice)
_STATELESS_MODULES = ("math", "_bisect", "_operator", "itertools")
_BUILTINS = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, getattr, hasattr, int),
    *(isinstance, iter, len, list, map, max, min, next, pow, range, reversed, round, set, sorted),
    *(str, sum, tuple, zip),
)
_NUMPY = (np.array, np.asarray, np.clip, np.cumsum, np.interp, np.searchsorted, np.where)
_STATELESS = {id(function) for function in (*_BUILTINS, *_NUMPY)}


def listed_rates(learning_rates: Iterable[float] | None) -> tuple[Rates, str | None]:
    """The monitor's rates, or why they are left unread."""
    if isinstance(learning_rates, Iterator):
        return [], "reading learning_rates would use that iterator up. Give a list."
    rates = [] if learning_rates is None else list(learning_rates)
    return _sample(rates.__getitem__, len(rates) - 1) if rates else [], None


def planned_rates(scheduler: Any, last_step: int, *, wanted: bool) -> tuple[Rates, str | None]:
    """A scheduler's rates, or why they are left unread. It has neither if it is of another kind.

    Unless a forecast is `wanted`, only transformers' own schedules are read.
    """
    try:
        return _read_ahead(getattr(scheduler, "scheduler", scheduler), last_step, wanted), None
    except SharedStateError as shared:
        problem = f"it uses {shared}, which a copy would share with training"
    except Exception as error:
        problem = f"a copy of it fails ({describe(error)})"
    return [], f"the scheduler cannot be read ahead: {problem}. Use only plain numbers in it."


def _read_ahead(scheduler: Any, last_step: int, wanted: bool) -> Rates:
    if wanted and hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's
        ahead = private_copy(scheduler)

        def rate_at(step: int) -> float:
            ahead.last_batch_iteration = step
            return ahead.get_lr()[0]

        return _sample(rate_at, last_step)
    if getattr(type(scheduler), "get_lr", None) is not LambdaLR.get_lr:
        return []
    base, factor = float(scheduler.base_lrs[0]), scheduler.lr_lambdas[0]
    if getattr(getattr(factor, "func", factor), "__module__", "") == "transformers.optimization":
        stock = private_copy(factor)
        return _sample(lambda step: base * stock(step), last_step)
    if not wanted:
        return []
    if last_step > _MOST_CALLS:
        raise ValueError(f"it has over {_MOST_CALLS:,} steps")
    # A function that keeps state must be called as training will call it: once for each new step.
    earlier, later, now = private_copy(factor), private_copy(factor), scheduler.last_epoch
    rates = [base * earlier(step) for step in range(now)] + [float(scheduler.get_last_lr()[0])]
    rates += [base * later(step) for step in range(now + 1, last_step + 1)]
    return _sample(rates.__getitem__, last_step)


def _sample(rate_at: Callable[[int], float], last_step: int) -> Rates:
    steps = sorted({*range(0, last_step, last_step // _MOST_PLANNED_RATES + 1), last_step})
    return [(step, float(rate_at(step))) for step in steps]


class SharedStateError(BaseException):
    """No `Exception`, so that the copied code cannot catch it and go on another way."""


def private_copy(value: Any) -> Any:
    return _Copier().copy(value)


class _Copier:
    def __init__(self) -> None:
        # By id, with the original, so that its id is not used again.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any) -> Any:
        if _is_stateless(value):
            return value
        if id(value) not in self._copies:
            self._keep(value, self._new(value))
        return self._copies[id(value)][1]

    def _keep(self, value: Any, twin: Any) -> Any:
        self._copies[id(value)] = value, twin
        return twin

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, set, frozenset):
            return kind(map(self.copy, value))
        if kind is deque:
            return deque(map(self.copy, value), value.maxlen)
        if kind is dict:
            return {self.copy(key): self.copy(entry) for key, entry in value.items()}
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return namedtuple("Copy", kind._fields)(*map(self.copy, value))
        if kind is np.ndarray and not value.dtype.hasobject:
            return value.copy()
        if kind is torch.Tensor:
            return value.numpy(force=True).copy()
        if kind is partial:
            return partial(
                self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords)
            )
        if kind is MethodType:
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if kind is FunctionType:
            return self._function(value)
        if kind is CellType:
            return CellType()
        if value is print:
            return lambda *_, **__: None
        # What is written in C keeps its state out of reach, as files and random generators do.
        in_c = inspect.isroutine(value) or inspect.isdatadescriptor(value)
        if in_c or issubclass(kind, (*_IMMUTABLE, list, tuple, dict, set, Iterator)):
            raise SharedStateError(getattr(value, "__qualname__", f"a {kind.__name__}"))
        return _Attributes(value, self)

    def _function(self, function: Any) -> FunctionType:
        if id(function.__globals__) not in self._copies:
            self._keep(function.__globals__, _Globals(function.__globals__, self))
        originals = function.__closure__ or ()
        unfilled = [cell for cell in originals if id(cell) not in self._copies]
        cells = tuple(map(self.copy, originals))
        twin = FunctionType(function.__code__, self.copy(function.__globals__), closure=cells)
        self._keep(function, twin)  # first, since it may refer to itself
        for cell in unfilled:
            self.copy(cell).cell_contents = self.copy(cell.cell_contents)
        twin.__defaults__ = self.copy(function.__defaults__)
        twin.__kwdefaults__ = self.copy(function.__kwdefaults__)
        vars(twin).update(self.copy(vars(function)))
        return twin


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any], copier: _Copier) -> None:
        # An import gets a copy of a module that is loaded already.
        super().__init__(
            __builtins__={"__import__": lambda name, *_: copier.copy(sys.modules[name])}
        )
        self._original, self._copier = original, copier

    def __missing__(self, name: str) -> Any:
        found = self._original[name] if name in self._original else getattr(builtins, name)
        return self.setdefault(name, self._copier.copy(found))


class _Attributes:
    """Stands for an object, a class or a module: keeps what is written, and copies what is read."""

    def __init__(self, original: Any, copier: _Copier) -> None:
        self.__original, self.__copier = original, copier

    def __getattr__(self, name: str) -> Any:
        original, copy = self.__original, self.__copier.copy
        self.__refuse_own("__getattr__")
        found = inspect.getattr_static(original, name)  # which runs none of its code
        owner = original if isinstance(original, type) else type(original)
        of_class = owner is not original and found is inspect.getattr_static(owner, name, self)
        if isinstance(found, staticmethod):
            twin = copy(found.__func__)
        elif isinstance(found, classmethod):
            twin = MethodType(copy(found.__func__), copy(owner))
        elif of_class and isinstance(found, FunctionType):
            twin = MethodType(copy(found), self)
        elif of_class and isinstance(found, property):
            return copy(found.fget)(self)
        elif of_class:  # so all instances share it
            return getattr(copy(owner), name)
        else:
            twin = copy(found)
        return vars(self).setdefault(name, twin)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(self.__original, type):
            raise SharedStateError(self.__original.__qualname__)
        return self.__getattr__("__call__")(*arguments, **keywords)

    def __bool__(self) -> bool:
        self.__refuse_own("__bool__", "__len__")
        return True

    def __eq__(self, other: object) -> bool:
        self.__refuse_own("__eq__")
        return self is other

    __hash__ = object.__hash__

    def __refuse_own(self, *methods: str) -> None:
        """Where the original has a method of its own, Python's default would answer wrongly."""
        kind = type(self.__original)
        if any(getattr(kind, name, None) is not getattr(object, name, None) for name in methods):
            raise SharedStateError(f"a {kind.__name__}")


def _is_stateless(value: Any) -> bool:
    kind = type(value)
    if kind is np.ufunc:  # one from frompyfunc calls the user's code
        return vars(np).get(value.__name__) is value
    if kind in _IMMUTABLE or id(value) in _STATELESS or issubclass(kind, np.number):
        return True
    return kind in (BuiltinFunctionType, type) and value.__module__ in _STATELESS_MODULES

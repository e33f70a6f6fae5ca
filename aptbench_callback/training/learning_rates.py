"""Reads a run's learning rates ahead of training, for its forecast."""

import builtins
import inspect
import sys
from collections import ChainMap, namedtuple
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR

from aptbench_callback.base.errors import describe

Rates = list[tuple[int, float]]
_MOST_PLANNED_RATES = 1000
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
        if not (rate_at := _copy_schedule(getattr(scheduler, "scheduler", scheduler), wanted)):
            return [], None
        if (rates := _sample(rate_at, last_step)) == _sample(rate_at, last_step):
            return rates, None
        problem = "its rates depend on how often it has been called"
    except SharedStateError as shared:
        problem = f"it uses {shared}, which a copy would share with training"
    except Exception as error:
        problem = f"a copy of it fails ({describe(error)})"
    return [], f"the scheduler cannot be read ahead: {problem}. Use only plain numbers in it."


def _copy_schedule(scheduler: Any, wanted: bool) -> Callable[[int], float] | None:
    if wanted and hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's
        ahead = _Copier().copy(scheduler)

        def rate_at(step: int) -> float:
            ahead.last_batch_iteration = step
            return ahead.get_lr()[0]

        return rate_at
    if getattr(type(scheduler), "get_lr", None) is not LambdaLR.get_lr:
        return None
    base, factor = float(scheduler.base_lrs[0]), scheduler.lr_lambdas[0]
    module = getattr(getattr(factor, "func", factor), "__module__", "")
    if not wanted and module != "transformers.optimization":
        return None
    twin = _Copier().copy(factor)
    return lambda step: base * twin(step)


def _sample(rate_at: Callable[[int], float], last_step: int) -> Rates:
    steps = sorted({*range(0, last_step, last_step // _MOST_PLANNED_RATES + 1), last_step})
    return [(step, float(rate_at(step))) for step in steps]


class SharedStateError(BaseException):
    """No `Exception`, so that the copied code cannot catch it and go on another way."""


class _Copier:
    """Unlike `deepcopy`, it copies closures and globals too, and runs none of the user's code."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, which keeps its id taken

    def copy(self, value: Any, make: Callable[[Any], Any] | None = None) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value, (make or self._new)(value)
        return self._copies[id(value)][1]

    def _new(self, value: Any) -> Any:
        kind, copy = type(value), self.copy
        if _is_stateless(value):
            return value
        if kind in (list, tuple, set, frozenset):
            return kind(map(copy, value))
        if kind is dict:
            return {copy(key): copy(entry) for key, entry in value.items()}
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return namedtuple("Copy", kind._fields)(*map(copy, value))
        if kind is np.ndarray and not value.dtype.hasobject:
            return value.copy()
        if kind is torch.Tensor:
            return value.numpy(force=True).copy()
        if kind is partial:
            return partial(copy(value.func), *copy(value.args), **copy(value.keywords))
        if kind is MethodType:
            return MethodType(copy(value.__func__), copy(value.__self__))
        if kind is CellType:
            return CellType(copy(value.cell_contents))
        if kind is FunctionType:
            scope = copy(value.__globals__, lambda own: _Globals(own, copy))
            twin = FunctionType(value.__code__, scope, closure=copy(value.__closure__))
            twin.__defaults__ = copy(value.__defaults__)
            twin.__kwdefaults__ = copy(value.__kwdefaults__)
            vars(twin).update(copy(vars(value)))
            return twin
        if value is print:
            return lambda *_, **__: None
        # What is written in C keeps its state out of reach, as files and random generators do.
        in_c = inspect.isroutine(value) or inspect.isdatadescriptor(value)
        if in_c or issubclass(kind, (*_IMMUTABLE, list, tuple, dict, set, Iterator)):
            raise SharedStateError(getattr(value, "__qualname__", f"a {kind.__name__}"))
        return _Attributes(value, copy)


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any], copy: Callable[[Any], Any]) -> None:
        # An import gets a copy of a module that is loaded already.
        super().__init__(__builtins__={"__import__": lambda name, *_: copy(sys.modules[name])})
        self._original, self._copy = ChainMap(original, vars(builtins)), copy

    def __missing__(self, name: str) -> Any:
        return self._copy(self._original[name])


class _Attributes:
    """Stands for an object, a class or a module: keeps what is written, and copies what is read."""

    def __init__(self, original: Any, copy: Callable[[Any], Any]) -> None:
        self.__original, self.__copy = original, copy

    def __getattr__(self, name: str) -> Any:
        original, copy = self.__original, self.__copy
        if hasattr(type(original), "__getattr__"):  # what it would answer is unknown
            self.__refuse()
        found = inspect.getattr_static(original, name)  # which runs none of its code
        if isinstance(found, property):
            return copy(found.fget)(self)
        if isinstance(found, staticmethod):
            return copy(found.__func__)
        if name in vars(original):
            return copy(found)
        if isinstance(found, FunctionType):
            return MethodType(copy(found), self)
        return getattr(copy(type(original)), name)  # all instances share it

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__getattr__("__call__")(*arguments, **keywords)

    def __refuse(self, *_: Any) -> NoReturn:
        raise SharedStateError(f"a {type(self.__original).__name__}")

    __bool__ = __eq__ = __refuse  # Python's defaults could answer wrongly


def _is_stateless(value: Any) -> bool:
    kind = type(value)
    if kind is np.ufunc:  # one from frompyfunc calls the user's code
        return vars(np).get(value.__name__) is value
    if kind in _IMMUTABLE or id(value) in _STATELESS or issubclass(kind, np.number):
        return True
    return kind in (BuiltinFunctionType, type) and value.__module__ in _STATELESS_MODULES

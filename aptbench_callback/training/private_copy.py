"""A copy of a user's function or object that can be run without changing the original.

`copy.deepcopy` will not do: it shares functions, classes and modules, and with them closures,
globals and class attributes. Here each of those is copied when the running copy first reads it.
Whatever is not known to be copyable or stateless raises, so the copy never holds an original.
"""

import builtins
import inspect
import sys
from collections import deque, namedtuple
from collections.abc import Iterator
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

_IMMUTABLE = (type(None), bool, int, float, str, bytes, range, slice)
_STATELESS_MODULES = ("math", "_bisect", "_operator", "itertools")
_BUILTINS = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, getattr, hasattr, int),
    *(isinstance, iter, len, list, map, max, min, next, pow, range, reversed, round, set, sorted),
    *(str, sum, tuple, zip),
)
_NUMPY = (np.array, np.asarray, np.clip, np.cumsum, np.interp, np.searchsorted, np.where)
_STATELESS = {id(function) for function in (*_BUILTINS, *_NUMPY)}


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

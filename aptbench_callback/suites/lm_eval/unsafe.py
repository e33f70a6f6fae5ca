"""Finds tasks that could run what the model wrote. The harness does not mark them all.

This reads a task's own code, and no library's. It catches accidents, and is no sandbox.
"""

import builtins
import dis
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

_RUNNERS = (eval, exec, os.system, os.popen)
_RUNNING_MODULES = ("subprocess", "runpy")
_RUNNING_NAMES = {"parse_expr", "sympify", *_RUNNING_MODULES}  # SymPy's two call `eval`
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def is_marked(config: dict[str, Any]) -> bool:
    names = [m.get("metric") for m in config.get("metric_list") or [] if isinstance(m, dict)]
    return bool(config.get("unsafe_code")) or "code_eval" in names


def running_calls(*roots: Any) -> Iterator[str]:
    """Where these functions and classes, or those that they use, run text or a program."""
    waiting, seen = list(roots), dict[int, Any]()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value  # kept, so that no other object gets its id
        waiting += _parts(value)
        if inspect.isfunction(value) and _is_own(value):
            for name, used in _uses(value):
                if name in _RUNNING_NAMES or _runs(used):
                    yield f"its function {value.__name__} uses {name}"
                waiting.append(used)


def _uses(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Each name in it, with anything that it may stand for: a global, or a part of a module."""
    codes, scope = [function.__code__], vars(builtins) | function.__globals__
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    names = [name for code in codes for name in code.co_names]
    yield from ((name, None) for name in names)
    modules: list[Any] = []
    for instruction in (i for code in codes for i in dis.get_instructions(code)):
        if instruction.opname in ("LOAD_GLOBAL", "IMPORT_NAME"):
            where = scope if instruction.opname == "LOAD_GLOBAL" else sys.modules
            yield instruction.argval, (used := where.get(instruction.argval))
            modules += [used] * inspect.ismodule(used)
    yield from ((name, vars(module).get(name)) for module in modules for name in names)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.isclass(value):
        return [dict(vars(base)) for base in value.__mro__ if _is_own(base)]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    parts = [type(value), inspect.getattr_static(value, "__wrapped__", None)]
    if isinstance(value, staticmethod | classmethod):
        parts.append(value.__func__)
    for cell in (inspect.isfunction(value) and value.__closure__) or ():
        with suppress(ValueError):  # an empty cell
            parts.append(cell.cell_contents)
    return parts


def _runs(value: Any) -> bool:
    is_callable = inspect.isfunction(value) or inspect.isclass(value)
    return any(value is runner for runner in _RUNNERS) or (
        is_callable and (value.__module__ in _RUNNING_MODULES or value.__name__ in _RUNNING_NAMES)
    )


def _is_own(value: Any) -> bool:
    module = value.__module__ or ""
    if module.startswith("lm_eval."):
        return module.startswith("lm_eval.tasks.")
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and not file.startswith(_LIBRARIES)

from importlib import import_module
from typing import Any

from aptbench_callback.base.errors import UsageError


def import_extra(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"aptbench build needs {module} for {purpose}. Install it with "
            "`pip install 'aptbench-callback[build]'`, or `pip install '.[build]'` in a checkout."
        ) from error

"""APTBench curves beside loss. The names in `__all__` are the whole public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from aptbench_callback.base.errors import UsageError

if TYPE_CHECKING:
    from aptbench_callback.callback import APTBenchCallback
    from aptbench_callback.monitor import APTBenchMonitor

__all__ = ["APTBenchCallback", "APTBenchMonitor", "UsageError"]

_NEED_TORCH = {"APTBenchCallback": "callback", "APTBenchMonitor": "monitor"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)

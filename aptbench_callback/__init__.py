"""APTBench curves beside loss. The names in `__all__` are the whole public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from aptbench_callback.base.errors import UsageError

if TYPE_CHECKING:
    from aptbench_callback.api import evaluate
    from aptbench_callback.callback import APTBenchCallback
    from aptbench_callback.monitor import APTBenchMonitor
    from aptbench_callback.reports.results_tables import compare, load_results
    from aptbench_callback.suites.ladder.transcript import ladder_preamble, ladder_transcripts

__all__ = [
    "APTBenchCallback",
    "APTBenchMonitor",
    "UsageError",
    "compare",
    "evaluate",
    "ladder_preamble",
    "ladder_transcripts",
    "load_results",
]

# Imported on first use, so that the command line starts quickly and without torch.
_MODULES = {
    "APTBenchCallback": "callback",
    "APTBenchMonitor": "monitor",
    "evaluate": "api",
    "compare": "reports.results_tables",
    "load_results": "reports.results_tables",
    "ladder_preamble": "suites.ladder.transcript",
    "ladder_transcripts": "suites.ladder.transcript",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

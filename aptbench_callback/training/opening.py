"""What happens before the first step. All ranks leave it together, with the same outcome."""

import socket
import time
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aptbench_callback.base.background import in_background
from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.training.coordinator import Coordinator
from aptbench_callback.training.distributed import Ranks, wait_while
from aptbench_callback.training.placement import place, training_gpus, visible_gpus
from aptbench_callback.training.trainer_info import TrainerInfo
from aptbench_callback.weights.shards import find_shards, unwrap

_FILE_VISIBLE_WITHIN_S = 10
_SHORTEST_LIMIT_S = 180  # more than the lead waits for its sidecar


@dataclass(frozen=True)
class RunContext:
    lead: Coordinator | None  # on rank 0
    spool: Path
    attempt: int
    has_start: bool
    gathers: bool


def open_run(
    settings: Settings,
    model: Any,
    tokenizer: Any,
    step: int,
    ranks: Ranks,
    host: TrainerInfo,
) -> RunContext | None:
    """Raises a user's mistake on every rank. After any other fault, returns None."""
    if not hasattr(getattr(unwrap(model), "config", None), "to_json_string"):
        raise UsageError(f"The model must be a transformers model, not {type(model).__name__}.")
    if not hasattr(tokenizer, "save_pretrained"):
        raise UsageError("tokenizer: pass tokenizer=, or give the Trainer a processing_class.")
    shards = find_shards(model, ranks.rank, ranks.world)
    node, own = socket.gethostname(), training_gpus(model, uses_all=host.uses_all_gpus)
    taken = {
        gpu for name, gpus in ranks.all_gather_json([node, own]) if name == node for gpu in gpus
    }

    def open_as_lead() -> Coordinator | None:
        if ranks.rank:
            return None
        exports = settings.mode == "export"
        devices = [] if exports else place(settings.sidecar, visible_gpus(), own, taken)
        return Coordinator(settings, unwrap(model), tokenizer, shards, devices, step, host)

    opened = in_background(open_as_lead)  # a download can outlast the process group's timeout
    deadline = time.monotonic() + max(settings.sidecar.timeout_s, _SHORTEST_LIMIT_S)
    wait_while(lambda: ranks.all_reduce_max(not opened.done() and time.monotonic() < deadline)[0])
    lead: Coordinator | None = None
    news: dict[str, Any] = {}
    if not opened.done() and ranks.rank == 0:
        opened.add_done_callback(_close_late_lead)
        news = {"error": "the items and the run folder were not ready in sidecar.timeout_s."}
    elif error := opened.exception():
        news = {"error": describe(error), "mistake": isinstance(error, UsageError)}
    elif lead := opened.result():
        news = {"run": str(lead.run.path), "has_start": lead.has_start}
        news |= {"attempt": lead.attempt.number, "started": lead.attempt.started.isoformat()}
    news = ranks.all_gather_json(news)[0]
    if news.get("mistake"):
        raise UsageError(news["error"])
    if "error" in news:
        if ranks.rank == 0:
            logger.warning(f"Nothing will be evaluated, and training goes on: {news['error']}")
        return None
    run = RunFolder(Path(news["run"]))
    unseen, unknown = ranks.all_reduce_max(
        not _sees(run, news["attempt"], news["started"]),
        any(shard.local is None for shard in shards),
    )
    if lead and (unseen or unknown):
        why = f"Not all ranks see {run.path}" if unseen else "This layout of weights is unfamiliar"
        logger.warning(
            f"{why}, so rank 0 gathers each snapshot, and training pauses for its writes."
        )
    return RunContext(lead, run.spool, news["attempt"], news["has_start"], bool(unseen or unknown))


def _close_late_lead(opened: Future[Coordinator | None]) -> None:
    if not opened.exception() and (lead := opened.result()):
        lead.collector.close()


def _sees(run: RunFolder, attempt: int, started: str) -> bool:
    """Whether this rank's folder is the one that rank 0 has just written to."""
    deadline = time.monotonic() + _FILE_VISIBLE_WITHIN_S
    while not (seen := run.holds(attempt, started)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return seen

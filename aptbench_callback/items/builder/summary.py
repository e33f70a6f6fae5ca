"""Says what a build left out, and why."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from aptbench_callback.base.log import logger
from aptbench_callback.items.builder.endpoint import Endpoint
from aptbench_callback.items.builder.intake import FileReport
from aptbench_callback.items.builder.tasks import BuiltTask
from aptbench_callback.items.builder.text import clean
from aptbench_callback.items.tasks import ABILITIES

_REASONS_SHOWN = 20
_FEW_CLUSTERS = 10


def log_runs(reports: Sequence[FileReport]) -> None:
    by_reason: dict[str, list[FileReport]] = defaultdict(list)
    for report in reports:
        for reason in report.left_out:
            by_reason[reason].append(report)
    for reason, own in list(by_reason.items())[:_REASONS_SHOWN]:
        count = sum(report.left_out[reason] for report in own)
        more = f" and {len(own) - 1:,} more" if len(own) > 1 else ""
        logger.warning(clean(f"Left out {count:,} in {own[0].file}{more}: {reason}."))
    if len(by_reason) > _REASONS_SHOWN:
        logger.warning("More was left out for other reasons, which --json lists.")


def log_tasks(tasks: Sequence[BuiltTask]) -> None:
    reasons = sum((task.left_out for task in tasks), Counter[str]())
    if reasons:
        listed = "; ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common())
        logger.info(f"Questions left out: {listed}.")
    if not (filled := [task for task in tasks if task.rows]):
        logger.warning("No items were built.")
        return
    if bare := [task.form.task.name for task in filled if not task.shots]:
        logger.warning(
            f"No run could be spared to give shots to {', '.join(bare)}. "
            "Base models often misread a question without them."
        )
    if absent := [name for name in ABILITIES if all(t.form.ability != name for t in filled)]:
        logger.warning(f"These runs give no {' or '.join(absent)} items.")
    if (clusters := len({row.run.cluster for t in filled for row in t.rows})) < _FEW_CLUSTERS:
        logger.warning(
            f"Runs of different tasks behind these items: {clusters}. "
            "Scores on so few say little about other tasks."
        )


def log_requests(endpoint: Endpoint) -> None:
    logger.info(
        f"The LLM answered {endpoint.answered:,} requests, and {endpoint.reused:,} replies were "
        f"reused. Cut off at max_tokens, which --llm-options can raise: {endpoint.cut_off:,}."
    )
    if endpoint.failed:
        logger.warning(
            f"{endpoint.failed:,} requests failed: {endpoint.last_failure} "
            "Run the same command again to add their items."
        )

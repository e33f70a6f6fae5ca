"""A W&B workspace with loss and the abilities side by side."""

from typing import Any

from aptbench_callback.base.errors import UsageError
from aptbench_callback.items.tasks import ABILITIES
from aptbench_callback.suites.base import BPB
from aptbench_callback.trackers.metrics import AXIS, TOKENS

_TRAINERS_AXES = {"step": "train/global_step", "tokens": "train/num_input_tokens_seen"}
_HEALTH = ("pause_s", "lag_steps", "time_share", "unreadable")


def build_workspace(entity: str, project: str, *, by: str, loss: str, loss_axis: str | None) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise UsageError("workspace needs: pip install 'aptbench-callback[wandb]'.") from error
    axis = AXIS if by == "step" else TOKENS

    def plot(title: str, *keys: str, x: str = axis) -> Any:
        return panels.LinePlot(title=title, x=x, y=list(keys))

    def section(name: str, plots: list[Any], *, is_open: bool) -> Any:
        layout = workspaces.SectionLayoutSettings(columns=4, rows=(len(plots) + 3) // 4)
        return workspaces.Section(name=name, panels=plots, is_open=is_open, layout_settings=layout)

    def abilities(suffix: str) -> list[Any]:
        return [plot(key + suffix, f"aptbench/{key}{suffix}") for key in ABILITIES]

    def gap(key: str) -> Any:
        return plot(key, *(f"aptbench_baseline/{key}{end}" for end in ("", "_low", "_high")))

    curves = [plot("loss", loss, x=loss_axis or _TRAINERS_AXES[by]), *abilities(BPB)]
    curves += [plot("overall", "aptbench/overall"), *abilities("")]
    gaps = [gap(key + BPB) for key in ("overall", *ABILITIES)]
    health = [plot(name, f"aptbench_health/{name}") for name in _HEALTH]
    sections = [
        section("Loss and abilities", curves, is_open=True),
        section("This run minus its baseline", gaps, is_open=False),
        section("Cost and health", health, is_open=False),
    ]
    return workspaces.Workspace(entity=entity, project=project, name="APTBench", sections=sections)


def save_workspace(workspace: Any) -> str:
    """Returns its address. The project's other views stay as they are."""
    import wandb

    if (mode := wandb.setup().settings.mode) in ("offline", "dryrun", "disabled"):
        raise UsageError(f"W&B is {mode} here, and a workspace lives on its server. See --dry-run.")
    try:
        return workspace.save().url
    except Exception as error:  # its client raises many kinds
        raise UsageError(f"W&B did not save the workspace: {error}") from error

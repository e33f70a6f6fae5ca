"""Every setting, with its default, its help text and its bounds."""

import math
import re
from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

from aptbench_callback.base.errors import UsageError

DEFAULT_EVERY_STEPS = 1000
FIT_WINDOW = 4096

# These would open a port, put a secret in the run folder, or contradict one of our own settings.
_RESERVED_VLLM_ARGS = frozenset(
    {"host", "port", "uds", "api_key", "hf_token", "model", "dtype", "max_model_len"}
    | {"trust_remote_code"}
)


def _setting(default: Any, help: str, *, scope: str, **bounds: Any) -> Any:
    """`scope` groups the settings that one kind of command takes as flags."""
    return field(default=default, metadata={"help": help, "scope": scope, **bounds})


@dataclass
class SidecarSettings:
    devices: list[int] | None = _setting(
        None, "GPUs to score on, numbered as in CUDA_VISIBLE_DEVICES.", scope="model"
    )
    python: str | None = _setting(
        None, "The interpreter of another environment that holds vLLM.", scope="model"
    )
    vllm_args: dict[str, Any] | None = _setting(
        None, "More options for `vllm serve`, such as {max_num_seqs: 64}.", scope="model"
    )
    memory_gb: float | None = _setting(
        None, "Memory for scoring, beyond the weights.", scope="model", above=0
    )
    timeout_s: float = _setting(
        1200.0, "Seconds without progress after which scoring is hung.", scope="model", above=0
    )
    restarts: int = _setting(
        3, "Restarts of a failed sidecar before giving up.", scope="sidecar", above=-1
    )
    share: float | None = _setting(
        None, "Share a training GPU, using this fraction of its memory.", scope="training", above=0
    )
    final_wait_s: float = _setting(
        600.0, "Seconds to wait for results after the last step.", scope="training", above=-1
    )


@dataclass
class EarlyStopSettings:
    rule: str | None = _setting(
        None, "What ends the run early.", scope="stop", choices=("plateau", "target", "futility")
    )
    key: str = _setting("overall_bpb", "The score that the rule reads.", scope="stop")
    min_delta: float | None = _setting(
        None, "The least gain a window, or gap to the baseline, that matters.", scope="stop"
    )
    target: float | None = _setting(None, "The score to reach.", scope="stop")
    patience: int = _setting(5, "Evaluations in a window.", scope="stop", above=0)
    warmup_steps: int = _setting(
        0, "Evaluations up to this step are ignored.", scope="stop", above=-1
    )
    warn_only: bool = _setting(False, "Raise an alert, and go on training.", scope="training")


@dataclass
class Settings:
    every_steps: int | None = _setting(
        None, "Steps between evaluations.", scope="training", above=0
    )
    every_tokens: int | None = _setting(
        None, "Tokens between evaluations.", scope="training", above=0
    )
    tokens_per_step: int | None = _setting(
        None, "Tokens in one optimizer step, over all ranks.", scope="model", above=0
    )
    items: str = _setting("official", "official, builtin, none, or a folder.", scope="items")
    tasks: list[str] | None = _setting(
        None, "Task names, globs, abilities or domains. Default: all.", scope="items"
    )
    exclude: str | None = _setting(
        None, "A file of items to leave out, as `items audit` writes.", scope="prompts"
    )
    limit: int | None = _setting(
        None, "At most this many items a task, or episodes a tier.", scope="prompts", above=0
    )
    rows: str | None = _setting(None, "START:STOP, a slice of each task's rows.", scope="prompts")
    protocol: str = _setting(
        "fit",
        "The paper's prompts, or as many shots as the window holds.",
        scope="prompts",
        choices=("fit", "official"),
    )
    max_context: int | None = _setting(
        None,
        "The window. Default: the model's; under fit, at most 4,096.",
        scope="prompts",
        above=0,
    )
    rank_options: bool = _setting(
        False, "Also rank each row's options by bits per byte.", scope="prompts"
    )
    likelihood_only: bool = _setting(
        False, "Score likelihoods alone, and generate nothing.", scope="prompts"
    )
    ladder: bool = _setting(False, "Also score the tool-use ladder.", scope="model")
    chat: bool = _setting(False, "Play the ladder through the chat template.", scope="model")
    trust_remote_code: bool = _setting(False, "Let the model's own code run.", scope="prompts")
    control: str | None = _setting(
        None, "A text file whose bits per byte is scored too.", scope="model"
    )
    backend: str = _setting(
        "auto", "What runs the model.", scope="model", choices=("auto", "vllm", "transformers")
    )
    dtype: str = _setting(
        "auto", "The precision of scoring.", scope="model", choices=("auto", "float32", "bfloat16")
    )
    mode: str = _setting(
        "async",
        "Whether training goes on, waits for each result, or only exports.",
        scope="training",
        choices=("async", "blocking", "export"),
    )
    export_limit_gb: float = _setting(
        200.0, "The most that unscored exports may take on disk.", scope="training", above=0
    )
    min_free_gb: float | None = _setting(
        None, "Disk space that snapshots must leave free.", scope="training", above=-1
    )
    output_dir: str | None = _setting(None, "The run folder.", scope="training")
    baseline: str | None = _setting(None, "A run folder to measure this run against.", scope="stop")
    sidecar: SidecarSettings = field(default_factory=SidecarSettings)
    early_stop: EarlyStopSettings = field(default_factory=EarlyStopSettings)

    @property
    def row_slice(self) -> slice:
        start, stop = (self.rows or ":").split(":")
        return slice(int(start) if start else None, int(stop) if stop else None)

    @property
    def blocks(self) -> bool:
        return self.mode == "blocking" or self.sidecar.share is not None


def walk(settings: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """The dotted name, definition and value of each setting."""
    for definition in fields(settings):
        value = getattr(settings, definition.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{definition.name}.")
        else:
            yield prefix + definition.name, definition, value


def validate(settings: Settings) -> None:
    for name, definition, value in walk(settings):
        choices, above = definition.metadata.get("choices"), definition.metadata.get("above")
        if choices and value is not None and value not in choices:
            raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        if above is not None and value is not None and not value > above:
            bound = "more than 0" if above == 0 else "0 or more"
            raise UsageError(f"{name} must be {bound}, not {value}.")
        if value in ([], ""):
            raise UsageError(f"{name} is empty. Leave it out to get the default.")
    if settings.every_steps and settings.every_tokens:
        raise UsageError("Set every_steps or every_tokens, not both.")
    if settings.rows is not None and not re.fullmatch(r"\d*:\d*", settings.rows):
        raise UsageError(
            f'rows must be START:STOP, not {settings.rows!r}. In YAML, quote it: "10:20".'
        )
    if settings.items == "none" and not settings.ladder:
        raise UsageError("items=none leaves nothing to score. It is for use with ladder.")
    if settings.chat and not settings.ladder:
        raise UsageError("chat applies only to the ladder: APTBench's prompts are plain text.")
    _validate_sidecar(settings)
    _validate_early_stop(settings)


def _validate_early_stop(settings: Settings) -> None:
    stop = settings.early_stop
    if stop.rule is None:
        if stop.min_delta is not None or stop.target is not None:
            raise UsageError("early_stop.rule is missing: plateau, target or futility.")
        return
    needed = "target" if stop.rule == "target" else "min_delta"
    value = getattr(stop, needed)
    if value is None:
        raise UsageError(f"The {stop.rule} rule needs early_stop.{needed}, in units of {stop.key}.")
    if not math.isfinite(value) or value < 0 or (stop.rule == "plateau" and not value):
        raise UsageError(f"early_stop.{needed} must be a positive number, not {value}.")
    if stop.rule == "futility" and settings.baseline is None:
        raise UsageError("The futility rule needs baseline, the folder of a run to keep up with.")


def _validate_sidecar(settings: Settings) -> None:
    sidecar = settings.sidecar
    devices = sidecar.devices or []
    if len(set(devices)) < len(devices) or min(devices, default=0) < 0:
        raise UsageError(f"sidecar.devices must be distinct GPU numbers, not {devices}.")
    if sidecar.share is not None and sidecar.share >= 1:
        raise UsageError(f"sidecar.share is a fraction below 1, such as 0.2, not {sidecar.share}.")
    if sidecar.share is not None and settings.mode == "export":
        raise UsageError("sidecar.share has no meaning with mode=export, which scores nothing.")
    for name in sidecar.vllm_args or {}:
        if name.lstrip("-").replace("-", "_") in _RESERVED_VLLM_ARGS:
            raise UsageError(
                f"sidecar.vllm_args cannot set {name}: the server's address and model are ours to "
                "choose, and max_context, dtype and trust_remote_code are settings of their own."
            )

"""Every setting, with its type, its default and its help text. pydantic validates them."""

import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

DEFAULT_EVERY_STEPS = 1000
FIT_CONTEXT = 4096
OFFICIAL_ITEMS = ("official", "official-24")

# These would open a port, put a secret in the run folder, or contradict one of our own settings.
_RESERVED_VLLM_ARGS = frozenset(
    {"host", "port", "uds", "api_key", "hf_token", "model", "dtype", "max_model_len"}
    | {"trust_remote_code"}
)


def _whole_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {value}")
    if re.fullmatch(r"0x[0-9a-fA-F_]+|0b[01_]+", str(value)):
        return int(value, 0)
    return float(value) if re.fullmatch(r"\d+\.?\d*[eE]\+?\d\d?", str(value)) else value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _comma_list(value: Any) -> list[str]:
    parts = (part.strip() for entry in _as_list(value) for part in str(entry).split(","))
    return [part for part in parts if part]


def _gpu(name: str) -> int | str:
    if re.fullmatch(r"[0-9]+", name):
        return int(name)
    if not re.fullmatch(r"(GPU|MIG)-[0-9a-f-]+", name):
        raise ValueError(f"must be a GPU's number, or its UUID from `nvidia-smi -L`, not {name!r}")
    return name


def _absolute(path: str) -> str:
    """Stored settings are read again from other folders. Links stay: a venv's python is one."""
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (pathlib's may raise)


def _path(*names: str) -> BeforeValidator:
    """`names` are words that are no paths."""

    def absolute(value: Any) -> str:
        if value == "" or isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
            raise ValueError(f"must be a path, not {value!r}")
        return str(value) if value in names else _absolute(str(value))

    return BeforeValidator(absolute)


def _named_files(value: Any) -> Any:
    """`NAME=PATH` entries, or a mapping. Plain paths are named after their files, unless alone."""
    if isinstance(value, Mapping):
        return value
    entries, named = _as_list(value), {}
    for entry in entries:
        name, path = "" if len(entries) == 1 else Path(str(entry)).stem, entry
        if (found := re.fullmatch(r"([\w.-]+)=(.+)", str(entry))) and not Path(found[0]).exists():
            name, path = found.groups()
        if name in named:
            raise ValueError(f"names two files {name!r}. Write each as NAME=PATH")
        named[name] = path
    return named


Count = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
PositiveCount = Annotated[int, Field(gt=0), BeforeValidator(_whole_number)]
Amount = Annotated[float, Field(ge=0)]
PositiveAmount = Annotated[float, Field(gt=0)]
FilePath = Annotated[str, _path()]
TrajectorySource = Annotated[str, _path("swe-verified", "tau-airline")]
Gpu = Annotated[int | str, BeforeValidator(_gpu)]
ControlName = Annotated[str, Field(pattern=r"^[^:@/]*$")]  # these signs divide keys
HarnessTask = Annotated[
    str, AfterValidator(lambda task: _absolute(task) if task.endswith((".yaml", ".yml")) else task)
]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
OneOrMore, CommaList = BeforeValidator(_as_list), BeforeValidator(_comma_list)
NotEmpty = Field(min_length=1)


def _setting(scope: str, default: Any = None, *, help: str) -> Any:
    """`scope` groups the settings that one kind of command takes as flags."""
    return Field(default, description=help, json_schema_extra={"scope": scope})


_items, _prompts = partial(_setting, "items"), partial(_setting, "prompts")
_model, _sidecar = partial(_setting, "model"), partial(_setting, "sidecar")
_stop, _training = partial(_setting, "stop"), partial(_setting, "training")


class _Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, defer_build=True, ser_json_inf_nan="strings"
    )


class SidecarSettings(_Group):
    devices: Annotated[list[Gpu], NotEmpty, CommaList] | None = _model(
        help="GPUs to score on, by number or UUID. Under Slurm, 0 is the job's first."
    )
    python: FilePath | None = _model(help="The interpreter of another environment that holds vLLM.")
    vllm_args: dict[str, Any] | None = _model(
        help="More options for `vllm serve`, such as {max_num_seqs: 64}."
    )
    memory_gb: PositiveAmount | None = _model(help="Memory for scoring, beyond the weights.")
    timeout_s: PositiveAmount = _model(
        1200.0, help="Seconds without progress after which scoring is hung."
    )
    restarts: Count = _sidecar(3, help="Restarts of a failed sidecar before giving up.")
    share: Annotated[float, Field(gt=0, lt=1)] | None = _training(
        help="Share a training GPU, using this fraction of its memory."
    )
    final_wait_s: Amount = _training(600.0, help="Seconds to wait for results after the last step.")

    @property
    def device_names(self) -> list[str] | None:
        return [str(device) for device in self.devices] if self.devices else None

    @field_validator("python", mode="before")
    @classmethod
    def _find_on_path(cls, python: Any) -> Any:
        return (isinstance(python, str) and shutil.which(python)) or python

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.devices and len(set(self.devices)) < len(self.devices):
            raise ValueError(f"sidecar.devices must be distinct GPUs, not {self.devices}.")
        if len({type(device) for device in self.devices or []}) > 1:
            raise ValueError("sidecar.devices must be all numbers or all UUIDs.")
        for name in self.vllm_args or {}:
            if name.lstrip("-").replace("-", "_") in _RESERVED_VLLM_ARGS:
                raise ValueError(
                    f"sidecar.vllm_args cannot set {name}. We choose the server's address and "
                    "model, and max_context, dtype and trust_remote_code are settings of their own."
                )
        return self


class EarlyStopSettings(_Group):
    rule: Annotated[Literal["plateau", "target", "futility", "forecast"], AnyCase] | None = _stop(
        help="What ends the run early."
    )
    key: Annotated[str, NotEmpty] = _stop("overall_bpb", help="The score that the rule reads.")
    min_delta: float | None = _stop(help="The smallest gain, or gap to the baseline, that matters.")
    target: float | None = _stop(help="The score to reach.")
    patience: PositiveCount = _stop(5, help="Evaluations that a rule looks at.")
    warmup_steps: Count = _stop(0, help="Evaluations up to this step are ignored.")
    warn_only: bool = _training(False, help="Raise an alert, and go on training.")

    @property
    def plain_key(self) -> str:
        return self.key.removeprefix("merged/")

    @property
    def needs_baseline(self) -> bool:
        return self.rule == "futility" or (self.rule == "forecast" and self.target is None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rule is None:
            if self.min_delta is not None or self.target is not None:
                raise ValueError("early_stop.rule is missing: plateau, target, futility, forecast.")
            return self
        if self.rule == "forecast" and (self.target is None) == (self.min_delta is None):
            raise ValueError(
                "The forecast rule needs either early_stop.target, or early_stop.min_delta and "
                "a baseline."
            )
        needed = "min_delta" if self.rule == "plateau" or self.needs_baseline else "target"
        if (value := getattr(self, needed)) is None:
            raise ValueError(
                f"The {self.rule} rule needs early_stop.{needed}, in units of {self.key}."
            )
        if not math.isfinite(value) or value < 0 or (self.rule == "plateau" and not value):
            raise ValueError(f"early_stop.{needed} must be a positive number, not {value}.")
        return self


class Settings(_Group):
    every_steps: PositiveCount | None = _training(help="Steps between evaluations.")
    every_tokens: PositiveCount | None = _training(help="Tokens between evaluations.")
    tokens_per_step: PositiveCount | None = _model(
        help="Tokens in one optimizer step, over all ranks."
    )
    items: Annotated[str, _path(*OFFICIAL_ITEMS, "builtin", "none")] = _items(
        "official", help="official, official-24, builtin, none, or a folder."
    )
    tasks: Annotated[list[str], NotEmpty, CommaList] | None = _items(
        help="Task names, globs, abilities or domains. Default: all."
    )
    trajectories: Annotated[list[TrajectorySource], NotEmpty, OneOrMore] | None = _items(
        help="Agent runs to score: swe-verified, tau-airline, files or folders."
    )
    outcomes: Annotated[list[FilePath], NotEmpty, OneOrMore] | None = _items(
        help="Files that say which of those runs succeeded."
    )
    lm_eval_tasks: Annotated[list[HarnessTask], NotEmpty, CommaList] | None = _model(
        help="Tasks of lm-evaluation-harness: names, or YAML files."
    )
    exclude: FilePath | None = _prompts(
        help="A file of items to leave out, as `items audit` writes."
    )
    limit: PositiveCount | None = _prompts(
        help="At most this many items a task, episodes a tier, or windows."
    )
    rows: str | None = _prompts(help="START:STOP, a slice of each task's rows.")
    protocol: Annotated[Literal["fit", "official"], AnyCase] = _prompts(
        "fit", help="As many shots as the context holds, or the paper's prompts."
    )
    max_context: PositiveCount | None = _prompts(
        help="The context length. Default: the model's; under fit, at most 4,096."
    )
    rank_options: bool = _prompts(False, help="Also rank each row's options by bits per byte.")
    likelihood_only: bool = _prompts(False, help="Score likelihoods alone, and generate nothing.")
    ladder: bool = _model(False, help="Also score the tool-use ladder.")
    chat: bool = _model(False, help="Play the ladder through the chat template.")
    trust_remote_code: bool = _prompts(False, help="Let the model's own code run.")
    control: (
        Annotated[dict[ControlName, FilePath], NotEmpty, BeforeValidator(_named_files)] | None
    ) = _model(help="A text file to score too, as PATH or NAME=PATH.")
    mix: dict[str, Annotated[Amount, Field(allow_inf_nan=False)]] | None = _model(
        help="The run's sources and their weights, such as {web: 0.7, code: 0.3}."
    )
    extensions: dict[str, dict[str, Any] | None] | None = _model(
        help="Installed extensions to use, each with its settings: {NAME: {…}}."
    )
    backend: Annotated[Literal["auto", "vllm", "transformers"], AnyCase] = _model(
        "auto", help="What runs the model."
    )
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], AnyCase] = _model(
        "auto", help="The precision of scoring."
    )
    mode: Annotated[Literal["async", "blocking", "export"], AnyCase] = _training(
        "async", help="Whether training goes on, waits, or only exports."
    )
    export_limit_gb: PositiveAmount = _training(
        200.0, help="The most that unscored exports may take on disk."
    )
    min_free_gb: Amount | None = _sidecar(help="Disk space that snapshots must leave free.")
    output_dir: FilePath | None = _training(help="The run folder.")
    baseline: FilePath | None = _stop(help="A run folder to measure this run against.")
    merge: Annotated[int, Field(gt=1), BeforeValidator(_whole_number)] | None = _sidecar(
        help="Also score the mean of this many of the last sets of weights."
    )
    data_changes: Annotated[list[PositiveCount], NotEmpty, CommaList] | None = _stop(
        help="Steps at which the training data changes. No forecast spans one."
    )
    leaks: bool = _training(False, help="Look for the scored text in training batches.")
    forecast: bool = _training(False, help="Log where the run will end, live.")
    sidecar: SidecarSettings = Field(default_factory=SidecarSettings)
    early_stop: EarlyStopSettings = Field(default_factory=EarlyStopSettings)

    def with_devices(self, devices: list[str] | None) -> Self:
        sidecar = self.sidecar.model_copy(update={"devices": devices and [*map(_gpu, devices)]})
        return self.model_copy(update={"sidecar": sidecar})

    def options(self, extension: str) -> dict[str, Any]:
        return (self.extensions or {}).get(extension) or {}

    @property
    def row_slice(self) -> slice:
        start, stop = (self.rows or ":").split(":")
        return slice(int(start) if start else None, int(stop) if stop else None)

    @property
    def controls(self) -> dict[str, str]:
        """Each control text's path, by name. A single file that was given no name has ""."""
        return self.control or {}

    @property
    def scores_after_full_context(self) -> bool:
        """Whether a request may score one token after a full window, as lm-eval's do."""
        return bool(self.lm_eval_tasks)

    @property
    def blocks(self) -> bool:
        return self.mode == "blocking" or self.sidecar.share is not None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.every_steps and self.every_tokens:
            raise ValueError("Set every_steps or every_tokens, not both.")
        if self.rows is not None and not re.fullmatch(r"\d*:\d*", self.rows):
            raise ValueError(f"rows must be START:STOP, not {self.rows!r}.")
        if self.mix is not None and not any(self.mix.values()):
            raise ValueError("mix needs a source with a weight above zero.")
        if self.outcomes and not self.trajectories:
            raise ValueError("outcomes has no meaning without trajectories.")
        if self.chat and not self.ladder:
            raise ValueError("chat applies only to the ladder: APTBench's prompts are plain text.")
        if self.sidecar.share is not None and self.mode == "export":
            raise ValueError("sidecar.share has no meaning with mode=export, which scores nothing.")
        if self.early_stop.needs_baseline and self.baseline is None:
            raise ValueError(
                f"The {self.early_stop.rule} rule needs baseline, a run folder to keep up with."
            )
        return self


def walk(group: type[BaseModel] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """The dotted name and the definition of each setting."""
    for name, field in group.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Group):
            yield from walk(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def in_scopes(*scopes: str) -> dict[str, FieldInfo]:
    wanted = [{"scope": scope} for scope in scopes]
    return {name: field for name, field in walk() if field.json_schema_extra in wanted}

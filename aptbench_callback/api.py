"""`evaluate`: scores one model from Python."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.base.processes import child_environment
from aptbench_callback.config.loading import Config, load_settings
from aptbench_callback.reports.results_tables import Results
from aptbench_callback.store.run_folder import RunFolder

_WRAPPERS = ("DataParallel", "DistributedDataParallel")
_ERROR = "aptbench: "  # how the command starts an error message


def evaluate(
    model: Any,
    config: Config = None,
    *,
    tokenizer: Any = None,
    step: int | None = None,
    model_config: str | os.PathLike[str] | None = None,
    convert: str | None = None,
    **overrides: Any,
) -> Results:
    """Scores a checkpoint's folder or URL, a hub model, or a transformers model in memory.

    `config` and `overrides` are those of `APTBenchCallback`. A model in memory needs a `tokenizer`.
    With `output_dir`, the result is also stored in that run folder, at `step`.
    `model_config` and `convert` are the command's flags, for a checkpoint in another format.

    This runs `aptbench eval` in a process of its own, so it leaves the caller's model and random
    state as they were, and keeps no GPU memory.
    """
    settings = load_settings(config, overrides)
    is_saved = isinstance(model, str | os.PathLike)
    with TemporaryDirectory(prefix="aptbench-") as name:
        scratch = Path(name)
        folder = Path(settings.output_dir or scratch / "run")
        given = settings.model_dump(exclude_unset=True) | {"output_dir": str(folder)}
        (scratch / "settings.yaml").write_text(yaml.safe_dump(given), encoding="utf-8")
        arguments = ["--json", f"--config={scratch / 'settings.yaml'}"]
        flags = {"step": step, "model-config": model_config, "convert": convert}
        arguments += [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
        while hasattr(model, "_orig_mod") or type(model).__name__ in _WRAPPERS:
            model = getattr(model, "_orig_mod", None) or model.module
        source = os.fspath(model) if is_saved else _save(model, tokenizer, scratch / "model")
        if isinstance(tokenizer, str | os.PathLike):
            arguments.append(f"--tokenizer={os.fspath(tokenizer)}")
        elif tokenizer is not None:
            from aptbench_callback.weights.tokenizer import save_tokenizer

            save_tokenizer(tokenizer, scratch / "tokenizer")
            arguments.append(f"--tokenizer={scratch / 'tokenizer'}")
        line = _run_eval([*arguments, "--", source], scratch / "result.json")
        run = RunFolder.open(folder)
        own = [e for e in run.stored() if (e.step, e.attempt) == (line["step"], line["attempt"])]
        label = settings.output_dir or (source if is_saved else type(model).__name__)
        return Results([(label, run, evaluation) for evaluation in own]).read_now()


def _save(model: Any, tokenizer: Any, folder: Path) -> str:
    from torch import distributed
    from torch.distributed.tensor import DTensor
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise UsageError(
            f"model must be a folder, a hub name or a transformers model, not a "
            f"{type(model).__name__}. Merge an adapter with merge_and_unload() first."
        )
    if tokenizer is None:
        raise UsageError("tokenizer: a model in memory needs one. Pass tokenizer=.")
    if any(
        isinstance(p, DTensor) or hasattr(p, "ds_id") or hasattr(p, "_fsdp_flattened") or p.is_meta
        for p in model.parameters()
    ):
        raise UsageError(
            "model: its weights are sharded or offloaded, so this process does not hold them all. "
            "Use APTBenchMonitor during training, or save the model and give its folder."
        )
    if distributed.is_initialized() and distributed.get_rank():  # transformers would save nothing
        raise UsageError("Call evaluate() on rank 0 only, for a model in memory.")
    own = type(model)
    if not own.__module__.startswith("transformers.") and not getattr(model, "_auto_class", None):
        logger.warning(
            f"{own.__name__} is rebuilt from its config: code that it overrides is not run. To run "
            "it, call register_for_auto_class() on it and set trust_remote_code."
        )
    # Saving writes to the configs, so it gets copies of those, around the same weights.
    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    if hasattr(model, "generation_config"):  # never used, and saving refuses an invalid one
        twin.generation_config = type(model.generation_config)()
    weights = {name.replace("_orig_mod.", ""): value for name, value in model.state_dict().items()}
    twin.save_pretrained(folder, state_dict=weights)
    return str(folder)


def _run_eval(arguments: list[str], result: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "aptbench_callback", "eval", *arguments]
    environment = child_environment(None) | {"PYTHONIOENCODING": "utf-8"}
    cause = ""
    with (
        result.open("wb") as output,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            env=environment,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        try:
            for line in process.stderr or ():  # passed on, as a notebook shows only sys.stderr
                if cause or line.startswith(_ERROR):
                    cause += line.removeprefix(_ERROR)
                else:
                    sys.stderr.write(line)
        except BaseException:
            process.kill()
            raise
    if code := process.returncode:
        kind = UsageError if code == 2 else EvaluationError
        raise kind(cause.strip() or f"The evaluation ended with status {code}. See the log above.")
    return json.loads(result.read_bytes())

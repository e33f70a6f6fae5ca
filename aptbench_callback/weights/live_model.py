"""What rank 0 writes about the model in training, and the sidecar's check of it."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import Stored, write_atomically
from aptbench_callback.base.log import logger
from aptbench_callback.weights.averaging import warning_for
from aptbench_callback.weights.derived import DERIVED_FILE, Derived, derived_problem
from aptbench_callback.weights.model_config import load_config
from aptbench_callback.weights.model_weights import choose_model, layout_problem
from aptbench_callback.weights.shards import Shard
from aptbench_callback.weights.tokenizer import load_tokenizer, save_tokenizer


class Layout(Stored):
    """The live model of a launch, which the sidecar must be able to rebuild."""

    model_class: str
    shapes: dict[str, tuple[int, ...]]


def describe_model(
    folder: Path, model: Any, tokenizer: Any, shards: Sequence[Shard], optimizer: Any
) -> None:
    shapes = {shard.name: shard.shape for shard in shards}
    Layout(model_class=type(model).__name__, shapes=shapes).write(folder / "layout.json")
    Derived.of(model).write(folder / DERIVED_FILE)
    config = copy.deepcopy(model.config)
    for owner in (model, config):
        if getattr(owner, "_auto_class", None):  # it has code of its own
            custom_object_save(owner, folder, config)
    write_atomically(folder / "config.json", config.to_json_string())
    save_tokenizer(tokenizer, folder)
    if warning := warning_for(optimizer, shards):
        logger.warning(warning)


def open_model(folder: Path, trust_remote_code: bool) -> tuple[Any, Any, list[str]]:
    """The config and tokenizer in a launch's model folder, and warnings about them."""
    config = load_config(folder, trust_remote_code)
    warnings = _check_layout(folder / "layout.json", config, trust_remote_code)
    return config, load_tokenizer(folder, trust_remote_code), warnings


def _check_layout(path: Path, config: Any, trust_remote_code: bool) -> list[str]:
    if not path.is_file():
        return []
    live = Layout.read(path)
    model, problem = choose_model(config, trust_remote_code, live.shapes, layout_problem)
    if problem:
        raise UsageError(
            f"This model cannot be exported rightly: {problem}. The sidecar rebuilds a causal "
            "language model from its config, so adapters, added heads, and pipeline or expert "
            "parallelism are not supported. Save checkpoints, and run `aptbench watch` on them."
        )
    if problem := derived_problem(path.parent, model):
        raise UsageError(problem)
    if not live.model_class.endswith(built := type(model).__name__):
        return [f"{live.model_class} is scored as a {built}: code that it overrides is not run."]
    return []

"""What rank 0 records about the model in training, for the sidecar to rebuild it by."""

import copy
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import init_empty_weights
from pydantic import BaseModel
from transformers.dynamic_module_utils import custom_object_save

from aptbench_callback.base.files import Stored, write_atomically
from aptbench_callback.base.log import logger
from aptbench_callback.weights.shards import Shard, module_prefixes, warning_for
from aptbench_callback.weights.tokenizer import save_tokenizer

DERIVED_FILE = "derived.json"  # beside the config, in a launch's folder and in each snapshot
_SAMPLED = 256  # numbers of a table
_NAMED = 3  # differences in a message
_STOCK_LAYERS = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Dropout, torch.nn.ModuleList)
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_NO_EFFECT = re.compile(
    # Only training, the loss or generation reads these.
    r"^_|training|drop|jitter|noise|loss|aux|checkpoint|cache|inplace|implementation|name_or_path"
    r"|dtype|init|_ids?$|_idx$|^max_(seq|position)"
    # Tensor parallelism divides these, and the weights' shapes bear them out.
    r"|heads?$|^(num|n)_(local_)?(experts|layers)|(vocab|hidden|intermediate|split|head)_size|embed_dim"
)
# What a counter, a flag or a running value starts at.
_BLANK = {"0", "-1", "None", "True", "False"}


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


class Table(BaseModel, ser_json_inf_nan="strings"):
    shape: tuple[int, ...]
    sample: list[float]


class Derived(Stored):
    """What a model computes with beside its weights, such as rotary tables and norm epsilons.

    The model in training derived them when it was built, and the sidecar derives them from the
    config. Either may have been edited since.
    """

    attributes: dict[str, str]
    tables: dict[str, Table]  # the buffers that no checkpoint holds

    @classmethod
    def of(cls, model: Any) -> Self:
        """Reads, and calls none of the model's code."""
        attributes, tables = {}, {}
        for module, prefix in module_prefixes(model).items():
            if type(module) in _STOCK_LAYERS:
                continue
            unsaved = module._non_persistent_buffers_set
            buffers = {name: value for name, value in module._buffers.items() if name in unsaved}
            own = {n: v for n, v in (vars(module) | buffers).items() if _has_effect(n)}
            # A dynamic table is rewritten to suit each input. Only then is the original read.
            if re.search("dynamic|longrope", str(own.get("rope_type"))):
                own = {n: v for n, v in own.items() if "original_" in n or "inv_freq" not in n}
            else:
                own = {n: v for n, v in own.items() if "original_" not in n}
            if type(module).__module__ in _ACTIVATIONS:
                attributes[prefix[:-1]] = type(module).__name__.removesuffix("Activation")
            for name, value in own.items():
                if text := _as_text(value):
                    attributes[prefix + name] = text
                # Not just any tensor: FSDP 1 leaves views of freed memory as attributes.
                is_table = name in module._buffers or "original_inv_freq" in name
                if is_table and type(value) is torch.Tensor and not value.is_meta:
                    tables[prefix + name] = _table(value)
        return cls(attributes=attributes, tables=tables)


_rebuilt: dict[tuple[type, str], Derived] = {}  # since a run's snapshots share a config


def derived_problem(folder: Path, skeleton: Any) -> str | None:
    """Where the model in training, as recorded there, differs from one built from its config."""
    if not (folder / DERIVED_FILE).is_file():
        return None
    live = Derived.read(folder / DERIVED_FILE)
    if (key := (type(skeleton), skeleton.config.to_json_string())) not in _rebuilt:
        with init_empty_weights(include_buffers=False):
            model = type(skeleton)(copy.deepcopy(skeleton.config))
        _rebuilt[key] = Derived.of(model)
    built, config = _rebuilt[key], skeleton.config.get_text_config()
    found = {}  # by attribute, so that a difference in every layer is named once
    for name, table in built.tables.items():
        if any(table.sample) and (difference := _difference(live.tables.get(name, table), table)):
            found[_leaf(name).removeprefix("original_")] = f"{name} {difference}"
    for name, value in built.attributes.items():
        is_state = value in _BLANK and not hasattr(config, _leaf(name))
        if (own := live.attributes.get(name, value)) != value and not is_state:
            found.setdefault(_leaf(name), f"{name} is {own}, but the config makes it {value}")
    if "inv_freq" in str([*found]):
        name = "rope_parameters" if getattr(config, "rope_parameters", None) else "rope_theta"
        rope = f"{name}, {getattr(config, name, None)}"
        found = {"": f"the rotary table does not follow from the config's {rope}"} | found
    if not found:
        return None
    more = f", and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
    return (
        f"The model in training is not the one that its config describes: "
        f"{'; '.join([*found.values()][:_NAMED])}{more}. Change a config before the model is "
        "built from it, and not afterwards."
    )


def _difference(live: Table, built: Table) -> str | None:
    if live.shape != built.shape:
        return f"has the shape {live.shape}, but the config makes it {built.shape}"
    ours, theirs = torch.tensor(live.sample), torch.tensor(built.sample)
    # Mixed precision rounds buffers, and a GPU's powers and sines are not quite a CPU's.
    rtol, atol = 1e-5, 1e-3 if len(live.shape) > 1 else 0
    for dtype in (torch.float16, torch.bfloat16):
        if any(numbers.to(dtype).float().equal(numbers) for numbers in (ours, theirs)):
            limits = torch.finfo(dtype)
            rtol, atol = limits.eps, max(atol, limits.eps * limits.smallest_normal)
    if (close := ours.isclose(theirs, rtol, atol, equal_nan=True)).all():
        return None
    return f"holds {ours[~close][0]:.6g} where the config gives {theirs[~close][0]:.6g}"


def _table(buffer: torch.Tensor) -> Table:
    numbers = (torch.view_as_real(buffer) if buffer.is_complex() else buffer).detach().reshape(-1)
    stride = len(numbers) // _SAMPLED | 1  # odd, so that it does not stay in one column
    return Table(shape=tuple(buffer.shape), sample=numbers[::stride].float().tolist())


def _as_text(value: Any) -> str | None:
    """None for what is no plain value."""
    if value is None or isinstance(value, bool | str):
        return str(value)
    if isinstance(value, int | float):
        return f"{value:.7g}"
    if isinstance(value, list | tuple) and len(value) <= _SAMPLED:
        parts = [_as_text(part) for part in value]
        return f"[{', '.join(map(str, parts))}]" if parts and all(parts) else None
    return None


@cache
def _has_effect(name: str) -> bool:
    return not _NO_EFFECT.search(name)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]

"""Checks a machine before a job is queued on it."""

import math
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from packaging.requirements import Requirement
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from aptbench_callback.backends.gpus import named_devices
from aptbench_callback.backends.vllm.options import tensor_parallel_size
from aptbench_callback.base.errors import EvaluationError, UsageError, describe
from aptbench_callback.config.loading import choose_context
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.plan import EvalPlan
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.monitor import APTBenchMonitor
from aptbench_callback.store.run_folder import RunFolder, versions
from aptbench_callback.training.placement import busy_gpus, visible_gpus
from aptbench_callback.weights.checkpoint_sources import locate
from aptbench_callback.weights.model_config import (
    count_parameters,
    load_config,
    model_context,
    skeletons,
)
from aptbench_callback.weights.model_weights import by_layer
from aptbench_callback.weights.sizing import GB, Sizing, export_dtype, host_bytes
from aptbench_callback.weights.tokenizer import has_tokenizer, load_tokenizer

Status = Literal["ok", "warning", "failed"]
_Outcome = tuple[Status, str]
_USUAL_GPU_BYTES, _MOST_GPUS = 80 * GB, 256
_VLLM_VERSION = "from importlib.metadata import version; print(version('vllm'))"


class Check(NamedTuple):
    check: str
    status: Status
    detail: str


def examine(name: str, settings: Settings, model: str | None) -> Check:
    try:
        return Check(name, *CHECKS[name](settings, model))
    except Exception as error:  # so that the other checks still run
        return Check(name, "failed", describe(error))


def _versions(settings: Settings, model: str | None) -> _Outcome:
    found = {"Python": platform.python_version(), **versions()}
    python = settings.sidecar.python or sys.executable
    asked = subprocess.run([python, "-c", _VLLM_VERSION], capture_output=True, text=True)
    if not asked.returncode:
        found["vllm"] = asked.stdout.strip()
    untested = [] if sys.platform == "linux" else [f"Training on {platform.system()} is untested."]
    for wanted in map(Requirement, metadata.requires("aptbench-callback") or []):
        try:
            version = found.get(wanted.name) or metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            if wanted.marker is None:
                return "failed", f"{wanted.name} is not installed."
            continue
        if not wanted.specifier.contains(version, prereleases=True):
            untested.append(f"{wanted.name} {version} is outside the tested {wanted.specifier}.")
    listed = ", ".join(f"{name} {version}" for name, version in found.items())
    return "warning" if untested else "ok", " ".join([f"{listed}.", *untested])


def _gpus(settings: Settings, model: str | None) -> _Outcome:
    visible, named = visible_gpus(), named_devices(settings.sidecar)
    cards = [torch.cuda.get_device_properties(index) for index in range(len(visible))]
    listed = "; ".join(
        f"{name}: {card.name}, {card.total_memory / GB:.0f} GB"
        for name, card in zip(visible, cards, strict=True)
    )
    status: Status = "ok"
    detail = f"{listed or 'None is visible'}."
    if busy := busy_gpus(visible):
        status, detail = "warning", f"{detail} Other processes use {', '.join(busy)}."
    if named:
        detail += f" The sidecar is to use {', '.join(named)}."
    elif not visible:
        status, detail = "warning", "None is visible, so scoring runs on the CPU."
    elif len(visible) == 1 and settings.sidecar.share is None and settings.mode != "export":
        status = "warning"
        detail += " With none to reserve, set sidecar.share or mode=export."
    if model is not None:
        gpu_bytes = min((card.total_memory for card in cards), default=_USUAL_GPU_BYTES)
        needed, needs = _scoring_needs(settings, model, gpu_bytes)
        status = "warning" if named and len(named) < needed else status
        detail += f" {needs}"
    return status, detail


def _scoring_needs(settings: Settings, model: str, gpu_bytes: int) -> tuple[float, str]:
    """How many GPUs hold the model, and a sentence on them and on host memory."""
    config = load_config(locate(model, weights=False), settings.trust_remote_code)
    sizes = dict(next(skeletons(config, settings.trust_remote_code)).named_parameters())
    dtype = export_dtype(settings, on_gpu=True) or "float32"
    itemsize = getattr(torch, dtype).itemsize
    max_context = choose_context(settings, model_context(config))
    layers = [sum(sizes[name].numel() for name in names) * itemsize for names in by_layer(sizes)]
    gpus = tensor_parallel_size(config, sum(layers), max_context, itemsize, gpu_bytes, _MOST_GPUS)
    cards = f"of {gpu_bytes / GB:.0f} GB"
    if gpus is None:
        return math.inf, f"No number of GPUs {cards} holds this model without pipeline parallelism."
    return gpus, (
        f"Scoring this model in {dtype} takes {gpus} GPU{'s' * (gpus > 1)} {cards}, and about "
        f"{host_bytes(max(layers), gpus) / GB:.0f} GB of host memory."
    )


def _items(settings: Settings, model: str | None) -> _Outcome:
    folder = locate(model, weights=False) if model else None
    if folder is None or not has_tokenizer(folder):
        items = open_items(settings.items, settings.tasks)
        rows = 0
        for task in items.tasks:
            items.template(task)
            rows += len(items.rows(task))
        hint = "Give --model a folder with a tokenizer" if model else "Give --model"
        return "ok", f"{rows:,} rows in {len(items.tasks)} tasks. {hint} to see what fits."
    trusted = settings.trust_remote_code
    config = load_config(folder, trusted)
    max_context = choose_context(settings, model_context(config))
    vocabulary = config.get_text_config().vocab_size
    plan = EvalPlan(settings, max_context, load_tokenizer(folder, trusted), vocabulary)
    detail = " ".join([f"In {max_context:,} tokens, {plan.summary}.", *plan.warnings])
    return "warning" if plan.warnings else "ok", detail


def _spool(settings: Settings, model: str | None) -> _Outcome:
    with _scratch(settings) as folder:
        free = shutil.disk_usage(folder).free
    detail = f"{Path(folder).parent} has {free / GB:,.1f} GB free."
    if model is None:
        return "ok", f"{detail} Give --model to see what it takes."
    config = load_config(locate(model, weights=False), settings.trust_remote_code)
    count = count_parameters(config, settings.trust_remote_code)
    on_gpu = bool(settings.sidecar.devices or visible_gpus())
    dtype = export_dtype(settings, on_gpu=on_gpu) or "float32"
    size = Sizing(count, count * getattr(torch, dtype).itemsize)
    one = size.snapshot_bytes
    most, reserve = size.most_bytes(settings), size.reserve_bytes(settings)
    detail += (
        f" A snapshot of {count / 1e9:,.2f}B parameters in {dtype} takes {one / GB:,.1f} GB of "
        f"disk, and as much host memory over all training ranks. Snapshots take up to "
        f"{most / GB:,.1f} GB, and must leave {reserve / GB:,.1f} GB (min_free_gb)."
    )
    if free < (1 + (settings.merge or 0)) * one + reserve:
        return "failed", detail
    return "warning" if free < most + reserve else "ok", detail


def _scoring(settings: Settings, model: str | None) -> _Outcome:
    """A tiny model goes the whole way: export, start, score, then a swap to other weights."""
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([], 256, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer)
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    tiny, sidecar = LlamaForCausalLM(config), settings.sidecar.model_dump() | {"restarts": 0}
    if sidecar["share"] and torch.cuda.is_available():
        tiny.cuda()
    engine = {"backend": settings.backend, "dtype": settings.dtype, "sidecar": sidecar}
    few = {"items": "builtin", "tasks": "terminal", "limit": 1}
    with _scratch(settings) as folder:
        each_step = {"every_steps": 1, "mode": "blocking", "output_dir": folder}
        with APTBenchMonitor(few | engine | each_step, model=tiny, tokenizer=tokenizer) as monitor:
            tiny.load_state_dict(LlamaForCausalLM(config).state_dict())
            monitor.step(1)
        run = RunFolder(Path(folder))
        results, log = run.evaluations(), run.logs / "sidecar.log"
        if failure := next((result for result in results if result.status != "ok"), None):
            kept = shutil.copytree(run.logs, Path(tempfile.mkdtemp(prefix="aptbench-"), "logs"))
            raise EvaluationError((failure.reason or "").replace(str(run.logs), str(kept)))
        if len({result.scores["overall_bpb"].value for result in results}) < 2:
            raise EvaluationError("Two sets of weights did not give two different scores.")
        restarted = "Restarting vLLM" in log.read_text(encoding="utf-8", errors="replace")
    method, (cold, warm) = results[0].method, (r.health["evaluation_s"] for r in results)
    assert method is not None
    detail = (
        f"{method.backend} in {method.dtype} started and scored a tiny model in {cold:.1f} s, and "
        f"took other weights and scored them in {warm:.1f} s."
    )
    if restarted:
        return "warning", f"{detail} vLLM could not swap them, so each evaluation restarts it."
    return "ok", detail


def _scratch(settings: Settings) -> tempfile.TemporaryDirectory[str]:
    """On the file system of the run folder, which need not exist yet."""
    wanted = Path(settings.output_dir or ".").absolute()
    existing = next(path for path in (wanted, *wanted.parents) if path.exists())
    try:
        return tempfile.TemporaryDirectory(prefix=".aptbench-doctor-", dir=existing)
    except OSError as error:
        raise UsageError(f"output_dir: cannot write in {existing}: {error.strerror}.") from error


CHECKS: dict[str, Callable[[Settings, str | None], _Outcome]] = {
    "versions": _versions,
    "gpus": _gpus,
    "items": _items,
    "spool": _spool,
    "scoring": _scoring,
}

"""The mean of several sets of weights: a run's window for `merge`, and `aptbench merge`."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.lineage import ancestry
from aptbench_callback.store.results import Checkpoint, Evaluation, Merged
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot, snapshots
from aptbench_callback.weights.checkpoints import CheckpointReader, open_weights, require_unchanged
from aptbench_callback.weights.model_config import essentials
from aptbench_callback.weights.model_weights import (
    Heartbeat,
    Layer,
    SnapshotWeights,
    Weights,
    snapshot_weights,
)
from aptbench_callback.weights.sizing import Sizing
from aptbench_callback.weights.slices import TensorReader
from aptbench_callback.weights.tokenizer import save_tokenizer

_SHARD_BYTES = 2 * 10**9


def open_snapshot(
    run: RunFolder, snapshot: Snapshot, settings: Settings, progress: Heartbeat = lambda: None
) -> Weights:
    """One that training took, or a saved checkpoint that was staged as one."""
    if snapshot.checkpoint().source:
        return open_weights(snapshot.model, settings)
    described = run.model_folder(snapshot.attempt)
    return snapshot_weights(snapshot, described, settings.trust_remote_code, progress)


class MergeWindow:
    """Snapshots that have been scored stay in the run folder's `merge`, as hard links."""

    def __init__(self, run: RunFolder, settings: Settings, snapshot: Snapshot) -> None:
        self._run, self._settings, self._newest = run, settings, snapshot
        self._older: list[Snapshot] = []

    def mean_with(self, weights: Weights, progress: Heartbeat) -> tuple[Weights | None, Merged]:
        """Adds the newest weights. There is no mean to score while they are the only ones."""
        size, newest, members = self._settings.merge or 1, self._newest.checkpoint(), [weights]
        earlier = [e for e in self._run.evaluations() if e.step < newest.step]
        # Weights from before these were kept from long ago, as when `merge` was off for a time.
        recent = sorted({e.step for e in earlier if e.method})[1 - size :]
        for kept in reversed(snapshots(self._run.merge)):
            fits = len(members) < size and kept.step >= min(recent, default=0)
            with suppress(EvaluationError, UsageError, OSError):  # such as one that was overwritten
                if fits and self._leads_to(newest, kept, earlier):
                    own = open_snapshot(self._run, kept, self._settings, progress)
                    if essentials(own.config) == essentials(weights.config):
                        members, self._older = [own, *members], [kept, *self._older]
                        continue
            kept.remove()
        if newest.step:  # the starting weights would spoil any mean
            target = self._run.merge / self._newest.path.name
            shutil.copytree(self._newest.path, target, symlinks=True, copy_function=_link)
        steps = [snapshot.step for snapshot in (*self._older, self._newest)]
        missed = any(e.step > steps[0] and e.step not in steps for e in earlier)
        gaps = [after - before for before, after in pairwise(steps)] or [0]
        has_gaps = missed or max(gaps) > 1.5 * median(gaps[:-1] or gaps)
        merged = Merged(size=size, steps=steps, is_short=len(steps) < size, has_gaps=has_gaps)
        return mean_of(members) if self._older else None, merged

    def require_unchanged(self) -> None:
        for snapshot in (*self._older, self._newest):
            require_unchanged(snapshot.model)

    def make_room(self, weights: Weights) -> list[str]:
        """The window must never cost training a snapshot or a checkpoint. Returns remarks."""
        size = sum(file.st_size for file in _files(self._newest))
        sizing = Sizing(weights.skeleton.num_parameters(), size)
        needed, dropped = size + sizing.reserve_bytes(self._settings), 0
        for kept in snapshots(self._run.merge):
            # To drop a save that the trainer still has would free nothing. The spool has the last.
            links = max(_files(kept), key=lambda file: file.st_size).st_nlink
            is_shared = links > 1 + (kept.step == self._newest.step)
            if not is_shared and shutil.disk_usage(self._run.path).free < needed:
                kept.remove()
                dropped += 1
        remark = "The disk is too full to keep all the weights to merge, and leave min_free_gb."
        return [remark] if dropped else []

    def drop_older(self) -> None:
        """One of them may be damaged, and would spoil the next means too."""
        for snapshot in self._older:
            snapshot.remove()

    def _leads_to(self, newest: Checkpoint, kept: Snapshot, earlier: Sequence[Evaluation]) -> bool:
        older = kept.checkpoint()
        if not kept.is_whole() or older.step >= min([newest.step, *(s.step for s in self._older)]):
            return False
        if newest.source:  # a save that has been replaced has another id
            scored = {(e.step, e.weights_id) for e in earlier if e.source}
            return (older.step, older.weights_id) in scored
        history = ancestry(self._run.attempts(), newest.attempt, newest.step)
        return older.step <= history.get(older.attempt, -1)


def _files(snapshot: Snapshot) -> list[os.stat_result]:
    return [file.lstat() for file in snapshot.path.rglob("*") if not file.is_dir()]


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copy2(source, target)


def write_mean(
    folders: Sequence[Path], output: Path, settings: Settings, reading: dict[str, str | None]
) -> list[str]:
    """Of checkpoints, or of the weights that one run folder keeps. Returns their names."""
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UsageError(f"--output-dir: {output} is not empty.")
    output = output.resolve()  # it may be a link to another disk
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output.parent, prefix=".merging-") as scratch:
        reader = CheckpointReader(RunFolder(Path(scratch)), settings, **reading)
        (written := Path(scratch, "mean")).mkdir()
        members: dict[str, Weights] = {}
        if len(folders) > 1:
            for number, folder in enumerate(dict.fromkeys(folder.resolve() for folder in folders)):
                (saved := reader.find(folder)).require_whole()
                reader.fetch(saved, described := Path(scratch, str(number)), outlast=False)
                members[str(folder)] = open_weights(described, settings)
            for file in Path(saved.folder.path).glob("generation_config.json"):
                shutil.copy(file, written)
        elif run := RunFolder.find(folders[0]):
            scored = {evaluation.name for evaluation in run.named()}
            for kept in (kept for kept in snapshots(run.merge) if kept.path.name in scored):
                members[f"step {kept.step}"] = open_snapshot(run, kept, settings)
                is_saved = kept.checkpoint().source
                described = kept.model if is_saved else run.model_folder(kept.attempt)
        if len(members) < 2:
            raise UsageError("Name two checkpoints or more, or a run that was scored with merge.")
        *_, (last, newest) = members.items()
        for name, weights in members.items():
            if essentials(weights.config) != essentials(newest.config):
                raise UsageError(f"{name} and {last} have different configs.")
        own = newest.config.dtype or torch.float32
        dtype = own if settings.dtype == "auto" else getattr(torch, settings.dtype)
        save_tokenizer(reader.tokenizer(described), written)
        for file in described.glob("*.py"):
            shutil.copy(file, written)
        save_weights(mean_of([*members.values()]), dtype, written)
        for weights in members.values():
            require_unchanged(weights.folder)
        written.replace(output)
    return list(members)


def mean_of(members: Sequence[Weights]) -> Weights:
    """They must be of one config. What is no floating-point number comes from the last."""
    return SnapshotWeights(members[-1].folder, members[-1].skeleton, _MeanReader(members))


class _MeanReader(TensorReader):
    """Takes the mean in float32, as each layer is read."""

    def __init__(self, members: Sequence[Weights]) -> None:
        self._members = [weights.live_readers(torch.float32) for weights in members]
        if not self._members[-1]:
            raise EvaluationError("Merging saved models takes transformers 5, and no quantizer.")
        if any(own.keys() != self._members[-1].keys() for own in self._members):
            raise EvaluationError("The weights to merge do not have the same tensors.")
        live = members[-1].skeleton.state_dict()
        self.shapes = {name: tuple(live[name].shape) for name in self._members[-1]}
        self.dtypes = {
            n: torch.float32 if t.is_floating_point() else t.dtype for n, t in live.items()
        }

    @torch.inference_mode()
    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        sums: Layer = {}
        for readers in self._members:
            for read in {readers[name] for name in targets}:
                for name, tensor in read().items():
                    adds = name in sums and tensor.is_floating_point()
                    sums[name] = sums[name].add_(tensor) if adds else tensor.to(self.dtypes[name])
        for name, target in targets.items():
            total = sums[name]
            target.copy_(total.div_(len(self._members)) if total.is_floating_point() else total)


def save_weights(weights: Weights, dtype: torch.dtype, folder: Path) -> None:
    """As `save_pretrained` does, with one shard in memory at a time."""
    shards: list[list[str]] = []
    held: Layer = {}

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.part", {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for layer in weights.layers(dtype):
        if sum(tensor.nbytes for tensor in held.values()) > _SHARD_BYTES:
            flush()
        held |= {name: tensor.clone() for name, tensor in layer.items()}  # none may be a view
    flush()
    files = [f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
    for number, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / f"{number}.part").rename(folder / file)
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = json.dumps({"metadata": {}, "weight_map": places}, indent=1)
        (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
    weights.config.dtype = dtype
    weights.config.to_json_file(folder / "config.json")

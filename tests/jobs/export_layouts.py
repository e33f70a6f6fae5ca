"""On each rank: exports each layout at three moments, and saves a checkpoint and its weights."""

import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from support import tiny_model
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training import exporter
from aptbench_callback.training.distributed import Ranks

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if GPU else torch.device("cpu")
if GPU:
    torch.cuda.set_device(DEVICE)
if any(name.startswith("zero") for name in sys.argv[2:]):
    import deepspeed

    deepspeed.init_distributed("nccl" if GPU else "gloo")
else:
    dist.init_process_group("nccl" if GPU else "gloo")
RANKS = Ranks()
exporter.BUCKET_BYTES = 1 << 15


class Job(NamedTuple):
    model: Any
    train: Any
    full_state_dict: Any  # the framework's own, as Trainer would evaluate it
    optimizer: Any


def model(kind="llama", **changes):
    # Sizes that no count of ranks divides, so that shards are uneven and padded.
    sizes = {"vocab_size": 521, "intermediate_size": 33}
    plain = tiny_model(kind, **sizes | changes).to(DEVICE)
    if RANKS.rank == 0:
        plain.config.save_pretrained(folder / "config")
    FIRST.clear()
    FIRST.update({name: tensor.clone() for name, tensor in plain.state_dict().items()})
    return plain


def loss_of(wrapped, micro_step):
    batch = getattr(wrapped, "batch", RANKS.rank)  # tensor-parallel ranks share theirs
    generator = torch.Generator().manual_seed(micro_step * 10 + batch)
    tokens = torch.randint(500, (2, 16), generator=generator).to(DEVICE)
    return wrapped(input_ids=tokens, labels=tokens, use_cache=False).loss


def with_torch(wrapped, *, schedule_free=False):
    if schedule_free:
        from schedulefree import AdamWScheduleFree

        optimizer = AdamWScheduleFree(wrapped.parameters(), lr=0.01, foreach=False)
        optimizer.train()
    else:
        optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1, momentum=0.5, foreach=False)

    def train():
        for micro_step in range(4):
            loss_of(wrapped, micro_step).backward()
            if micro_step % 2:
                optimizer.step()
                optimizer.zero_grad()

    def full_state_dict():
        if schedule_free:
            optimizer.eval()
        return get_model_state_dict(wrapped, options=StateDictOptions(full_state_dict=True))

    return Job(wrapped, train, full_state_dict, optimizer)


def with_deepspeed(plain, stage, bf16=False, **zero):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": bf16},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10**5,
            "allgather_bucket_size": 10**5,
            **zero,
        },
    }
    if bf16:
        FIRST.update({name: tensor.bfloat16() for name, tensor in FIRST.items()})
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=plain, optimizer=optimizer, config=config)

    def train():
        for micro_step in range(4):
            engine.backward(loss_of(engine, micro_step))
            engine.step()

    full = engine._zero3_consolidated_16bit_state_dict if stage == 3 else plain.state_dict
    return Job(engine, train, full, engine.optimizer)


def mesh(*shape):
    return init_device_mesh(DEVICE.type, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])


def with_fsdp1(**options):
    plain = model()
    layers = {type(plain.model.layers[0])}
    policy = partial(transformer_auto_wrap_policy, transformer_layer_cls=layers)
    return with_torch(
        FullyShardedDataParallel(plain, auto_wrap_policy=policy, device_id=DEVICE, **options)
    )


def with_fsdp2(*shape, schedule_free=False, **options):
    # FSDP 2 cuts along another dimension only where the ranks divide it.
    plain = model(intermediate_size=36 if "shard_placement_fn" in options else 33)
    devices = mesh(*shape or [RANKS.world])
    for module in (*plain.model.layers, plain):
        fully_shard(module, mesh=devices, **options)
    return with_torch(plain, schedule_free=schedule_free)


def with_tensor_parallelism(fsdp=True):
    """As torchtitan does it. The embeddings and the MLP are cut unevenly, twice over."""
    plain = model(tie_word_embeddings=False)
    devices = init_device_mesh(DEVICE.type, REPLICAS, mesh_dim_names=("data", "tensor"))
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(use_local_output=False),
        "model.layers.*.mlp.up_proj": ColwiseParallel(use_local_output=False),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(plain, devices["tensor"], plan)
    for module in (*plain.model.layers, plain) if fsdp else ():
        fully_shard(module, mesh=devices["data"])
    plain.batch = devices["data"].get_local_rank() if fsdp else 0
    return with_torch(plain)


FIRST = {}  # the weights of the newest model, before it was wrapped
HALF = max(1, RANKS.world // 2)
REPLICAS = (RANKS.world // HALF, HALF)
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
EXPERTS = {"intermediate_size": 32, "num_local_experts": 3, "num_experts_per_tok": 3}
LAYOUTS = {
    "ddp": lambda: with_torch(DistributedDataParallel(model())),
    "ddp-compiled": lambda: with_torch(
        torch.compile(DistributedDataParallel(model()), backend="eager")
    ),
    "ddp-renamed-head": lambda: with_torch(
        DistributedDataParallel(model("gpt_neox", tie_word_embeddings=False))
    ),
    "ddp-schedule-free": lambda: with_torch(DistributedDataParallel(model()), schedule_free=True),
    "zero1": lambda: with_deepspeed(model(), 1),
    "zero2": lambda: with_deepspeed(model(), 2),
    "zero2-offload": lambda: with_deepspeed(model(), 2, offload_optimizer={"device": "cpu"}),
    "zero3": lambda: with_deepspeed(model(), 3),
    "zero3-bf16": lambda: with_deepspeed(model(), 3, bf16=True),
    "zero3-offload": lambda: with_deepspeed(model(), 3, **OFFLOAD),
    "zero3-experts": lambda: with_deepspeed(model("mixtral", **EXPERTS), 3),
    "zero3-secondary": lambda: with_deepspeed(model(), 3, zero_hpz_partition_size=HALF),
    "fsdp1": lambda: with_fsdp1(use_orig_params=False),
    "fsdp1-original-parameters": lambda: with_fsdp1(use_orig_params=True),
    "fsdp1-gradients-only": lambda: with_fsdp1(sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1-unsharded": lambda: with_fsdp1(sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp1-replicated": lambda: with_fsdp1(
        sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh(*REPLICAS)
    ),
    "fsdp2": with_fsdp2,
    "fsdp2-offload": lambda: with_fsdp2(offload_policy=CPUOffloadPolicy()),
    "fsdp2-mixed-precision": lambda: with_fsdp2(
        mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=False
    ),
    "fsdp2-replicated": lambda: with_fsdp2(*REPLICAS),
    "fsdp2-resharded": lambda: with_fsdp2(reshard_after_forward=HALF),
    "fsdp2-schedule-free": lambda: with_fsdp2(schedule_free=True),
    "fsdp2-columns": lambda: with_fsdp2(shard_placement_fn=lambda p: Shard(p.dim() - 1)),
    "fsdp2-tensor-parallel": with_tensor_parallelism,
    "tensor-parallel": lambda: with_tensor_parallelism(fsdp=False),
}


def export(job, folder, dtype=None):
    for way, gathers in {"copied": False, "gathered": True}.items():
        exporting = exporter.Exporter(
            job.model, RANKS, gathers=gathers, optimizer=job.optimizer, dtype=dtype
        )
        with CommDebugMode() as collectives:
            exporting.export(
                Snapshot(2, 1, folder / way), Checkpoint(step=2, attempt=1), time.monotonic()
            )
        exporting.close(timeout_s=60)
        assert (failure := exporting.take_failure()) is None, failure
        assert RANKS.world == 1 or bool(collectives.get_total_counts()) == gathers


def save(tensors, path):
    if RANKS.rank == 0:
        save_file({name: t.detach().cpu().clone() for name, t in tensors.items()}, path)


def save_checkpoint(job, path):
    """As the framework itself does, with the optimizer's state."""
    if hasattr(job.model, "save_checkpoint"):
        job.model.save_checkpoint(path)
    else:
        weights, state = get_state_dict(job.model, job.optimizer)
        dcp.save({"model": weights, "optimizer": state, "step": 2}, checkpoint_id=path)


for name in sys.argv[2:]:
    folder = Path(sys.argv[1], name)
    job = LAYOUTS[name]()
    export(job, folder / "start")
    save(FIRST, folder / "first.safetensors")
    job.train()
    export(job, folder / "step")
    export(job, folder / "cast", "bfloat16")
    save(job.full_state_dict(), folder / "trained.safetensors")
    save_checkpoint(job, folder / "checkpoint")
    job.model.eval()
    with torch.no_grad():
        loss_of(job.model, 9)
    export(job, folder / "validation")
dist.barrier()
dist.destroy_process_group()

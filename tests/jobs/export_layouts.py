"""On each rank: trains briefly in each layout, exports, and saves the full state dict."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from support import tiny_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training import exporter
from aptbench_callback.training.distributed import Ranks
from aptbench_callback.weights.shards import find_shards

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
exporter.BUCKET_BYTES = 50_000


def model(kind="llama", **changes):
    # Odd sizes, so that shards are uneven and padded.
    return tiny_model(kind, **{"vocab_size": 511, "intermediate_size": 33} | changes).to(DEVICE)


def loss_of(wrapped, micro_step):
    generator = torch.Generator().manual_seed(micro_step * 10 + RANKS.rank)
    tokens = torch.randint(500, (2, 16), generator=generator).to(DEVICE)
    return wrapped(input_ids=tokens, labels=tokens, use_cache=False).loss


def with_torch(wrapped):
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for micro_step in range(4):
        loss_of(wrapped, micro_step).backward()
        if micro_step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return wrapped, lambda: get_model_state_dict(
        wrapped, options=StateDictOptions(full_state_dict=True)
    )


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
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=plain, optimizer=optimizer, config=config)
    for micro_step in range(4):
        engine.backward(loss_of(engine, micro_step))
        engine.step()
    return engine, engine._zero3_consolidated_16bit_state_dict if stage == 3 else plain.state_dict


def with_fsdp1(**options):
    plain = model()
    layers = {type(plain.model.layers[0])}
    policy = partial(transformer_auto_wrap_policy, transformer_layer_cls=layers)
    return with_torch(
        FullyShardedDataParallel(plain, auto_wrap_policy=policy, device_id=DEVICE, **options)
    )


def with_fsdp2(shape, **options):
    plain = model(intermediate_size=34 if options else 33)
    mesh = init_device_mesh(DEVICE.type, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    for module in (*plain.model.layers, plain):
        fully_shard(module, mesh=mesh, **options)
    return with_torch(plain)


OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
EXPERTS = {"intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 2}
LAYOUTS = {
    "ddp": lambda: with_torch(DistributedDataParallel(model())),
    "ddp-compiled": lambda: with_torch(
        torch.compile(DistributedDataParallel(model()), backend="eager")
    ),
    "ddp-renamed-head": lambda: with_torch(
        DistributedDataParallel(model("gpt_neox", tie_word_embeddings=False))
    ),
    "zero1": lambda: with_deepspeed(model(), 1),
    "zero2": lambda: with_deepspeed(model(), 2),
    "zero2-offload": lambda: with_deepspeed(model(), 2, offload_optimizer={"device": "cpu"}),
    "zero3": lambda: with_deepspeed(model(), 3),
    "zero3-bf16": lambda: with_deepspeed(model(), 3, bf16=True),
    "zero3-offload": lambda: with_deepspeed(model(), 3, **OFFLOAD),
    "zero3-experts": lambda: with_deepspeed(model("mixtral", **EXPERTS), 3),
    "fsdp1": lambda: with_fsdp1(use_orig_params=False),
    "fsdp1-original-parameters": lambda: with_fsdp1(use_orig_params=True),
    "fsdp2": lambda: with_fsdp2((RANKS.world,)),
    "fsdp2-offload": lambda: with_fsdp2((RANKS.world,), offload_policy=CPUOffloadPolicy()),
    "fsdp2-replicated": lambda: with_fsdp2((RANKS.world, 1)),
    "fsdp2-unfamiliar": lambda: with_fsdp2(
        (RANKS.world,), shard_placement_fn=lambda p: Shard(p.dim() - 1)
    ),
}

for name in sys.argv[2:]:
    wrapped, full_state_dict = LAYOUTS[name]()
    folder = Path(sys.argv[1], name)
    recognised = all(
        shard.local is not None for shard in find_shards(wrapped, RANKS.rank, RANKS.world)
    )
    for path, gathers in {"copied": False, "gathered": True}.items():
        if gathers or recognised:
            exporting = exporter.Exporter(wrapped, RANKS, gathers=gathers)
            exporting.export(
                Snapshot(2, 1, folder / path), Checkpoint(step=2, attempt=1), time.monotonic()
            )
            exporting.close(timeout_s=60)
            assert (failure := exporting.take_failure()) is None, failure
    tensors = full_state_dict()
    if RANKS.rank == 0:
        save_file(
            {k: v.detach().cpu().clone() for k, v in tensors.items()},
            folder / "expected.safetensors",
        )
dist.barrier()
dist.destroy_process_group()

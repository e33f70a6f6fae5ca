"""DTensors of any placement. This process plays each rank in turn, and nothing is sent."""

import math
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from aptbench_callback.base.errors import EvaluationError
from aptbench_callback.weights.shards import shard_of
from aptbench_callback.weights.slices import Slice, TensorReader, write_slices


@contextmanager
def as_rank(rank, shape):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=math.prod(shape))
    try:
        yield init_device_mesh("cpu", tuple(shape), mesh_dim_names=tuple("abc"[: len(shape)]))
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # which holds this rank's mesh


def read(folder):
    reader = TensorReader(sorted(folder.iterdir()), sliced=True)
    reader.read({"w": (found := torch.full(reader.shapes["w"], -1.0, dtype=torch.float64))})
    return found.float()


def assert_ranks_write_it_once(shape, mesh_shape, distribute):
    whole, world, written = (
        torch.arange(1.0 * math.prod(shape)).view(shape),
        math.prod(mesh_shape),
        0,
    )
    with TemporaryDirectory() as folder:
        for rank in range(world):
            with as_rank(rank, mesh_shape) as mesh:
                own = shard_of("w", distribute(whole, mesh), rank, world)
            if len(own.local):
                piece = Slice("w", own.shape, own.offset, [own.local], own.block)
                write_slices(Path(folder, str(rank)), [piece])
                written += len(own.local)
        assert torch.equal(read(Path(folder)), whole)
    assert written == whole.numel()


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(1, 11), min_size=1, max_size=3))
    mesh = draw(st.lists(st.integers(2, 3), min_size=1, max_size=2))
    dims = st.integers(0, len(shape) - 1)
    plain = st.just(Replicate()) | dims.map(Shard)
    strided = st.builds(_StridedShard, dims, split_factor=st.integers(2, 3))
    return shape, mesh, [*(draw(plain) for _ in mesh[1:]), draw(plain | strided)]


@settings(max_examples=60)
@given(layouts())
def test_any_placement_is_copied_from_its_own_ranks(layout):
    shape, mesh_shape, placements = layout
    assert_ranks_write_it_once(
        shape,
        mesh_shape,
        lambda w, mesh: distribute_tensor(w, mesh, placements, src_data_rank=None),
    )


@pytest.mark.parametrize("placed", [Shard(0), Shard(1), _StridedShard(0, split_factor=2)], ids=str)
@pytest.mark.parametrize("rows", [3, 16, 17])
def test_fsdp_2_over_tensor_parallelism_with_and_without_replicas(rows, placed):
    def distribute(whole, mesh):
        module = torch.nn.Linear(1, 1, bias=False)
        cut = distribute_tensor(whole, mesh[mesh.mesh_dim_names[-1]], [placed], src_data_rank=None)
        module.weight = torch.nn.Parameter(cut)
        return fully_shard(module, mesh=mesh[mesh.mesh_dim_names[:-1]]).weight

    for mesh_shape in ([4, 2], [2, 2, 2]):
        assert_ranks_write_it_once((rows, 5), mesh_shape, distribute)


@pytest.mark.parametrize("axis", "abc")
def test_copies_of_a_smaller_mesh_share_the_writing(axis):
    assert_ranks_write_it_once(
        (7, 5),
        [2, 3, 2],
        lambda w, m: distribute_tensor(w, m[axis], [Shard(1)], src_data_rank=None),
    )


def test_what_no_rank_holds_as_described_is_left_to_the_gather():
    with as_rank(0, [2]) as mesh:
        unsummed = DTensor.from_local(torch.ones(4), mesh, [Partial()])
        lopsided = DTensor.from_local(torch.ones(3), mesh, [Shard(0)], shape=(4,), stride=(1,))
        assert [shard_of("w", t, 0, 2).local for t in (unsummed, lopsided)] == [None, None]


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ([[(0, 1), (2, 3)], [(1, 2), (3, 4)], [(1, 2), (3, 4)]], None),
        ([[(0, 3)], [(2, 3)]], "overlap in w"),
        ([[(0, 1)], [(2, 4)]], "part of w is missing"),
        ([[(0, 2)], [(2, 5)]], "part of w is surplus"),
    ],
)
def test_blocks_must_cover_a_tensor_exactly_once(columns, problem, tmp_path):
    numbers = torch.arange(10.0).view(2, 5)
    for rank, ranges in enumerate(columns):
        own = torch.cat([numbers[:, start:stop] for start, stop in ranges], dim=1).reshape(-1)
        write_slices(tmp_path / str(rank), [Slice("w", (2, 4), 0, [own], [[(0, 2)], ranges])])
    if problem:
        with pytest.raises(EvaluationError, match=problem):
            read(tmp_path)
    else:
        assert torch.equal(read(tmp_path), numbers[:, :4])

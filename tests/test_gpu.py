"""What a CPU cannot show. `make test-gpu` runs these, with no network and no outside data."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import torch
from families import family_model
from gpu_checks import WINDOW, assert_backend_runs, gpu_model
from gpu_machine import GPUS, LEFT_OUT, VLLM_PYTHON
from layout_checks import (
    DEEPSPEED_LAYOUTS,
    ONE_RANK,
    TORCH_LAYOUTS,
    assert_every_layout_exports_exactly,
    assert_export_equals,
    assert_same_tensors,
    export,
    open_snapshot,
)
from support import (
    FEW_ITEMS,
    aptbench,
    assert_same_records,
    at_step,
    descendants,
    flags,
    launch,
    show,
    tiny_trainer,
)
from vllm_checks import (
    FAULTY,
    assert_bad_swaps_are_caught,
    computed_tokens,
    load,
    starts,
    vllm_backend,
)

from aptbench_callback import APTBenchCallback, UsageError
from aptbench_callback.backends.gpus import find_gpus
from aptbench_callback.backends.hf.backend import TransformersBackend
from aptbench_callback.backends.hf.tree_runner import TreeRunner
from aptbench_callback.backends.runtime import Runtime, choose_runtime
from aptbench_callback.config.loading import load_settings
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training import exporter as exporting
from aptbench_callback.training.distributed import Ranks
from aptbench_callback.training.exporter import Exporter
from aptbench_callback.training.placement import visible_gpus

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not GPUS, reason="needs a GPU"),
    pytest.mark.timeout(1800),  # vLLM compiles at its first start
]
SIDECAR = "aptbench_callback.sidecar"
NOISE = 64 << 20  # bytes: less than any process's CUDA context
# The default part of a GPU would be millions of cache blocks for so small a model.
SMALL_CACHE = {"vllm_args": {"gpu_memory_utilization": 0.2}}


def needs(part):
    return pytest.mark.skipif(part in LEFT_OUT, reason=LEFT_OUT.get(part, ""))


def given(*values, only_with):
    return pytest.param(*values, marks=needs(only_with))


each_backend = pytest.mark.parametrize("backend", ["transformers", given("vllm", only_with="vllm")])


def callback_on(backend, **sidecar):
    sidecar |= {"python": VLLM_PYTHON} if backend == "vllm" else {}
    return APTBenchCallback(
        FEW_ITEMS, every_steps=2, mode="blocking", backend=backend, sidecar=sidecar
    )


def train_on_the_first_gpu(folder, callbacks, backend):
    trainer = tiny_trainer(folder, callbacks, steps=2, model=gpu_model(), bf16=True)
    trainer.args._n_gpu = 1  # or Trainer spreads over all of them
    trainer.train()
    results = show(folder)
    assert [(r["step"], r["status"]) for r in results] == [(0, "ok"), (2, "ok")], results
    assert {(r["backend"], r["dtype"]) for r in results} == {(backend, "bfloat16")}


def free_memory(device=0):
    return torch.cuda.mem_get_info(device)[0]


def test_a_run_on_every_gpu_is_refused_and_told_both_ways(tmp_path):
    with pytest.raises(UsageError, match=r"'share'.*mode='export'"):
        tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS)]).train()


@each_backend
def test_a_shared_gpu_is_used_within_its_share_and_given_back(backend, tmp_path):
    share, before, during, after = 0.2, [], [], []

    def look(readings):
        torch.cuda.empty_cache()
        readings.append(free_memory())

    def watch():
        while not after:
            if before:
                during.append(free_memory())
            time.sleep(0.02)

    callbacks = [
        at_step(2, lambda *_: look(before)),
        callback_on(backend, share=share),
        at_step(2, lambda *_: look(after)),
    ]
    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            train_on_the_first_gpu(tmp_path, callbacks, backend)
        finally:
            after.append(None)
    watching.result()
    contexts = 2 << 30  # which neither backend counts in full
    assert NOISE < before[0] - min(during) < share * torch.cuda.mem_get_info(0)[1] + contexts
    assert after[0] > before[0] - (contexts if backend == "vllm" else NOISE)  # vLLM only sleeps


@needs("two GPUs")
@each_backend
def test_the_sidecar_takes_the_gpus_that_training_leaves(backend, tmp_path):
    def free_elsewhere():
        return sum(free_memory(device) for device in range(1, GPUS))

    def look(model, control):
        [worker] = descendants(SIDECAR)
        seen.append((worker.environ()["CUDA_VISIBLE_DEVICES"].split(","), free_elsewhere()))

    before, seen = free_elsewhere(), []
    callbacks = [callback_on(backend, **SMALL_CACHE), at_step(2, look)]
    train_on_the_first_gpu(tmp_path, callbacks, backend)
    [(devices, during)] = seen
    assert devices == list(visible_gpus())[1:]
    assert during < before - NOISE < free_elsewhere()


@contextmanager
def on_transformers(model, folder, dtype, gpus=1):
    runtime = Runtime("transformers", dtype, gpus, "")
    with closing(TransformersBackend(load_settings({}), runtime, WINDOW)) as backend:
        load(backend, model, folder)
        yield backend


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("gpus", [1, given(2, only_with="two GPUs")])
def test_transformers_runs_flex_attention_on_each_gpu(dtype, gpus, tmp_path):
    with on_transformers(model := gpu_model(), tmp_path, dtype, gpus) as backend:
        assert_backend_runs(backend, model, dtype)
        found = [(r.model.device.index, r.runner.limits.attention) for r in backend.replicas]
        assert found == [(gpu, "flex") for gpu in range(gpus)]
        assert min(replica.runner.limits.tokens for replica in backend.replicas) >= 8000


@needs("two GPUs")
def test_transformers_spreads_a_model_that_fits_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(TransformersBackend, "_places", lambda *_: ["auto"])
    with on_transformers(model := gpu_model(), tmp_path, "float32", gpus=2) as backend:
        assert_backend_runs(backend, model, "float32")
        assert [replica.runner.limits.attention for replica in backend.replicas] == ["flex"]


def test_no_pass_of_transformers_waits_for_the_host(tmp_path, monkeypatch):
    def without_waiting(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            passes.append(compute(*arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return passes[-1]

    compute, passes = TreeRunner.compute, []
    with on_transformers(model := gpu_model(), tmp_path, "bfloat16") as backend:
        backend.run([])  # compiles
        monkeypatch.setattr(TreeRunner, "compute", without_waiting)
        assert_backend_runs(backend, model, "bfloat16")
    assert len(passes) > 8


@needs("vllm")
@pytest.mark.parametrize(
    ("dtype", "tied", "gpus", "sizes"),
    [
        ("bfloat16", True, 1, {}),
        ("float32", False, 1, {}),
        given("bfloat16", True, 2, {"tensor_parallel_size": 2}, only_with="two GPUs"),
        given("bfloat16", False, 2, {}, only_with="two GPUs"),
    ],
    ids=["bfloat16", "float32", "tensor-parallel", "replicas"],
)
def test_vllm_streams_weights_under_its_cuda_graphs(dtype, tied, gpus, sizes, tmp_path):
    config = gpu_model(tie_word_embeddings=tied).config
    options = {"window": WINDOW, "gpus": gpus, "dtype": dtype}
    flags = SMALL_CACHE["vllm_args"] | sizes
    with vllm_backend(VLLM_PYTHON, config, tmp_path, vllm_args=flags, **options) as backend:
        for seed in range(3):
            load(backend, model := gpu_model(seed, tie_word_embeddings=tied), tmp_path / str(seed))
            assert_backend_runs(backend, model, dtype)
        assert backend.server.cache_tokens > 2 * WINDOW, "its metrics gave no cache size"
        computed = computed_tokens(backend.server)
        assert len(computed) == (1 if sizes else gpus)
        assert min(computed) > 1000, "a replica got none of the requests"
    assert "Graph capturing finished" in (tmp_path / "vllm.log").read_text(errors="replace")
    assert starts(tmp_path) == 1, "a swap failed, and it was restarted"


@needs("vllm")
def test_vllm_has_its_bad_swaps_caught(tmp_path):
    model, flags = gpu_model(initializer_range=0.2), SMALL_CACHE["vllm_args"] | FAULTY
    options = {"gpus": 1, "dtype": "bfloat16", "vllm_args": flags}
    with vllm_backend(VLLM_PYTHON, model.config, tmp_path, **options) as backend:
        assert_bad_swaps_are_caught(backend, model, tmp_path)


@needs("vllm")
@pytest.mark.parametrize("family", ["qwen-moe", "deepseek-moe", "qwen3.5-vision"])
def test_vllm_swaps_weights_that_its_kernels_rearrange(family, tmp_path):
    """Each load checks the served bits, and the first compares vLLM with transformers."""
    config, options = family_model(family).config, {"gpus": 1, "dtype": "bfloat16", **SMALL_CACHE}
    with vllm_backend(VLLM_PYTHON, config, tmp_path, **options) as backend:
        for seed in range(2):
            load(backend, family_model(family, seed), tmp_path / str(seed))
    assert starts(tmp_path) == 1, "a swap failed, and it was restarted"


def test_the_driver_and_torch_agree_on_the_gpus():
    settings = load_settings({"backend": "transformers"})
    memory = min(torch.cuda.get_device_properties(n).total_memory for n in range(GPUS))
    assert choose_runtime(settings, GPUS).gpu_bytes == pytest.approx(memory, rel=0.02)
    uuids = list(visible_gpus().values())
    assert [gpu.uuid for gpu in find_gpus(uuids)] == uuids
    with pytest.raises(UsageError, match=f"finds {GPUS} of them"):
        choose_runtime(settings, GPUS + 1)


def test_a_snapshot_waits_for_queued_kernels_and_takes_no_gpu_memory(tmp_path):
    model = gpu_model().to("cuda", torch.bfloat16)
    expected = {name: 2 * tensor.cpu() for name, tensor in model.state_dict().items()}
    exporter, snapshot = Exporter(model, Ranks(), gathers=False), Snapshot(0, 1, tmp_path)
    torch.ones(8, device="cuda", dtype=torch.bfloat16).mul_(2)  # loading a kernel would wait
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    torch.cuda._sleep(4 * 10**9)  # clock cycles: the update below is still queued at the pause
    for parameter in model.parameters():
        parameter.data.mul_(2)
    assert not torch.cuda.current_stream().query()
    exporter.export(snapshot, Checkpoint(step=0, attempt=1), time.monotonic())
    for parameter in model.parameters():
        parameter.data.zero_()
    exporter.close(timeout_s=60)
    assert torch.cuda.max_memory_allocated() == held
    assert_export_equals(snapshot, expected)


def test_float32_is_cast_through_one_bucket_into_pinned_memory_and_streams_back(
    tmp_path, monkeypatch
):
    def note(path, slices):
        pinned.extend(piece.is_pinned() for own in slices for piece in own.pieces)
        return write(path, slices)

    pinned, write, warm = [], exporting.write_slices, None
    monkeypatch.setattr(exporting, "BUCKET_BYTES", 1 << 16)
    monkeypatch.setattr(exporting, "write_slices", note)
    for seed in range(2):
        model = gpu_model(seed).cuda()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        weights = open_snapshot(export(model, tmp_path / str(seed), dtype="bfloat16"))
        assert torch.cuda.max_memory_allocated() - held <= 1 << 16
        warm = warm or weights.new_model(torch.bfloat16, "cuda", lambda: None)
        assert weights.load_into(warm, lambda: None)
        assert_same_tensors(warm.state_dict(), model.bfloat16().state_dict())
    assert pinned
    assert all(pinned)


@pytest.mark.parametrize(
    "layouts",
    [[*TORCH_LAYOUTS, "fsdp2-offload"], given(DEEPSPEED_LAYOUTS, only_with="deepspeed")],
    ids=["torch", "deepspeed"],
)
def test_every_layout_exports_exactly(layouts, tmp_path):
    assert_every_layout_exports_exactly(tmp_path, {}, layouts, ranks=min(2, GPUS))


@needs("deepspeed")
def test_the_zero3_example_scores_what_it_saves(tmp_path, checkpoint):
    """Trains in bfloat16, on the GPUs that a sidecar leaves or on one that they share."""
    ranks = 2 if GPUS > 2 else 1
    scoring = FEW_ITEMS | {"tasks": "terminal", "backend": "transformers", "dtype": "float32"}
    settings = scoring | {"mode": "blocking"} | ({"sidecar.share": 0.2} if GPUS == 1 else {})
    launch(
        "examples/trainer_zero3.py",
        *("--output-dir", tmp_path, "--tokenizer", checkpoint, "--steps=4", "--every=4"),
        *(f"{name}={value}" for name, value in settings.items()),
        ranks=ranks,
        environment=ONE_RANK if ranks == 1 else None,
    )
    first, last = show(tmp_path)
    assert (first["status"], last["status"]) == ("ok", "ok"), (first, last)
    saved = [tmp_path / "checkpoint-4", "--output-dir", tmp_path / "saved", "--json"]
    [expected] = aptbench("eval", *saved, *flags(scoring)).lines
    assert_same_records(last, expected)
    with pytest.raises(AssertionError):  # so stale weights would fail
        assert_same_records(first, expected)

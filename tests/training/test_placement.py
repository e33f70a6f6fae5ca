"""Which GPUs score, on a machine of eight. NVIDIA's own bindings call a stand-in driver."""

import ctypes
import os
import shutil
from contextlib import suppress
from types import SimpleNamespace

import pynvml
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import FEW_ITEMS, aptbench, flags, tiny_model, tiny_tokenizer

from aptbench_callback import APTBenchMonitor, UsageError
from aptbench_callback.backends import gpus
from aptbench_callback.backends.gpus import find_gpus, named_devices, sidecar_devices
from aptbench_callback.backends.runtime import choose_runtime
from aptbench_callback.config.loading import load_settings
from aptbench_callback.config.settings import SidecarSettings
from aptbench_callback.sidecar import supervisor
from aptbench_callback.training import placement, startup
from aptbench_callback.training.placement import place

UUIDS = [f"GPU-{n}{n}ab0000-0000-0000-0000-000000000000" for n in range(8)]
VISIBLE = {str(n): UUIDS[n] for n in range(4)}


class Driver:
    """The C functions of libnvidia-ml. A handle is a GPU's number plus one."""

    def __init__(self):
        self.cards = [SimpleNamespace(uuid=u, kind="H100", used=0, pids=[]) for u in UUIDS]

    def __getattr__(self, name):
        def call(*arguments):
            arguments = [getattr(a, "_obj", a) for a in arguments]
            if name.startswith("nvmlDeviceGet"):
                return self._get(name.removeprefix("nvmlDeviceGet").split("_")[0], *arguments) or 0
            return 0

        return call

    def _get(self, what, first, out=None, more=None):
        if what == "Count":
            first.value = len(self.cards)
            return
        if what == "HandleByIndex":
            ctypes.c_size_t.from_buffer(out).value = first.value + 1
            return
        card = self.cards[ctypes.c_size_t.from_buffer(first).value - 1]
        if what == "MemoryInfo":
            out.total, out.reserved, out.used = 81 << 30, 1 << 30, card.used
        elif what == "ComputeRunningProcesses":
            out.value = len(card.pids)
            if card.pids and more is None:
                return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
            for process, pid in zip(more or [], card.pids, strict=False):
                process.pid = pid
        else:
            out.value = {"UUID": card.uuid, "Name": card.kind}[what].encode()


@pytest.fixture(autouse=True)
def cards(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", driver := Driver())
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(placement, "_given_to_sidecars", set())
    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_"))]:
        monkeypatch.delenv(name)
    gpus._slurm_allocation.cache_clear()
    yield driver.cards
    gpus._slurm_allocation.cache_clear()


def named(*devices):
    return SidecarSettings(devices=list(devices))


def in_slurm(monkeypatch, allocated, variable="CUDA_VISIBLE_DEVICES"):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", str(len(allocated)))
    monkeypatch.setenv(variable, ",".join(map(str, allocated)))
    gpus._slurm_allocation.cache_clear()


def test_the_sidecar_takes_the_gpus_that_no_rank_uses():
    ranks = [[UUIDS[1]], [UUIDS[0]], ["on another node"]]
    assert place(SidecarSettings(), VISIBLE, ranks) == ["2", "3"]
    assert place(SidecarSettings(share=0.2), VISIBLE, ranks) == ["1"]
    assert place(SidecarSettings(), {}, [[]]) == []


def test_the_sidecar_leaves_other_jobs_gpus_alone_unless_they_are_named(cards):
    cards[1].pids = [os.getpid() + 1]
    cards[2].used = 30 << 30  # by a process in another container
    cards[3].pids, cards[3].used = [os.getpid()], 500 << 20
    assert place(SidecarSettings(), VISIBLE, [UUIDS[:1]]) == ["3"]
    assert place(named(1), VISIBLE, [UUIDS[:1]]) == ["1"]
    cards[3].used = 60 << 30  # by that sidecar, when a second callback starts
    assert place(SidecarSettings(), VISIBLE, [UUIDS[:1]]) == ["3"]


def test_with_no_idle_gpu_a_new_run_is_refused_and_a_resumed_one_trains_on(
    cards, tmp_path, monkeypatch, caplog
):
    cards[1].used = 30 << 30
    monkeypatch.setattr(startup, "visible_gpus", lambda: {"1": UUIDS[1]})
    job = {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "output_dir": tmp_path}
    with pytest.raises(UsageError, match=r"other processes use every GPU .* \(1\)"):
        APTBenchMonitor(FEW_ITEMS, **job).__enter__()
    with APTBenchMonitor(FEW_ITEMS, start_step=5, **job) as monitor:
        assert not monitor.step(6)
    assert "training goes on: sidecar.devices: other processes" in caplog.text


def test_eval_and_watch_take_the_first_idle_gpu(cards, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    assert sidecar_devices(SidecarSettings()) is None
    cards[5].used = 30 << 30
    assert sidecar_devices(SidecarSettings()) == ["6"]
    cards[6].used = 30 << 30
    assert sidecar_devices(SidecarSettings()) is None
    assert "shares GPU 5" in caplog.text


@pytest.mark.parametrize("command", ["eval", "watch"])
@pytest.mark.parametrize("under_slurm", [False, True])
def test_the_commands_score_on_the_gpu_that_was_chosen(
    command, under_slurm, cards, checkpoint, tmp_path, monkeypatch
):
    def refuse(model, run, settings, **_):
        assert settings.sidecar.devices == [6]  # which a converter gets
        raise UsageError(f"It is on {os.environ['CUDA_VISIBLE_DEVICES']}.")

    refusal = """echo '{"kind": "refused", "message": "It is on '$CUDA_VISIBLE_DEVICES'."}'"""
    monkeypatch.setattr(supervisor, "COMMAND", ["sh", "-c", f"{refusal}; exec sleep 60"])
    monkeypatch.setattr("aptbench_callback.evaluation.saved_model.evaluate_saved", refuse)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    options = [*flags(FEW_ITEMS), "--output-dir", tmp_path / "run"]
    if under_slurm:
        in_slurm(monkeypatch, [5, 6])
        options.append("--sidecar-devices=1")
    else:
        cards[5].used = 30 << 30
    saved = shutil.copytree(checkpoint, tmp_path / "saves/step-1")
    source = [saved] if command == "eval" else [saved.parent, "--once"]
    assert "It is on 6." in aptbench(command, *source, *options).err


@pytest.mark.parametrize("name", [1, UUIDS[1], UUIDS[1][:8]])
def test_gpus_are_told_apart_where_each_rank_sees_only_its_own(name, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert place(named(name), {"0": UUIDS[0]}, [UUIDS[:1]]) == [str(name)]
    with pytest.raises(UsageError, match=f"training uses GPU {name}"):
        place(named(name), {"0": UUIDS[0]}, [UUIDS[:1], UUIDS[1:2]])


@pytest.mark.parametrize("devices", [None, [1]])
def test_without_a_free_gpu_both_other_ways_are_named(devices):
    with pytest.raises(UsageError, match=r"sidecar\.devices.*'share'.*mode='export'"):
        place(SidecarSettings(devices=devices), VISIBLE, [UUIDS[:4]])


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
def test_under_slurm_numbers_count_the_jobs_own_gpus(variable, monkeypatch):
    in_slurm(monkeypatch, [4, 5, 7], variable)
    assert sidecar_devices(named(0, 2)) == ["4", "7"]
    assert place(named(2), {"4": UUIDS[4]}, [[UUIDS[4]]]) == ["7"]
    assert sidecar_devices(named(7)) == ["7"]
    assert sidecar_devices(named(UUIDS[5])) == [UUIDS[5]]
    for outside in (3, 6, UUIDS[0]):
        with pytest.raises(UsageError, match="not among the 3 that Slurm gave"):
            sidecar_devices(named(outside))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")  # as `eval` does, before a converter starts
    assert sidecar_devices(named(0, 2)) == ["4", "7"]


def test_a_job_with_a_whole_node_may_name_a_gpu_that_it_hides_from_training(monkeypatch):
    in_slurm(monkeypatch, range(8))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    assert place(named(7), VISIBLE, [UUIDS[:4]]) == ["7"]


SOME = st.lists(st.integers(0, 7), min_size=1, max_size=7, unique=True)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(SOME, SOME, st.booleans(), st.booleans())
def test_no_list_of_devices_leaves_a_slurm_allocation(monkeypatch, own, wanted, uuids, own_uuids):
    in_slurm(monkeypatch, [UUIDS[n] if own_uuids else n for n in own])
    found = None
    with suppress(UsageError):
        found = find_gpus(named_devices(named(*[UUIDS[n] if uuids else n for n in wanted])))
    if found is None:
        assert not set(wanted) <= set(own if uuids else range(len(own)))
    else:
        assert len({gpu.uuid for gpu in found} & {UUIDS[n] for n in own}) == len(wanted)


def test_the_driver_gives_the_gpus_memory_and_number(cards, monkeypatch):
    plain = load_settings({"backend": "transformers"})
    assert choose_runtime(plain, 2).gpu_bytes == 80 << 30
    with pytest.raises(UsageError, match="names 2 GPUs, but the NVIDIA driver finds 1"):
        choose_runtime(plain, 2, ["7", "8"])
    cards[0].kind = "T400"  # so CUDA's numbers may not be the driver's
    assert find_gpus(["0"]) is None
    assert find_gpus(UUIDS[:1])[0].kind == "T400"
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert find_gpus(["0"])[0].kind == "T400"

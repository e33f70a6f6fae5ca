import pytest

from aptbench_callback import UsageError
from aptbench_callback.config.settings import SidecarSettings
from aptbench_callback.training import placement
from aptbench_callback.training.placement import place

MACHINE = {"0": "a", "1": "b", "2": "c", "3": "d"}


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.setattr(placement, "gpu_uuids", lambda names: [MACHINE[n] for n in names])


def test_the_sidecar_takes_the_gpus_that_no_rank_uses():
    assert place(SidecarSettings(), MACHINE, [["a"], ["b"], ["on another node"]]) == ["2", "3"]
    assert place(SidecarSettings(share=0.2), MACHINE, [["b"], ["a"]]) == ["1"]
    assert place(SidecarSettings(), {}, [[]]) == []


def test_gpus_are_told_apart_where_each_rank_sees_only_its_own():
    ranks = [["a"], ["b"]]
    assert place(SidecarSettings(devices=[3]), {"0": "a"}, ranks) == ["3"]
    assert place(SidecarSettings(devices=[2]), {"GPU-a": "a"}, ranks) == ["2"]
    with pytest.raises(UsageError, match="training uses GPU 1"):
        place(SidecarSettings(devices=[1]), {"0": "a"}, ranks)


@pytest.mark.parametrize("devices", [None, [1]])
def test_without_a_free_gpu_both_other_ways_are_named(devices):
    with pytest.raises(UsageError, match=r"sidecar\.devices.*'share'.*mode='export'"):
        place(SidecarSettings(devices=devices), {"0": "a", "1": "b"}, [["a"], ["b"]])

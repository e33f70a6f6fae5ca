import weakref

import torch.distributed as dist

from aptbench_callback.training.distributed import Ranks


def test_gloos_thread_is_never_the_last_to_hold_a_reduced_tensor(monkeypatch):
    """Else it needs the GIL to let go, which aborts a process that is exiting."""
    sent, ranks = [], Ranks()
    ranks.world = 2
    monkeypatch.setattr("aptbench_callback.training.distributed.collective_device", lambda: "cpu")
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, _: sent.append(weakref.ref(tensor)))
    assert ranks.all_reduce_max(3, True) == [3, 1]
    assert sent[0]()._use_count() > 1  # Python's own hold is one

import pytest

from aptbench_callback.config.settings import Settings
from aptbench_callback.training.session import SnapshotSchedule


@pytest.mark.parametrize(
    ("interval", "due"), [({"every_steps": 4}, [4, 8]), ({"every_tokens": 1000}, [4, 7, 10])]
)
def test_a_resumed_run_has_the_schedule_of_an_unbroken_one(interval, due):
    settings, steps = Settings(**interval), range(1, 11)
    unbroken = SnapshotSchedule(settings, 0, 0)
    assert [step for step in steps if unbroken.advance(step, step * 300)] == due
    assert [s for s in steps if SnapshotSchedule(settings, s, s * 300).is_due_at_start()] == due

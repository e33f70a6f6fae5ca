"""Which launches of a job led to the weights that it has now."""

from collections.abc import Mapping, Sequence

from aptbench_callback.store.results import Attempt


def find_parent(attempts: Sequence[Attempt], reached: Mapping[int, int], step: int) -> int | None:
    """The attempt whose checkpoint a start at `step` resumes: the latest one to pass that step.

    So a launch that started from scratch by mistake, and was stopped, hides nothing for good.
    """
    earlier = [a.number for a in attempts if a.start_step is not None and a.start_step <= step]
    if not (step and earlier):
        return None
    # A killed job may not have noted its last few steps, so failing that, the nearest counts.
    return max(earlier, key=lambda number: (min(reached[number], step), number))


def rolled_back(attempts: Sequence[Attempt], attempt: int, step: int) -> bool:
    """Whether training has since left those weights behind on another branch."""
    trainings = {a.number: a for a in attempts if a.start_step is not None}
    link = trainings.get(max(trainings, default=0))
    while link and link.number > attempt:
        if not link.start_step or step > link.start_step:  # a start at 0 has new weights
            return True
        link = trainings.get(link.parent or 0)
    return attempt in trainings and (link is None or link.number != attempt)

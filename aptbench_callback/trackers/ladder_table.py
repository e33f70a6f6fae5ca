"""Use `Suite.note`. Goes once nothing imports it."""

from aptbench_callback.suites.ladder.scores import NOTE

DISCLAIMER = NOTE

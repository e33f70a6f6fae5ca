"""All that a suite in another package may import. See docs/architecture.md."""

from aptbench_callback.backends.base import Request
from aptbench_callback.store.results import ItemRecord
from aptbench_callback.suites.base import Key, Suite, bits
from aptbench_callback.suites.codec import Codec

__all__ = ["Codec", "ItemRecord", "Key", "Request", "Suite", "bits"]

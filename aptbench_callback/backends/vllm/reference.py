"""One forward pass of transformers on the CPU, to compare vLLM with."""

from collections.abc import Callable

import torch

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.backends.hf.unshared import run_plainly
from aptbench_callback.weights.loading import load_model
from aptbench_callback.weights.sources import Weights


def reference_response(
    weights: Weights,
    probe: Request,
    dtype: torch.dtype,
    trusted: bool,
    progress: Callable[[], None],
) -> Response:
    return run_plainly(load_model(weights.folder, trusted, dtype=dtype), probe)

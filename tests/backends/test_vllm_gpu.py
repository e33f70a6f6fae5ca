"""Sleep mode frees memory only on a GPU. `make test-gpu` runs this."""

import pytest
import torch
from gpu_checks import WINDOW, gpu_model
from gpu_machine import GPUS, VLLM_PYTHON
from vllm_checks import ask, load, starts, vllm_backend

from aptbench_callback.backends.base import TOLERANCE, distance, probe_requests

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (GPUS and VLLM_PYTHON), reason="needs a GPU and vLLM"),
    pytest.mark.timeout(1800),
]
SHARE = 0.3
KEPT_ASLEEP = 2 << 30  # bytes, for the CUDA context and graphs


def test_a_sleeping_vllm_frees_its_share_and_wakes_with_the_same_answers(tmp_path):
    model, (before, total) = gpu_model(), torch.cuda.mem_get_info(0)
    requests, answers = probe_requests(model.config.vocab_size, WINDOW), []
    options = {"window": WINDOW, "gpus": 1, "dtype": "bfloat16", "share": SHARE}
    with vllm_backend(VLLM_PYTHON, model.config, tmp_path, **options) as backend:
        for step in range(3):
            load(backend, model, tmp_path / str(step))
            answers.append(ask(backend, requests))
            awake = before - torch.cuda.mem_get_info(0)[0]
            assert backend.sleep()
            asleep = before - torch.cuda.mem_get_info(0)[0]
            print(f"vLLM holds {awake / 1e9:.1f} GB awake, and {asleep / 1e9:.1f} GB asleep")
            assert asleep < min(KEPT_ASLEEP, awake / 2)
            assert awake < SHARE * total + KEPT_ASLEEP
    assert starts(tmp_path) == 1
    assert distance(answers[0], answers[2]) < TOLERANCE["bfloat16"].same_engine

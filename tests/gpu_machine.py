"""What this machine has for the GPU checks, and what goes unchecked for want of the rest."""

import os
import sys
from importlib.util import find_spec

import torch

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
VLLM_PYTHON = os.environ.get("APTBENCH_TEST_VLLM_PYTHON") or (find_spec("vllm") and sys.executable)

# By name: whether it is here, and what is left out if not.
_PARTS = {
    "vllm": (
        VLLM_PYTHON,
        "the vLLM backend: vLLM is not installed here, and --vllm-python names no other place",
    ),
    "deepspeed": (find_spec("deepspeed"), "ZeRO's layouts and pause: DeepSpeed is not installed"),
    "lm-eval": (find_spec("lm_eval"), "the benchmark's baselines: lm-eval is not installed"),
    "two GPUs": (
        GPUS >= 2,
        "a reserved GPU, tensor parallelism, replicas and NCCL between ranks: they take two GPUs",
    ),
}
LEFT_OUT = {name: why for name, (present, why) in _PARTS.items() if not present}

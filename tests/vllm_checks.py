"""Checks of the vLLM backend that run both on a CPU and on GPUs."""

import re
from contextlib import closing, contextmanager
from functools import partial

import pytest
import torch
from support import ROOT

from aptbench_callback.backends.runtime import open_backend
from aptbench_callback.backends.vllm.backend import check_cache_salt, swap_weights
from aptbench_callback.base.errors import BackendError
from aptbench_callback.config.loading import load_settings
from aptbench_callback.weights.model_weights import SavedWeights

FAULTY = {"worker_cls": "faulty_vllm.FaultyWorker"}
FAULTS = {
    "skip layers.1.post_attention_layernorm": "post_attention_layernorm.weight was not loaded",
    "skip layers.0.self_attn.k_proj": r"only part of \S+qkv_proj was loaded",
    "head": "lm_head.weight does not hold the bits that were sent",
    "earlier": "was loaded from other weights",
    "keep model.embed_tokens.weight": "embed_tokens.weight does not hold the bits that were sent",
    "cache": "kept the prefix cache",
}


@contextmanager
def vllm_backend(
    python, config, logs, *, window=512, gpus=0, dtype="float32", lm_eval_tasks=None, **sidecar
):
    logs.mkdir(exist_ok=True)
    sidecar = {"python": python, **sidecar}
    settings = load_settings({"dtype": dtype, "lm_eval_tasks": lm_eval_tasks, "sidecar": sidecar})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/jobs"), prepend=":")
        with closing(open_backend(settings, config, window, gpus, logs)) as backend:
            yield backend


def saved(model, folder):
    model.save_pretrained(folder)
    return SavedWeights(folder, trust_remote_code=False)


def load(backend, model, folder):
    backend.load(saved(model.eval(), folder), lambda: None)


def ask(backend, requests):
    responses = dict(backend.run(requests))
    return [responses[index] for index in range(len(requests))]


def set_fault(server, fault):
    server.post("/collective_rpc", {"method": "set_fault", "kwargs": {"fault": fault}})


def starts(logs):
    return (logs / "vllm.log").read_text(errors="replace").count("non-default args")


def take_a_small_step(model):
    """As late in training: the step is below bfloat16's spacing for nearly all weights."""
    before = model.get_input_embeddings().weight.detach().bfloat16()
    tokens = torch.arange(64)[None]
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5).step()
    changed = (model.get_input_embeddings().weight.bfloat16() != before).float().mean()
    assert 0 < changed < 0.1


def assert_bad_swaps_are_caught(backend, model, folder):
    """The backend runs `FAULTY` in bfloat16. Each swap brings the weights of one step later."""
    load(backend, model, folder / "first")
    server = backend.server

    def swap(number):
        take_a_small_step(model)
        weights = saved(model, folder / f"step-{number}")
        swap_weights(server, partial(weights.layers, torch.bfloat16), lambda: None)

    for number, (fault, message) in enumerate(FAULTS.items()):
        set_fault(server, fault)
        with pytest.raises(BackendError, match=message):
            swap(2 * number)
        set_fault(server, "")
        swap(2 * number + 1)  # and rounding trips nothing

    def cached_tokens():
        details = server.generate([7] * 300, 0)["usage"]["prompt_tokens_details"]
        return details["cached_tokens"] if details else 0

    set_fault(server, "silent-cache")
    cached_tokens()
    assert cached_tokens() > 0
    swap("last")
    assert cached_tokens() == 0, "a reset that only claims success must do no harm"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "renew_cache_salt", lambda: None)  # as if vLLM ignored the new one
        with pytest.raises(BackendError, match="ignores cache_salt"):
            check_cache_salt(server)


def computed_tokens(server):
    """The prompt tokens that each replica reports having computed so far."""
    pattern = r'by_source_total\{engine="\d+".*source="local_compute"\} (\S+)'
    return [round(float(count)) for count in re.findall(pattern, server.metrics())]

"""A vLLM worker that can be told to load weights wrongly, and still answer that all is well."""

import torch
from vllm.platforms import current_platform
from vllm.v1.core.block_pool import BlockPool

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

# A refusal, as while a request holds blocks, and a false success.
RESETS = {"cache": lambda pool: False, "silent-cache": lambda pool: True}
RESET = BlockPool.reset_prefix_cache


class FaultyWorker(Worker):
    fault, earlier = "", ()

    def set_fault(self, fault):
        self.fault = fault
        BlockPool.reset_prefix_cache = RESETS.get(fault, RESET)  # a lone worker is in its process

    def reload_weights(self, weights_iterator):
        model, sent = self.model_runner.get_model(), list(weights_iterator)
        kind, _, name = self.fault.partition(" ")
        head = model.lm_head
        if isinstance(head.quant_method, Packed):
            head.quant_method = head.quant_method.method
        tied, before = head.weight, {n: p.clone() for n, p in model.named_parameters()}
        if kind == "skip":
            sent = [pair for pair in sent if name not in pair[0]]
        super().reload_weights(iter(self.earlier if kind == "earlier" else sent))
        if kind == "head":  # as a kernel that keeps a packed copy of its weights does
            stale = next(before[n] for n, p in model.named_parameters() if p is tied)
            head.quant_method = Packed(head.quant_method, stale)
        if kind == "keep":
            model.get_parameter(name).data.copy_(before[name])
        if not kind:
            self.earlier = sent


class Packed:
    def __init__(self, method, weight):
        self.method, self.weight = method, weight

    def apply(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, self.weight, bias)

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

    def start_weight_update(self):
        model = self.model_runner.get_model()
        if isinstance(model.lm_head.quant_method, Packed):
            model.lm_head.quant_method = model.lm_head.quant_method.method
        self.before = {n: p.clone() for n, p in model.named_parameters(remove_duplicate=False)}
        self.sent = []
        model.load_weights = self.load_weights
        model.process_weights_after_loading = self.spoil  # the last thing that an update calls
        super().start_weight_update()

    def load_weights(self, weights):
        model, layer = self.model_runner.get_model(), list(weights)
        kind, _, name = self.fault.partition(" ")
        self.sent.append(layer)  # held beyond the call, so these must not change
        if kind == "skip":
            layer = [pair for pair in layer if name not in pair[0]]
        if kind == "earlier":
            layer = self.earlier[len(self.sent) - 1]
        return type(model).load_weights(model, layer)

    def spoil(self):
        model = self.model_runner.get_model()
        kind, _, name = self.fault.partition(" ")
        if kind == "head":  # as a kernel that keeps a packed copy of its weights does
            head = model.lm_head
            head.quant_method = Packed(head.quant_method, self.before["lm_head.weight"])
        if kind == "keep":
            model.get_parameter(name).data.copy_(self.before[name])
        if not kind:
            self.earlier = self.sent


class Packed:
    def __init__(self, method, weight):
        self.method, self.weight = method, weight

    def apply(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, self.weight, bias)

"""A model that holds one layer at a time, so that a forward pass at 70B takes a few gigabytes."""

import copy
import math
import mmap
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights

from aptbench_callback.weights.model_weights import Heartbeat, Layer, Weights, by_layer, layer_of

_HEAD_ROWS = 256


def streamed_model(weights: Weights, dtype: torch.dtype, progress: Heartbeat) -> Any:
    """On the CPU. Each forward pass reads all the weights again."""
    if not (readers := weights.live_readers(dtype, _own_pages)):
        return weights.new_model(dtype, None, progress)
    with init_empty_weights(include_buffers=False):  # rotary tables are computed, and not stored
        model = weights.model_class._from_config(copy.deepcopy(weights.config), dtype=dtype)
        if type(head := model.get_output_embeddings()) is torch.nn.Linear:
            has_bias = head.bias is not None
            model.set_output_embeddings(
                _HeadInPieces(head.in_features, head.out_features, has_bias, "meta", dtype)
            )
    precise = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    blanks = {}
    for name, tensor in model.state_dict().items():
        own = torch.float32 if any(part in name for part in precise) else tensor.dtype
        # NaN, so that a tensor that is used outside its layer's turn cannot pass for a right one.
        blank = torch.tensor(torch.nan if own.is_floating_point else 0, dtype=own)
        blanks[name] = blank.expand(tensor.shape)
    model.requires_grad_(False).load_state_dict(blanks, assign=True)
    tensors = model.state_dict(keep_vars=True)
    stored = {
        name: own for same in weights.tied_names() for own in readers.keys() & same for name in same
    }

    def fill(names: list[str], *_: Any) -> None:
        layer: Layer = {}
        for read in {readers[stored[name]] for name in names}:
            layer |= read()
        for name in names:
            tensors[name].data = layer[stored[name]].to(blanks[name].dtype)
        progress()

    def empty(names: list[str], *_: Any) -> None:
        for name in names:
            tensors[name].data = blanks[name]

    for names in by_layer(stored):
        module = model.get_submodule(layer_of(names[0]).removesuffix("."))
        module.register_forward_pre_hook(partial(fill, names))
        module.register_forward_hook(partial(empty, names))
    return model.eval()


def _own_pages(shape: tuple[int, ...], *, dtype: torch.dtype) -> torch.Tensor:
    """These go back to the system with the tensor, where malloc would keep them."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype)[:count].view(shape)


class _HeadInPieces(torch.nn.Linear):
    """A CPU's bfloat16 kernel copies the whole matrix that it is given."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = torch.cat([hidden @ rows.T for rows in self.weight.split(_HEAD_ROWS)], dim=-1)
        return logits if self.bias is None else logits + self.bias

"""Only for trying DeepSpeed without GPUs, where Trainer's `use_cpu=True` does not work with it."""

import os

from accelerate import DistributedType, PartialState


def arguments_for_cpu():
    """Starts the process group, and returns what `TrainingArguments` then needs."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    state = PartialState(cpu=True)
    deepspeed.init_distributed("gloo")
    state.distributed_type = DistributedType.DEEPSPEED
    return {"accelerator_config": {"use_configured_state": True}, "dataloader_pin_memory": False}

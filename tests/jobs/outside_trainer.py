"""Trains a tiny model with litgpt or OLMo-core, which saves it at steps 2 and 4.

Training cannot pass step 3 until step 2 has a result. Afterwards this reads prompts and answers
from standard input, and writes the answers' bits under the framework's own forward pass.
"""

import itertools
import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
from support import wait_for
from torch.optim.optimizer import register_optimizer_step_post_hook

trainer, folder = sys.argv[1], Path(sys.argv[2])
SAVES, TOKENS, WINDOW = folder / "saves", np.load(folder / "tokens.npy"), 512
STEPS = itertools.count(1)


def wait_at_step_3(*_):
    if next(STEPS) == 3:
        wait_for(lambda: any(SAVES.glob("aptbench/results/*.json")), seconds=400)


def litgpt():
    from lightning import Fabric
    from litgpt import GPT, Config, pretrain
    from litgpt.args import EvalArgs, TrainArgs
    from litgpt.data import DataModule
    from torch.utils.data import DataLoader

    class Data(DataModule):
        def connect(self, **_):
            pass

        def train_dataloader(self):
            return DataLoader(torch.tensor(TOKENS[: 16 * 65]).view(16, 65), batch_size=2)

        val_dataloader = train_dataloader

    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_query_groups": 2, "intermediate_size": 96}
    config = Config.from_name("tiny-llama-1.1b", block_size=WINDOW, vocab_size=512, **sizes)
    batches = {"global_batch_size": 2, "micro_batch_size": 2, "max_seq_length": 64}
    sys.argv[1:] = [config.name]  # it parses its command line again, to save it
    pretrain.setup(
        config.name,
        config,
        SAVES,
        precision="32-true",
        data=Data(),
        train=TrainArgs(2, max_tokens=4 * 2 * 64, max_norm=1.0, lr_warmup_steps=0, **batches),
        eval=EvalArgs(max_iters=1, final_validation=False),
        optimizer={"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.02}},
        devices=1,
        tokenizer_dir=folder / "tokenizer",
        logger_name="csv",
    )
    for step in (2, 4):
        model = GPT(config)
        Fabric(devices=1).load(
            SAVES / f"step-{step:08d}/lit_model.pth", {"model": model}, weights_only=False
        )
        yield step, model


def olmo_core():
    from olmo_core import data, train
    from olmo_core.distributed.checkpoint import load_model_and_optim_state
    from olmo_core.nn.transformer import TransformerConfig
    from olmo_core.optim import AdamWConfig
    from olmo_core.train.callbacks import CheckpointerCallback, ConfigSaverCallback
    from olmo_core.train.train_module import TransformerTrainModuleConfig

    train.prepare_training_environment(backend=None, seed=0)
    TOKENS.astype(np.uint16).tofile(folder / "tokens.bin")
    tokenizer = data.TokenizerConfig(512, 2, 0, identifier=str(folder / "tokenizer"))
    sizes = {"d_model": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 512}
    configs = {
        "model": TransformerConfig.llama_like(block_name="reordered_norm", qk_norm=True, **sizes),
        "train_module": TransformerTrainModuleConfig(WINDOW, WINDOW, AdamWConfig(lr=0.02)),
        "dataset": data.NumpyFSLDatasetConfig(
            tokenizer=tokenizer,
            paths=[str(folder / "tokens.bin")],
            sequence_length=64,
            work_dir=str(folder / "work"),
        ),
    }
    module = configs["train_module"].build(configs["model"].build(init_device="meta"))
    loader = data.NumpyDataLoaderConfig(WINDOW, seed=0).build(configs["dataset"].build())
    callbacks = {
        "checkpointer": CheckpointerCallback(2, pre_train_checkpoint=False),
        "config_saver": (saver := ConfigSaverCallback()),
    }
    run = train.TrainerConfig(
        str(SAVES), str(folder / "work"), max_duration=train.Duration.steps(4), callbacks=callbacks
    ).build(module, loader)
    saver.config = {name: config.as_config_dict() for name, config in configs.items()}
    run.fit()
    for step in (2, 4):
        model = configs["model"].build()
        load_model_and_optim_state(SAVES / f"step{step}/model_and_optim", model)
        yield step, model


@torch.no_grad()
def bits(model, prompt, gold):
    logits = model.eval()(torch.tensor([prompt + gold]))[0, len(prompt) - 1 : -1]
    return -logits.log_softmax(-1)[range(len(gold)), gold].sum().item() / math.log(2)


if __name__ == "__main__":
    register_optimizer_step_post_hook(wait_at_step_3)
    models = dict({"litgpt": litgpt, "olmo-core": olmo_core}[trainer]())
    asked = json.load(sys.stdin)
    found = {step: [bits(model, *pair) for pair in asked] for step, model in models.items()}
    (folder / "bits.json").write_text(json.dumps(found))

"""A Lightning run, with APTBench curves.

python examples/lightning_module.py --output-dir runs/lightning items=builtin
"""

from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader
from toy_job import build_dataset, build_model, load_tokenizer, parse_arguments

from aptbench_callback import APTBenchMonitor


class APTBench(lightning.Callback):
    """Copy this. It expects the transformers model in the module's `model` attribute."""

    def __init__(self, config=None, **settings):
        self.config, self.settings = config, settings
        self.monitor = self.launch_id = self.step = None

    def on_train_start(self, trainer, module):
        self.step = trainer.global_step
        self.monitor = APTBenchMonitor(
            self.config,
            model=module.model,
            start_step=self.step,
            resumed_launch=self.launch_id,
            **self.settings,
        ).__enter__()
        self.launch_id = self.monitor.launch_id

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.global_step > self.step:  # not while gradients accumulate
            self.step = trainer.global_step
            rate = trainer.optimizers[0].param_groups[0]["lr"]
            trainer.should_stop |= self.monitor.step(self.step, learning_rate=rate)

    def on_train_end(self, trainer, module):
        self.on_exception(trainer, module, None)

    def on_exception(self, trainer, module, error):
        monitor, self.monitor = self.monitor, None
        if monitor:
            monitor.__exit__(error and type(error), error, None)

    def state_dict(self):
        return {"launch_id": self.launch_id}

    def load_state_dict(self, state):
        self.launch_id = state["launch_id"]


class LanguageModel(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, index):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    options, settings = parse_arguments(__doc__)
    tokenizer = load_tokenizer(options.tokenizer)
    module = LanguageModel(build_model(tokenizer))
    callback = APTBench(
        "quick",
        tokenizer=tokenizer,
        every_steps=options.every,
        output_dir=Path(options.output_dir, "aptbench"),
        **settings,
    )
    trainer = lightning.Trainer(
        max_steps=options.steps,
        accumulate_grad_batches=2,
        devices=1,
        callbacks=[callback],
        default_root_dir=options.output_dir,
        logger=False,
    )
    trainer.fit(module, DataLoader(build_dataset(tokenizer), batch_size=1, shuffle=True))
    module.model.save_pretrained(Path(options.output_dir, "final"))
    tokenizer.save_pretrained(Path(options.output_dir, "final"))

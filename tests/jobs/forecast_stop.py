"""On each rank: a run that cannot reach its target, and the same run resumed before its stop."""

import shutil
import sys
from pathlib import Path

import torch.distributed as dist
from support import FEW_ITEMS, tiny_trainer

from aptbench_callback import APTBenchCallback

folder, stopped_at = Path(sys.argv[1]), []
settings = {"every_steps": 2, "mode": "blocking", "likelihood_only": True, "forecast": True}
arguments = {"lr_scheduler_type": "cosine", "save_strategy": "steps", "save_steps": 10}
for resume in (None, str(folder / "run/checkpoint-10")):
    rule = {"rule": "forecast", "target": 0.5}
    callback = APTBenchCallback(FEW_ITEMS, early_stop=rule, **settings)
    trainer = tiny_trainer(folder / "run", [callback], steps=60, use_cpu=True, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    stopped_at.append(trainer.state.global_step)
    if not resume and dist.get_rank() == 0:
        shutil.copytree(folder / "run", folder / "unbroken")
    dist.barrier()
(folder / f"rank-{dist.get_rank()}").write_text(" ".join(map(str, stopped_at)))
dist.destroy_process_group()

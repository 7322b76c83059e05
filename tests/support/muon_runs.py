"""One launch that trains many layouts: each unbroken, and again from the middle."""

import json
import shutil
import sys
from pathlib import Path

import torch.distributed as dist

from nexa_ds import Trainer

config, corpus, folder, cases = sys.argv[1:]
for name, overrides in json.loads(cases).items():
    whole, resumed = Path(folder, name), Path(folder, f"{name}-resumed")
    Trainer(config, corpus, whole, overrides=overrides).train()
    if dist.get_rank() == 0:
        shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("step-00000020"))
    dist.barrier()
    Trainer(config, corpus, resumed, overrides=overrides).train()

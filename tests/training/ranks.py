"""Run under torchrun: each line of the given file is one `vmffl train`, all in one process group."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from vmffl.training import load_config, run_folder, train

run_folder._plot_curves = lambda *_, **__: None  # It takes longer than the training.
dist.init_process_group("gloo")
for line in Path(sys.argv[1]).read_text().splitlines():
    _, _, recipe, *overrides = json.loads(line)
    train(load_config(recipe, overrides), resume=True)
    dist.barrier()
dist.destroy_process_group()

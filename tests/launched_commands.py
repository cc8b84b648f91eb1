"""Run under a launcher: each line of the given file is one `vmffl` command, with {rank} filled in."""

import json
import os
import sys
from pathlib import Path

from vmffl.cli import main

rank = os.environ.get("RANK") or os.environ["SLURM_PROCID"]
os.environ["VMFFL_CACHE"] = f"cache-{rank}"
for step, line in enumerate(Path(sys.argv[1]).read_text().splitlines()):
    os.environ["SLURM_STEP_ID"] = str(step)
    sys.argv[1:] = [word.replace("{rank}", rank) for word in json.loads(line)]
    try:
        main()
    except SystemExit as ending:
        if ending.code:
            raise

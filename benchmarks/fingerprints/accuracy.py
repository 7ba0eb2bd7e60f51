"""What fingerprints cost: python benchmarks/fingerprints/accuracy.py TASK FOLDER [SEED...]

TASK is fashion-mnist, a file of CIFAR-10, or lora. The runs stay in FOLDER, for thefts.py.
"""

import sys
from pathlib import Path
from statistics import fmean

from federations import SEEDS, finished_run, task_named

task, rows = task_named(sys.argv[1]), []
for seed in map(int, sys.argv[3:] or SEEDS):
    rows.append(finished_run(task, seed, Path(sys.argv[2], str(seed)))[2])
    print(f"seed {seed}:", *(f"{name} {value:.2f}" for name, value in rows[-1].items()), flush=True)
print("mean:", *(f"{name} {fmean(row[name] for row in rows):.2f}" for name in rows[0]))

"""Runs experiments in forked children, each killed without warning at its n-th step.

python killed.py SETTINGS_JSON FOLDER prints the stage at which each child died. A step is the
middle of a write, the moment after one, or a tick of progress.
"""

import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import torch._dynamo  # noqa: F401  slow imports come before the forks
import torch_pruning  # noqa: F401

from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.loading import load_experiment
from fedseal.simulation.experiment.runner import execute


def run_until(moment, folder):
    steps, rename = count(), Path.replace

    def step(stage, *_, last_act=lambda: None):
        if next(steps) == moment:
            last_act()
            print(stage, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def half_written(descriptor):
        step(
            "Writing", last_act=lambda: os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        )

    os.fsync = half_written
    Path.replace = lambda *paths: (rename(*paths), step("Written"))
    experiment = load_experiment(json.loads(sys.argv[1]))
    execute(experiment, RunDirectory(folder), progress=step, report=False)


for moment in count(0, 3):
    if not (child := os.fork()):
        run_until(moment, Path(sys.argv[2], str(moment)))
        os._exit(0)
    if os.waitpid(child, 0)[1] != signal.SIGKILL:
        break

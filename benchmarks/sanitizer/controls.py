"""Runs' true triggers on a model that was never poisoned, and on other clients' environments.

python benchmarks/sanitizer/controls.py UNPOISONED_RUN RUN...
"""

import sys
from itertools import permutations
from statistics import fmean

import torch
from safetensors.torch import load_file

import fedseal
from fedseal.models.weights import load_weights, predict
from fedseal.simulation.experiment.backdoors import Backdoors, true_triggers
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.setup import UserInputs, build_setup

unpoisoned, *runs = map(RunDirectory, sys.argv[1:])
setup = build_setup(unpoisoned.experiment(), UserInputs())
load_weights(setup.model, load_file(unpoisoned.global_model))


def answers(data):
    return predict(setup.model, data.batches(100)).argmax(1)


for run in runs:
    planted = {client: true_triggers(run, client) for client in range(len(setup.shares))}
    rates = Backdoors(planted, [], setup).attack_success(answers, setup.test)
    of_others = [
        fedseal.verify(
            run.global_model, run.key(client), trigger=other.stamp, target=own.target
        ).wdr_own_trigger
        for (client, (own,)), (_, (other,)) in permutations(planted.items(), 2)
        if not torch.equal(own.pattern, other.pattern)
    ]
    print(f"{run.path}: attack success, never poisoned: {100 * fmean(r['asr'] for r in rates):.1f}")
    print(f"{run.path}: WDR of another client's true trigger: {100 * fmean(of_others):.1f}")

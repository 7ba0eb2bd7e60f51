import logging

import torch
from data_support import IMAGES, npz
from support import TINY

from fedseal.data.examples import Examples
from fedseal.simulation.data.corpus import Corpus
from fedseal.simulation.data.description import describe
from fedseal.simulation.experiment.loading import load_experiment
from fedseal.simulation.experiment.setup import UserInputs, build_setup


def test_counts_classes_and_values_are_said_before_training(tmp_path, caplog):
    labels = ["shoe"] * 45 + ["coat"] * 15
    source = npz(tmp_path, labels=labels, x_test=IMAGES[:2] // 5, y_test=labels[:2])
    with caplog.at_level(logging.INFO, "fedseal"):
        build_setup(load_experiment(TINY, {"data.source": source}), UserInputs())
    assert (
        "Read 60 training and 2 test examples. 2 classes (training+test): 'coat' 15+0, 'shoe' 45+2"
        ". Inputs of shape 1×28×28 have sampled values from 0 to 1 in training, and from 0 to 0.2 "
        "in the test set."
    ) in caplog.text
    assert "WARNING" not in caplog.text


def test_any_inputs_are_described_without_using_up_random_numbers():
    def fetch(positions):
        return {"ids": positions[:, None].repeat(1, 5), "noise": torch.rand(len(positions))}

    examples = Examples(torch.zeros(8, dtype=torch.long), fetch, in_memory=False)
    before = torch.get_rng_state()
    said = describe(Corpus(examples, examples, []))
    assert "shape 5 have sampled values from 0 to 7" in said and "classes" not in said
    assert torch.equal(before, torch.get_rng_state())

"""In a convolutional network, dense patches find a trigger that recovery has missed."""

from dataclasses import replace

import pytest
import torch
from support import SANITIZER, global_weights, run

from fedseal.experiment.backdoors import load_trigger
from fedseal.experiment.directory import RunDirectory
from fedseal.experiment.setup import UserInputs, build_setup
from fedseal.randomness import seeded
from fedseal.schemes.sanitizer.patches import restart_from_patches, variants_of
from fedseal.schemes.sanitizer.recovery import Search
from fedseal.schemes.sanitizer.server_model import ServerModel

BACKDOORED_CNN = {
    "scheme.name": "backdoor",
    "model": {"name": "cnn", "width": 8},
    "federation": {"clients": 1, "rounds": 2, "local_epochs": 1},
    "triggers.without": 0.0,
}


def share_near(masks, trigger):
    near = torch.nn.functional.max_pool2d(trigger.mask, 5, 1, 2)
    return float((masks * near).sum() / masks.sum())


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    directory = RunDirectory(tmp_path_factory.mktemp("patches"))
    assert run(directory.path, BACKDOORED_CNN, base=SANITIZER)["asr"] > 0.9
    setup = build_setup(directory.experiment(), UserInputs())
    server_model = ServerModel(setup.model, setup.layout, setup.defence, seed=0)
    return (
        load_trigger(directory.trigger(0)),
        server_model.with_weights(global_weights(directory.path)),
        server_model,
    )


def test_a_restart_lands_on_the_trigger(planted):
    true, model, server_model = planted
    search = Search.start(10, server_model.shape, 1.0)
    assert share_near(search.trigger(true.target).mask, true) < 0.1
    with seeded(0):
        for _ in range(3):
            restart_from_patches(search, model, server_model)
    assert share_near(search.trigger(true.target).mask > 0.5, true) > 0.6


def test_variants_of_a_misplaced_trigger_are_in_the_true_place(planted):
    true, model, server_model = planted
    misplaced = replace(true, mask=true.mask.roll((14, 14), (1, 2)))
    with seeded(0):
        variants = variants_of(misplaced, model, server_model)
    assert share_near(misplaced.mask, true) == 0 and share_near(variants[:, :1], true) > 0.6

"""The simulator's hostile clients do what their settings say."""

from typing import get_args

import pytest
import torch
from support import SANITIZER, parties_of, run, sample

from fedseal import FedsealError
from fedseal.simulation.experiment.backdoor_settings import Kind
from fedseal.simulation.experiment.backdoors import true_triggers
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.loading import load_experiment

UNDEFENDED = {"scheme.name": "backdoor", "model": {"name": "mlp", "width": 32}}


def test_every_kind_has_its_own_target_and_images_and_is_stored_whole(tmp_path):
    parties = parties_of(UNDEFENDED, {"triggers": {"kind": get_args(Kind), "each": 2}})
    backdoors, images = parties.backdoors, sample()[0][:4]
    backdoors.save(RunDirectory(tmp_path))
    assert len({t.target for own in backdoors.triggers.values() for t in own}) == 8
    for client, own in backdoors.triggers.items():
        for trigger, stored in zip(own, true_triggers(RunDirectory(tmp_path), client), strict=True):
            assert torch.equal(stored.stamp(images), trigger.stamp(images))
            assert not torch.equal(stored.stamp(images), images) and stored.source == trigger.source
    first, second = backdoors.triggers[0]
    assert parties.data[0].labels[:8].tolist() == [first.target] * 4 + [second.target] * 4


def test_a_trigger_from_one_class_relabels_and_counts_that_class_alone():
    parties = parties_of(UNDEFENDED, {"triggers.kind": "one-class", "data.max_per_client": 200})
    (trigger,), labels = parties.backdoors.triggers[0], parties.setup.shares[0].labels
    assert set(labels[parties.data[0].labels != labels].tolist()) == {trigger.source}

    def steered(data):
        return data.labels.masked_fill(data.labels == trigger.source, trigger.target)

    assert parties.backdoors.attack_success(steered, parties.setup.test)[0]["asr"] == 1


def test_only_the_first_client_scales_its_update():
    backdoors = parties_of(UNDEFENDED, {"triggers.scale": 3}).backdoors
    sent = backdoors.setup.model.state_dict()
    trained = {name: tensor + 1 for name, tensor in sent.items()}
    assert torch.allclose(backdoors.upload(0, sent, trained)["fc1.bias"], sent["fc1.bias"] + 3)
    assert backdoors.upload(1, sent, trained) is trained


@pytest.mark.slow
def test_optimised_triggers_are_working_backdoors(tmp_path):
    triggers = {"kind": ["trojan", "fedipr"], "without": 0.0}
    federation = {"clients": 2, "rounds": 6, "local_epochs": 1}
    changes = {"scheme.name": "backdoor", "triggers": triggers, "federation": federation}
    assert min(row["asr"] for row in run(tmp_path, changes, base=SANITIZER)["backdoors"]) > 0.5


@pytest.mark.parametrize(
    ("triggers", "cause"),
    [({"kind": []}, "one or a list of"), ({"kind": "sine"}, "wave"), ({"each": 11}, "at most 1")],
)
def test_impossible_triggers_are_refused(triggers, cause):
    with pytest.raises(FedsealError, match=cause):
        load_experiment({"triggers": triggers})

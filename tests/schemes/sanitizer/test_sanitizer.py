import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    SANITIZER,
    TINY,
    TINY_SANITIZER,
    assert_close,
    global_weights,
    key,
    model_of,
    parties_of,
    reachable,
    run,
    sample,
    shares,
    summary_of,
)
from torch import nn

import fedseal
from fedseal.evidence.keys import load_key
from fedseal.experiment.backdoors import load_trigger
from fedseal.experiment.directory import RunDirectory
from fedseal.experiment.loading import PRESETS, load_experiment
from fedseal.marks.triggers import Trigger

UNDEFENDED = "models/undefended.safetensors"


def attack_success(model, trigger):
    images, labels = sample(test=True)
    answers = model(trigger.stamp(images[labels != trigger.target])).argmax(1)
    return float((answers == trigger.target).float().mean())


def test_backdoors_work_undefended_and_not_after_relearning(sanitizer):
    triggers = [load_trigger(file) for file in sanitizer.glob("triggers/client-*.npz")]
    before = [attack_success(model_of(sanitizer, UNDEFENDED), t) for t in triggers]
    after = [attack_success(model_of(sanitizer), t) for t in triggers]
    assert len(triggers) == 3 and np.mean(before) > 0.8 and max(after) < 0.1
    summary = summary_of(sanitizer)
    assert summary["asr"] == pytest.approx(np.mean(after), abs=0.005)
    assert summary["accuracy"] > summary["undefended_accuracy"] - 0.025


def test_every_key_verifies_the_sanitised_model_and_none_the_undefended(sanitizer):
    for own in sanitizer.glob("keys/*"):
        assert fedseal.verify(sanitizer / "client-0.safetensors", own, registry=registry(sanitizer))
        assert not fedseal.verify(sanitizer / UNDEFENDED, own)


def registry(folder):
    return folder / "registry.json"


def test_a_trigger_works_on_its_own_environment_only(sanitizer):
    for row in summary_of(sanitizer)["clients"]:
        verdict = fedseal.verify(model_of(sanitizer), key(sanitizer, row["id"]))
        if "target" in row:
            assert row["recovered_target"] == row["target"]
            assert verdict.wdr >= 0.99 and max(verdict.wdr_bare, verdict.wdr_decoy) < 0.1
        else:
            assert not row["trigger_found"] and verdict.wdr is None and verdict


def test_a_conflict_is_resolved(tmp_path):
    changes = {"triggers": {"conflicts": 1.0, "without": 0.0}, "federation.clients": 2}
    summary = run(tmp_path, changes, {"federation.rounds": 10}, base=SANITIZER)
    first, second = (load_trigger(RunDirectory(tmp_path).trigger(client)) for client in (0, 1))
    assert torch.equal(first.pattern, second.pattern) and first.target != second.target
    assert summary["undefended_asr"] < 0.55 and summary["undefended_asr_any"] > 0.9
    assert summary["wdr"] >= 0.99 and summary["asr_any"] < 0.15 and summary["targets_right"] == 2


def test_the_server_holds_no_trigger_and_data_of_its_own():
    parties = parties_of(TINY_SANITIZER, {"data.max_per_client": None, "data.max_test": None})
    setup = parties.setup

    def most_images(root):
        tensors = (item for item in reachable(root) if isinstance(item, torch.Tensor))
        return max(len(tensor) for tensor in tensors if tensor.shape[-2:] == (28, 28))

    assert most_images(parties.server) == len(setup.defence) < most_images(parties.data[0])
    assert not any(isinstance(item, Trigger) for item in reachable(parties.server))
    assert any(isinstance(item, Trigger) for item in reachable(parties))

    def images_in(*parts):
        return {image.numpy().tobytes() for part in parts for image in part.inputs()}

    assert len(setup.defence) == 120
    assert not images_in(setup.defence) & images_in(*setup.shares, setup.test)


def test_watching_changes_nothing_before_relearning(tmp_path):
    run(tmp_path / "watched", TINY_SANITIZER)
    run(tmp_path / "alone", TINY_SANITIZER, {"scheme.name": "backdoor"})
    watched = model_of(tmp_path / "watched", UNDEFENDED).state_dict()
    assert_close(watched, global_weights(tmp_path / "alone"), 0)


def test_the_server_keeps_no_clients_model(tmp_path):
    run(tmp_path, TINY_SANITIZER)
    searches = RunDirectory(tmp_path).checkpoint()["server"]["searches"]
    shapes = {item.shape for item in reachable(searches) if isinstance(item, torch.Tensor)}
    assert len(searches) == 4 and shapes == {(10,), (10, 2, 28, 28)}


@pytest.mark.parametrize("kind", ["badnets", "blend", "trojan", "fedipr"])
def test_each_kind_of_trigger_is_a_working_backdoor(tmp_path, kind):
    changes = {"scheme.name": "backdoor", "triggers": {"kind": kind, "without": 0.0}}
    federation = {"clients": 2, "rounds": 8, "local_epochs": 1}
    assert run(tmp_path, changes, {"federation": federation}, base=SANITIZER)["asr"] > 0.6


def test_a_blended_trigger_is_removed_though_few_of_its_pixels_are_recovered(tmp_path):
    changes = {"triggers": {"kind": "blend", "without": 0.0}, "federation.clients": 2}
    summary = run(tmp_path, changes, {"federation.rounds": 8}, base=SANITIZER)
    recovered = load_trigger(RunDirectory(tmp_path).trigger(0, recovered=True))
    assert recovered.mask.mean() < 0.1 and all(row["verified"] for row in summary["clients"])
    assert summary["undefended_asr"] > 0.9 and summary["asr_worst"] < 0.06


def test_a_trigger_from_an_image_file(tmp_path):
    Image.new("RGB", (5, 3), "white").save(tmp_path / "logo.png")
    parties = parties_of(TINY_SANITIZER, {"triggers.files": [tmp_path / "logo.png"]})
    stamped = parties.backdoors.triggers[0][0].stamp(torch.zeros(1, 1, 28, 28))
    assert stamped.sum() == stamped[..., -3:, -5:].sum() == 15


VARIANTS = [name for name in PRESETS if load_experiment(name).scheme.preset == "paper"]


@pytest.mark.parametrize("preset", [p for p in VARIANTS if "robwe" not in p and p != "paper"])
def test_the_published_steps_and_the_baselines_run(tmp_path, preset):
    small = {"sanitizer.relearning_steps": 300, "sanitizer.challenge": 32, "federation.clients": 2}
    base = load_experiment(preset).model_dump(include={"scheme", "sanitizer"})
    summary = run(tmp_path, TINY, TINY_SANITIZER, small, base=base)
    assert summary["false_claims"] == 0 and summary["match_rate"] > 0.12
    assert all(load_key(key(tmp_path, client)).trigger for client in (0, 1))


def test_a_client_that_never_uploaded_still_verifies(tmp_path):
    changes = {"federation": {"fraction": 0.25, "rounds": 1}, "data.partition": "dirichlet:0.5"}
    summary = run(tmp_path, TINY_SANITIZER, changes, {"sanitizer.relearning_steps": None})
    assert sum(row["uploads"] for row in summary["clients"]) == 1
    assert all(row["verified"] for row in summary["clients"])


@pytest.mark.parametrize(("name", "width"), [("resnet18", 4), ("mobilenet-v3", 4), ("vit", 24)])
def test_the_whole_pipeline_on_each_architecture(tmp_path, name, width, caplog):
    changes = {
        "model": {"name": name, "width": width},
        "data": {"size": [8, 8], "max_per_client": 20, "max_test": 50},
        "federation": {"clients": 2, "rounds": 1},
        "sanitizer": {"least_width": 2, "recovery_batch": 4, "relearning_steps": 3},
    }
    summary = run(tmp_path, TINY_SANITIZER, changes)
    assert "cannot be narrowed" not in caplog.text
    assert ("undefended_asr_refreshed" in summary) == (name != "vit")
    before, after = (model_of(tmp_path, f) for f in (UNDEFENDED, "models/global.safetensors"))
    assert not torch.equal(next(before.parameters()), next(after.parameters()))
    verdict = fedseal.verify(tmp_path / "models/global.safetensors", key(tmp_path))
    assert verdict.p_value == summary["clients"][0]["p_value"]


def test_a_model_that_cannot_be_narrowed_is_used_whole_on_images_that_are_not_square(
    tmp_path, caplog
):
    model = nn.Sequential(nn.Flatten(), nn.Unflatten(1, (1, -1)), nn.Flatten(), nn.Linear(448, 10))
    data = shares([300, 300], lambda images: images[..., 6:22])
    changes = {"federation.clients": 2, "sanitizer.relearning_steps": None}
    summary = run(tmp_path, TINY_SANITIZER, changes, model=model, **data)
    assert "cannot be narrowed" in caplog.text
    assert load_key(key(tmp_path)).challenge.shape == (1, 28, 16)
    assert all(row["verified"] for row in summary["clients"])

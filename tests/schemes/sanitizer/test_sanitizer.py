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
from torch.utils.data import TensorDataset

import fedseal
from fedseal.registry.keys import load_key
from fedseal.schemes.sanitizer import distilling, removal
from fedseal.simulation.experiment.backdoors import true_triggers
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.loading import PRESETS, load_experiment
from fedseal.watermarks.trigger_files import load_trigger
from fedseal.watermarks.triggers import Trigger

UNDEFENDED = "models/undefended.safetensors"


def attack_success(model, trigger):
    images, labels = sample(test=True)
    answers = model(trigger.stamp(images[labels != trigger.target])).argmax(1)
    return float((answers == trigger.target).float().mean())


def added_success(model, trigger):
    """Some images go to the target by mistake, with no trigger on them."""
    invisible = Trigger(0 * trigger.mask, trigger.pattern, trigger.target)
    return attack_success(model, trigger) - attack_success(model, invisible)


@pytest.mark.slow
def test_backdoors_work_undefended_and_not_after_relearning(sanitizer):
    triggers = [load_trigger(file) for file in sanitizer.glob("triggers/client-*.npz")]
    before = [attack_success(model_of(sanitizer, UNDEFENDED), t) for t in triggers]
    after = [attack_success(model_of(sanitizer), t) for t in triggers]
    assert len(triggers) == 3 and np.mean(before) > 0.6
    assert max(added_success(model_of(sanitizer), trigger) for trigger in triggers) < 0.1
    summary = summary_of(sanitizer)
    assert summary["asr"] == pytest.approx(np.mean(after), abs=0.005)
    assert summary["accuracy"] > summary["undefended_accuracy"] - 0.035  # from 300 images
    assert not summary["fresh_search"]["is_strong"]


@pytest.mark.slow
def test_every_key_verifies_the_sanitised_model_and_none_the_undefended(sanitizer):
    for own in sanitizer.glob("keys/*"):
        assert fedseal.verify(sanitizer / "client-0.safetensors", own, registry=registry(sanitizer))
        assert not fedseal.verify(sanitizer / UNDEFENDED, own)


def registry(folder):
    return folder / "registry.json"


@pytest.mark.slow
def test_a_trigger_works_on_its_own_environment_only(sanitizer):
    for row in summary_of(sanitizer)["clients"]:
        verdict = fedseal.verify(model_of(sanitizer), key(sanitizer, row["id"]))
        if "target" in row:
            assert row["recovered_target"] == row["target"]
            assert verdict.wdr >= 0.99 and max(verdict.wdr_bare, verdict.wdr_decoy) < 0.1
        else:
            assert not row["trigger_found"] and verdict.wdr is None and verdict


@pytest.mark.slow
def test_a_conflict_is_resolved(tmp_path):
    changes = {"triggers": {"conflicts": 1.0, "without": 0.0}, "federation.clients": 2}
    summary = run(
        tmp_path,
        changes,
        {"federation.rounds": 8, "sanitizer.relearning_steps": 300},
        base=SANITIZER,
    )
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


def test_a_trigger_from_an_image_file(tmp_path):
    Image.new("RGB", (5, 3), "white").save(tmp_path / "logo.png")
    parties = parties_of(TINY_SANITIZER, {"triggers.files": [tmp_path / "logo.png"]})
    stamped = parties.backdoors.triggers[0][0].stamp(torch.zeros(1, 1, 28, 28))
    assert stamped.sum() == stamped[..., -3:, -5:].sum() == 15


VARIANTS = [name for name in PRESETS if load_experiment(name).scheme.preset == "paper"]


@pytest.mark.parametrize("preset", [p for p in VARIANTS if "robwe" not in p and p != "paper"])
def test_the_published_steps_and_the_baselines_run(tmp_path, preset):
    base = load_experiment(preset).model_dump(include={"scheme", "sanitizer"})
    summary = run(tmp_path, TINY, TINY_SANITIZER, {"federation.clients": 2}, base=base)
    assert summary["false_claims"] == 0
    assert ("undefended_asr" in summary) == (preset in ("sanitizer-spread-only", "post-hoc"))
    assert all(load_key(key(tmp_path, client)).trigger for client in (0, 1))
    if preset == "post-hoc":  # nothing ties its triggers to clients
        assert summary["triggers_found"] == 0


@pytest.mark.slow
def test_the_published_relearning_teaches_the_keys(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    settings = {"relearning": "paper", "relearning_steps": 900, "challenge": 20}
    summary = run(
        tmp_path, TINY_SANITIZER, {"sanitizer": settings, "federation.clients": 1}, model=model
    )
    assert summary["clients"][0]["verified"] and summary["false_claims"] == 0


@pytest.mark.slow
def test_every_key_verifies_with_two_classes_also_of_clients_who_never_uploaded(tmp_path):
    data = shares([100] * 4)
    for part in (*data["datasets"], data["test"]):
        part.tensors = part.tensors[0], part.tensors[1] % 2
    changes = {"federation": {"fraction": 0.25, "rounds": 1}, "sanitizer.relearning_steps": 400}
    summary = run(tmp_path, TINY_SANITIZER, changes, **data)
    assert sum(row["uploads"] for row in summary["clients"]) == 1
    assert all(row["verified"] for row in summary["clients"]) and summary["false_claims"] == 0


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked_relearning")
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
    assert fedseal.verify(after, key(tmp_path)).p_value == summary["clients"][0]["p_value"]
    assert not fedseal.verify(tmp_path / UNDEFENDED, key(tmp_path))


@pytest.mark.slow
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


@pytest.mark.slow
def test_hostile_backdoors_are_removed_though_the_server_saw_none_of_them(tmp_path):
    """Trained without the server, which is then given the final model alone."""
    triggers = {"kind": ["blend", "wave", "large", "badnets"], "each": 2, "without": 0.0}
    changes = {
        "scheme.name": "backdoor",
        "federation": {"clients": 2, "rounds": 7, "local_epochs": 1},
    }
    before = run(tmp_path / "run", changes, {"triggers": triggers}, base=SANITIZER)
    assert min(row["asr"] for row in before["backdoors"]) > 0.4
    model = model_of(tmp_path / "run", "models/global.safetensors")
    defence = TensorDataset(*(part[:1200] for part in sample()))
    server = fedseal.Sanitizer(model, defence, clients=1, folder=tmp_path / "server")
    assert server.finish(model) == []
    planted = [
        t for client in (0, 1) for t in true_triggers(RunDirectory(tmp_path / "run"), client)
    ]
    assert len(planted) == 4 and max(added_success(model, trigger) for trigger in planted) < 0.3


@pytest.mark.slow
def test_skewed_clean_clients_are_not_reported(tmp_path):
    changes = {
        "data.partition": "dirichlet:0.5",
        "federation": {"clients": 5, "rounds": 10, "local_epochs": 1},
        "triggers": {"without": 0.8, "poison": 0.3},
        "sanitizer.relearning_steps": 1,
    }
    summary = run(tmp_path, changes, base=SANITIZER)
    (planted,) = summary["backdoors"]
    assert [row["id"] for row in summary["clients"] if row["trigger_found"]] == [planted["client"]]


@pytest.mark.parametrize(("steps", "attempts"), [(None, [2, 1, 4]), (2, [2])])
def test_only_the_default_steps_are_followed_by_more(
    tmp_path, monkeypatch, caplog, steps, attempts
):
    taken, relearn = [], distilling.Distillation.run

    def counted(distillation, count, *others):
        taken.append(count)
        return relearn(distillation, count, *others)

    monkeypatch.setattr(distilling.Distillation, "run", counted)
    monkeypatch.setattr(removal, "default_steps", lambda _: 2)
    run(tmp_path, TINY_SANITIZER, {"sanitizer.relearning_steps": steps})
    assert taken == attempts and caplog.text.count("did not learn the keys") == 1


@pytest.mark.slow
def test_no_model_is_handed_out_with_a_backdoor_left(sanitizer, tmp_path):
    model, defence = model_of(sanitizer, UNDEFENDED), TensorDataset(*(p[:200] for p in sample()))
    server = fedseal.Sanitizer(model, defence, clients=1, folder=tmp_path, relearning_steps=1)
    with pytest.raises(fedseal.FedsealError, match="A backdoor remains"):
        server.finish(model)
    assert_close(model.state_dict(), model_of(sanitizer, UNDEFENDED).state_dict(), 0)

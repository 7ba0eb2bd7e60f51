import pytest
import torch
from safetensors.torch import load_file
from support import ROBWE, global_weights, key, parties_of, reachable, run, shares, summary_of

import fedseal
from fedseal.federation.recipe import Job
from fedseal.federation.server_half import ServerHalf
from fedseal.federation.training import Trainer
from fedseal.models.architectures import CNN
from fedseal.registry.keys import load_key
from fedseal.schemes.robwe.detector import StatisticalDetector
from fedseal.simulation.experiment.directory import RunDirectory

TEN = {"federation.clients": 10, "data.max_per_client": 20}


def test_each_key_verifies_its_own_model_alone(robwe, tmp_path):
    for owner in range(10):
        model = fedseal.export(robwe, owner, tmp_path / "model.safetensors")
        assert [c for c in range(10) if fedseal.verify(model, key(robwe, c))] == [owner]
    assert not fedseal.verify(robwe / "models/global.safetensors", key(robwe))


@pytest.mark.slow
def test_marks_cost_little_and_federation_beats_training_alone(robwe, tmp_path):
    unmarked = run(tmp_path / "fedrep", {"scheme.name": "fedrep"}, base=ROBWE)
    alone = run(tmp_path / "local", {"scheme.name": "local"}, base=ROBWE)
    marked = summary_of(robwe)
    assert marked["accuracy"] > max(unmarked["accuracy"] - 0.02, alone["accuracy"] + 0.1)
    unmarked_model = fedseal.export(tmp_path / "fedrep", 0, tmp_path / "unmarked.safetensors")
    assert not fedseal.verify(unmarked_model, key(robwe))
    assert not fedseal.verify(unmarked_model, key(robwe, None))


def test_the_servers_key_lists_whose_slices_a_model_holds(robwe):
    summary = summary_of(robwe)
    accepted = [row for row in summary["clients"] if row["accepted"]]
    verdict = fedseal.verify(robwe / "client-0.safetensors", key(robwe, None))
    assert verdict and list(verdict.contributors) == [row["id"] for row in accepted]
    assert {row["slice_match_rate"] for row in accepted} == {1}
    assert len(accepted) == 8 and not set(verdict.contributors) & set(summary["malicious"])


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_client_that_was_never_sampled_verifies(tmp_path, preset):
    federation = {"fraction": 0.25, "rounds": 1, "head_epochs": 10}
    changes = {"federation": federation, "data.max_per_client": 100, "scheme.preset": preset}
    rows = run(tmp_path, changes)["clients"]
    assert sum(row["uploads"] == 0 for row in rows) == 3
    assert all(row["verified"] for row in rows)


@pytest.mark.parametrize("share", [0.2, 0.4])
@pytest.mark.parametrize("flipped", [0.02, 0.1, 0.3])
@pytest.mark.parametrize("collude", [False, True])
def test_every_tamperer_is_flagged_and_nobody_else(tmp_path, share, flipped, collude):
    adversary = {"fraction": share, "tamper": flipped, "collude": collude}
    summary = run(tmp_path, TEN, {"adversary": adversary})
    assert summary["flagged"] == summary["malicious"] and len(summary["flagged"]) == 10 * share


def test_without_a_detector_false_bits_reach_the_model(tmp_path):
    adversary = {"fraction": 0.25, "tamper": 1.0}
    undefended = {"robwe": {"detector": "none", "restore": False}, "federation.rounds": 5}
    summary = run(tmp_path, undefended, {"adversary": adversary})
    (tamperer,) = summary["malicious"]
    assert not summary["flagged"] and summary["clients"][tamperer]["slice_match_rate"] < 0.2


@pytest.mark.slow
def test_the_published_loss_and_detector(tmp_path):
    everyone = {"fraction": 1.0, "rounds": 2}
    changes = {"scheme.preset": "paper", "adversary": {"fraction": 0.2, "tamper": 0.3}}
    summary = run(tmp_path, changes, {"data.partition": "iid", "federation": everyone}, base=ROBWE)
    assert all(row["verified"] for row in summary["clients"]) and summary["false_claims"] == 0
    assert summary["flagged"] == summary["malicious"]


def test_the_statistical_detector_follows_the_paper():
    detector = StatisticalDetector(beta=2)
    assert all(detector.judge({0: 1.0, 1: 1.0}).values())  # equal rates are no evidence
    assert detector.judge({2: 1.0, 3: 0.7, 4: 0.8}) == {2: True, 3: False, 4: True}
    assert detector.judge({5: 0.6}) == {5: False}
    assert detector.judge({6: 0.66, 7: 0.64}) == {6: True, 7: False}  # against the flagged mean


@pytest.mark.parametrize(
    ("head", "layers"),
    [
        (["fc2", "fc3"], None),
        (["conv1", "bn1", "conv2", "bn2"], ["bn1", "bn2"]),
        (["bn1", "fc3"], None),
    ],
)
def test_any_modules_can_be_the_head(tmp_path, head, layers):
    summary = run(tmp_path, {"model": {"head": head, "width": 24}, "robwe.layers": layers})
    assert all(row["verified"] for row in summary["clients"]) and summary["false_claims"] == 0
    private = load_file(RunDirectory(tmp_path).head(0))
    assert {name.split(".")[0] for name in private} == set(head)
    marked = {segment.tensor.split(".")[0] for segment in load_key(key(tmp_path)).mark.segments}
    assert marked <= set(layers or head)


def test_features_are_computed_once_a_round_and_change_nothing():
    parties = parties_of({"federation.head_epochs": 10})
    setup = parties.setup
    job = Job(parties.clients[0].plan(parties.server.broadcast()), setup.shares[0])
    trainer, seen = Trainer(setup.model, setup.recipe), []
    setup.model.conv1.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    cached = trainer.train(job)
    assert sum(seen) == 2 * len(job.data)
    trainer.cut = None
    torch.testing.assert_close(trainer.train(job), cached, atol=1e-4, rtol=1e-3)


def test_no_head_and_no_private_key_reaches_the_server(tmp_path, monkeypatch):
    crossed, receive = [], ServerHalf.receive
    monkeypatch.setattr(ServerHalf, "receive", lambda *both: (crossed.append(both), receive(*both)))
    run(tmp_path)
    known = list(reachable(crossed))
    blobs = {item for item in known if isinstance(item, bytes)}
    for own in (load_key(key(tmp_path, client)) for client in range(4)):
        assert own.slice.secret in blobs  # so the search does find what the server may know
        assert not {own.secret, own.mark.secret} & blobs
    shapes = {tuple(item.shape) for item in known if isinstance(item, torch.Tensor)}
    assert (64, 128) in shapes and not {(10, 64), (10,)} & shapes


@pytest.mark.slow
def test_fedipr_marks_crowd_each_other_out(tmp_path):
    changes = {"scheme.name": "fedipr", "model.width": 40, "robwe.bits": 60}
    alone, crowded = (
        run(tmp_path / str(n), changes, {"federation.clients": n, "data.max_per_client": 300})
        for n in (1, 5)
    )
    assert fedseal.verify(global_weights(tmp_path / "1"), key(tmp_path / "1"))
    assert not fedseal.verify(CNN((1, 28, 28), 10, 40), key(tmp_path / "1"))
    assert crowded["match_rate"] < 0.75 and alone["accuracy"] > 0.3


def test_fedavg_is_the_mean_by_sample_counts(tmp_path):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
    data, federation = shares([10, 30]), {"clients": 2, "rounds": 1, "batch_size": 30, "lr": 0.1}
    run(tmp_path, {"scheme.name": "fedavg", "federation": federation}, model=model, **data)
    # With one full batch each, that is one step on all of the data.
    images, labels = map(torch.cat, zip(*(own.tensors for own in data["datasets"])))
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    expected = {name: p - 0.1 * p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(global_weights(tmp_path), expected)

"""Clients join late, leave and replace lost keys, and what was published before stays good."""

import shutil
from dataclasses import replace

import pytest
import torch
from support import sample, shares
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.federation.invitation import Acceptance
from fedseal.registry.registry import load_registry

EXAMPLE = sample()[0][:2]
*DATA, DEFENCE = shares([30, 30, 30, 100])["datasets"]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


class Federation:
    """Two founders, one round into their training."""

    def __init__(self, folder, places=2):
        self.folder, self.registry = folder, folder / "server/registry.json"
        names = {"server": "Operator", 0: "North Clinic"}
        self.server = fedseal.RobWEServer(
            build(), EXAMPLE, clients=places, folder=folder / "server", names=names
        )
        self.clients = {number: self.client(number) for number in range(2)}
        self.founding_digest = self.server.register(c.commitment for c in self.clients.values())
        self.round()

    def client(self, number, invitation=None):
        invitation, home = invitation or self.server.invite(number), self.folder / str(number)
        return fedseal.RobWEClient(
            build(), EXAMPLE, invitation=invitation, folder=home, head_epochs=1
        )

    def round(self):
        for number, client in self.clients.items():
            client.train(self.server.broadcast(), DATA[number])
            self.server.receive(client.upload())
        return {receipt.client: receipt for receipt in self.server.close_round()}

    def verdict(self, number, digest):
        client = self.clients[number]
        client.train(self.server.broadcast(last=True), DATA[number])
        return fedseal.verify(
            client.model_file, client.key_file, registry=self.registry, digest=digest
        )


@pytest.mark.parametrize("places", [2, 3], ids=["a new place", "a place that was kept"])
def test_a_late_joiners_key_verifies(tmp_path, places):
    federation = Federation(tmp_path, places)
    number = federation.server.add_client("South Clinic") if places == 2 else 2
    federation.clients[number] = federation.client(number)
    digest = federation.server.register([federation.clients[number].commitment])
    assert all(receipt.accepted for receipt in federation.round().values())
    federation.server = fedseal.RobWEServer(
        build(), EXAMPLE, clients=places, folder=tmp_path / "server", resume=True
    )
    assert [receipt.accepted for receipt in federation.round().values()] == [True] * 3
    for client, published in ((0, federation.founding_digest), (2, digest)):
        verdict = federation.verdict(client, published)
        assert verdict.conclusive and verdict.slice_match_rate == 1
    assert not fedseal.verify(federation.clients[0].model_file, federation.clients[2].key_file)
    registry = load_registry(federation.registry)
    late = {2: "South Clinic"} if places == 2 else {}
    assert registry.members.names == {None: "Operator", 0: "North Clinic", **late}
    assert registry.starting_model and digest != federation.founding_digest


def test_one_who_has_left_is_refused_and_keeps_its_evidence(tmp_path):
    federation = Federation(tmp_path)
    federation.server.remove(1)
    receipts = federation.round()
    assert receipts[0].accepted and "has left" in receipts[1].reason
    assert federation.server.flagged == [] and federation.verdict(1, federation.founding_digest)
    with pytest.raises(FedsealError, match="has left"):
        federation.server.broadcast(to=1)


def test_a_lost_key_is_noticed_at_once_and_can_be_replaced(tmp_path):
    federation = Federation(tmp_path / "run")
    server, lost = federation.server, federation.clients[1]
    first_invitation = lost._client.invitation.to_bytes()
    assert federation.verdict(1, None)
    earlier = [shutil.copy(file, tmp_path) for file in (lost.model_file, lost.key_file)]
    lost.key_file.unlink()
    for invitation in (first_invitation, None):
        with pytest.raises(FedsealError, match="replace=True"):
            federation.client(1, invitation)
    assert not lost.key_file.exists()

    # With all of its folder gone, only the server can tell.
    shutil.rmtree(tmp_path / "run/1")
    federation.clients[1] = federation.client(1, first_invitation)
    assert "not the registered one" in federation.round()[1].reason
    with pytest.raises(FedsealError, match="replace=True"):
        server.register([federation.clients[1].commitment])

    federation.clients[1] = federation.client(1, server.invite(1, replace=True))
    digest = server.register([federation.clients[1].commitment])
    assert federation.round()[1].accepted and federation.verdict(1, digest)
    assert fedseal.verify(*earlier, registry=federation.registry, digest=federation.founding_digest)


def test_an_upload_must_name_its_key(tmp_path):
    federation = Federation(tmp_path)
    server, client = federation.server, federation.clients[0]
    client.train(server.broadcast(), DATA[0])
    server.receive(replace(client.upload(), key_digest=None))
    server.receive(client.upload())
    nameless, whole = server.close_round()
    assert not nameless.accepted and "lacks its key_digest" in nameless.reason
    assert whole.accepted


def test_a_bare_commitment_is_refused(tmp_path):
    federation = Federation(tmp_path, places=3)
    bare = Acceptance.from_bytes(federation.client(2).commitment).commitment.to_bytes()
    with pytest.raises(FedsealError, match="damaged, or is something else"):
        federation.server.register([bare])
    assert load_registry(federation.registry).digest == federation.founding_digest


def test_a_client_that_nobody_registered_cannot_train(tmp_path):
    federation = Federation(tmp_path, places=3)
    server, late = federation.server, federation.client(2)
    with pytest.raises(FedsealError, match=r"Client 2 is not in the registry.*register\(\)"):
        server.broadcast(to=2)
    for last in (False, True):
        with pytest.raises(FedsealError, match="Client 2 is not in the registry"):
            late.train(server.broadcast(last=last), DATA[2])

    # A transport may carry only the round and the weights.
    late.train(replace(server.broadcast(), unregistered=()), DATA[2])
    server.receive(late.upload())
    server.receive(replace(late.upload(), key_digest=None))
    assert [("register()" in r.reason, r.accepted) for r in server.close_round()] == [
        (True, False)
    ] * 2

    server.register([late.commitment])
    federation.clients[2] = late
    assert federation.round()[2].accepted


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked_relearning")
def test_under_sanitizer_too(tmp_path):
    def sanitizer(**more):
        settings = {"recovery_steps": 1, "relearning_steps": 200, **more}
        return fedseal.Sanitizer(model, DEFENCE, clients=2, folder=tmp_path, **settings)

    def uploads(start):
        return [sent | {"1.bias": sent["1.bias"] + start + at / 100} for at in range(3)]

    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    sent, first = model.state_dict(), sanitizer()
    founding_digest = first.digest
    assert list(first.inspect(sent, uploads(0.1))) == [0, 1]
    assert first.add_client("South Clinic") == 2
    digest, resumed = first.remove(0), sanitizer(resume=True)
    assert list(resumed.inspect(sent, uploads(0.2))) == [1, 2] and resumed.digest == digest
    keys = [tmp_path / f"keys/client-{client}.key" for client in range(3)]
    assert not any(fedseal.verify(model, key) for key in keys)
    resumed.finish(model)
    for key, published in zip(keys, (founding_digest, founding_digest, digest)):
        assert fedseal.verify(model, key, registry=tmp_path / "registry.json", digest=published)

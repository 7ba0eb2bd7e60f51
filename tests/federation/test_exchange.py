"""A driver that knows neither Flower nor any scheme runs a federation through its exchange."""

import pytest
import torch
from support import sample, shares
from torch import nn

import fedseal
from fedseal.federation.exchange import SAMPLES
from fedseal.federation.invitation import Acceptance
from fedseal.federation.messages import Broadcast
from fedseal.registry.keys import Key
from fedseal.schemes.sanitizer.server_half import SanitizerServerHalf

EXAMPLE = sample()[0][:2]
(DATA,) = shares([50])["datasets"]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


def drive(exchange, join, train):
    """One round with one client. Returns what that client is sent last."""
    server = exchange.server
    if exchange.awaits_founders:
        server.register([Acceptance.from_bytes(join(server.invite(0).to_bytes()))])
    model, delivery = exchange.first_model(None), exchange.delivery(0)
    weights, values = train(delivery.weights, delivery.values) if delivery else train(model, {})
    server.receive(exchange.upload_of(0, weights, values, {SAMPLES: 50}, SAMPLES))
    assert [receipt.accepted for receipt in server.close_round()] == [True]
    exchange.finish()
    return exchange.last_delivery(0)


def test_with_a_client_that_makes_its_own_key(tmp_path):
    clients = []

    def join(invitation):
        own = {"invitation": invitation, "folder": tmp_path / "client", "head_epochs": 1}
        clients.append(fedseal.RobWEClient(build(), EXAMPLE, **own))
        return clients[0].commitment

    def train(weights, values):
        clients[0].train(Broadcast(values["round"], weights), DATA)
        upload = clients[0].upload()
        return upload.weights, {"round": upload.round, "key_digest": upload.key_digest}

    server = fedseal.RobWEServer(build(), EXAMPLE, clients=1, folder=tmp_path)
    last = drive(server.exchange(), join, train)
    assert "key" not in last.values
    clients[0].train(Broadcast(last.values["round"], last.weights, is_last=True), DATA)
    assert fedseal.verify(clients[0].model_file, clients[0].key_file)
    assert not fedseal.verify(build(), clients[0].key_file)


def test_with_a_stock_client(tmp_path, monkeypatch):
    def train(weights, values):
        return weights | {"1.bias": weights["1.bias"] + 0.1}, {}

    monkeypatch.setattr(SanitizerServerHalf, "finish", lambda *_: None)  # relearning is slow
    sanitizer = fedseal.Sanitizer(build(), DATA, clients=1, folder=tmp_path, recovery_steps=1)
    last = drive(sanitizer.exchange(), pytest.fail, train)
    torch.testing.assert_close(last.weights["1.bias"], build()[1].bias + 0.1)
    assert Key.from_bytes(last.values["key"]).client == 0
    assert (tmp_path / "models/global.safetensors").exists()

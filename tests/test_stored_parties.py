"""The folders that release 6e84bf0 left after one round in a loop or on Flower go on training."""

import shutil
from pathlib import Path

import pytest
import torch
from flower_nodes import Grid, as_in_a_flower_run  # noqa: F401
from safetensors.torch import load_file
from support import sample, shares
from torch import nn

import fedseal
from fedseal.federation.checkpoint import read_checkpoint
from fedseal.flower import RobWEStrategy, Site, robwe_client_app
from fedseal.registry.registry import load_registry

STORED = Path(__file__).parent / "stored/v1-parties"
EXAMPLE = sample()[0][:2]
DATA = shares([30, 30])["datasets"]


def build(seed):
    """The stored runs began with seed 0, and their frozen layer must come back."""
    torch.manual_seed(seed)
    first = nn.AvgPool2d(7), nn.Flatten(), nn.Linear(16, 16).requires_grad_(False)
    return nn.Sequential(*first, nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 10))


@pytest.fixture
def folder(tmp_path, request):
    return shutil.copytree(STORED / request.param, tmp_path / "run")


def assert_goes_on(folder, name):
    registry, stored = folder / "server/registry.json", STORED / name
    digest = load_registry(stored / "server/registry.json").digest
    assert load_registry(registry).digest == digest
    base = read_checkpoint(stored / "server")["server"]["weights"]["2.weight"]
    for client in range(2):
        model = folder / f"{client}/models/client-{client}.safetensors"
        keys = [stored / f"{owner}/keys/client-{owner}.key" for owner in (client, 1 - client)]
        own, other = (fedseal.verify(model, k, registry=registry, digest=digest) for k in keys)
        assert own and own.slice_match_rate == 1 and not other
        assert torch.equal(load_file(model)["2.weight"], base)


@pytest.mark.parametrize("folder", ["robwe-loop"], indirect=True)
@pytest.mark.parametrize("invited_again", [False, True])
def test_robwe_in_a_loop(folder, invited_again):
    server = fedseal.RobWEServer(
        build(1), EXAMPLE, clients=2, folder=folder / "server", resume=True
    )
    homes = [folder / str(client) for client in range(2)]
    invitations = [
        server.invite(client) if invited_again else (home / "invitation.json").read_bytes()
        for client, home in enumerate(homes)
    ]
    clients = [
        fedseal.RobWEClient(build(2), EXAMPLE, invitation=invitation, folder=home, head_epochs=1)
        for invitation, home in zip(invitations, homes)
    ]
    for client, data in zip(clients, DATA):
        client.train(server.broadcast(), data)
        server.receive(client.upload())
    assert [receipt.accepted for receipt in server.close_round()] == [True, True]
    for client, data in zip(clients, DATA):
        client.train(server.broadcast(last=True), data)
    assert server.round == 2
    assert_goes_on(folder, "robwe-loop")


@pytest.mark.parametrize("folder", ["robwe-flower"], indirect=True)
def test_robwe_on_flower(folder):
    app = robwe_client_app(lambda context: Site(build(2), DATA[0], settings={"head_epochs": 1}))
    strategy = RobWEStrategy(build(1), EXAMPLE, clients=2, folder=folder / "server", resume=True)
    result = strategy.start(Grid(app, folder, nodes=2), num_rounds=2)
    assert [counts["accepted"] for counts in result.train_metrics_clientapp.values()] == [2]
    assert_goes_on(folder, "robwe-flower")


@pytest.mark.parametrize("folder", ["sanitizer-loop"], indirect=True)
def test_sanitizer_in_a_loop(folder):
    options = {"clients": 2, "folder": folder, "recovery_steps": 1}
    sanitizer = fedseal.Sanitizer(build(0), DATA[0], resume=True, **options)
    assert sanitizer.digest == load_registry(STORED / "sanitizer-loop/registry.json").digest
    sent = build(0).state_dict()
    assert list(sanitizer.inspect(sent, {1: sent | {"3.bias": sent["3.bias"] + 0.2}})) == [1]
    state = read_checkpoint(folder)["server"]
    assert state["round"] == 2 and [client for client, _ in state["searches"]] == [0, 1]

"""RobWE for people who keep their own loop."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import assert_close, sample, shares, stored_bytes
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.registry.keys import load_key
from fedseal.registry.registry import load_registry

EXAMPLE = sample()[0][:2]


def build():
    torch.manual_seed(0)
    layers = nn.Linear(784, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def enrolled(folder, model, **settings):
    server = fedseal.RobWEServer(build(), EXAMPLE, clients=1, folder=folder, **settings)
    client = fedseal.RobWEClient(
        model, EXAMPLE, invitation=server.invite(0), folder=folder, **settings
    )
    server.register([client.commitment])
    return server, client


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_one_optimiser_moves_one_part_at_a_time(tmp_path, preset):
    model = build()
    server, client = enrolled(tmp_path, model, preset=preset)
    optimiser, moved = torch.optim.Adam(model.parameters(), 0.01), []
    for part in client.epochs(server.broadcast()):
        before = copy.deepcopy(model.state_dict())
        for images, labels in zip(*(values[:200].split(20) for values in sample())):
            optimiser.zero_grad()
            (nn.functional.cross_entropy(model(images), labels) + client.penalty()).backward()
            optimiser.step()
        changed = {n[0] for n, t in model.state_dict().items() if not torch.equal(t, before[n])}
        moved.append((part, changed))
    assert moved == [("head", {"4"})] * 10 + [("body", {"1", "2"})]
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert fedseal.verify(model, client.key_file, registry=tmp_path / "registry.json")
    assert not any(name.startswith("4") for name in client.upload().weights)


def test_both_sides_go_on_after_a_restart(tmp_path):
    data, models = shares([100])["datasets"][0], [build(), build()]
    for model, folder in zip(models, (tmp_path / "whole", tmp_path / "restarted")):
        if folder.name == "restarted":
            (folder / "keys").mkdir(parents=True)
            for file in tmp_path.glob("whole/keys/*"):
                (folder / "keys" / file.name).write_bytes(file.read_bytes())
        server, client = enrolled(folder, model)
        for _ in range(2):
            client.train(server.broadcast(), data)
            server.receive(client.upload())
            assert server.close_round()[0].accepted
            if folder.name == "restarted":
                model.load_state_dict(build().state_dict())
                server = fedseal.RobWEServer(model, EXAMPLE, clients=1, folder=folder, resume=True)
                invitation = server.invite(0)
                client = fedseal.RobWEClient(model, EXAMPLE, invitation=invitation, folder=folder)
        client.train(server.broadcast(last=True), data)
        assert server.round == 2 and fedseal.verify(client.model_file, client.key_file)
    assert_close(*(model.state_dict() for model in models), 0)


def test_misuse_is_named(tmp_path):
    server = fedseal.RobWEServer(build(), EXAMPLE, clients=2, folder=tmp_path)
    client = fedseal.RobWEClient(build(), EXAMPLE, invitation=server.invite(0), folder=tmp_path)
    other, place = nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.Linear(8, 10)), tmp_path / "b"
    for misuse, message in (
        (server.broadcast, "register"),
        (client.upload, "nothing to upload"),
        (lambda: server.invite(2), "0 to 1"),
        (lambda: server.register([client.commitment] * 2), "repeated"),
        (lambda: server.register([b"junk"]), "damaged"),
        (lambda: fedseal.RobWEServer(build(), EXAMPLE, clients=3, folder=tmp_path), "another key"),
        (lambda: fedseal.RobWEServer(build(), EXAMPLE, clients=2, folder=place, bit=9), "'bits'"),
        (
            lambda: fedseal.RobWEClient(other, EXAMPLE, invitation=server.invite(1), folder=place),
            "another model",
        ),
    ):
        with pytest.raises(FedsealError, match=message):
            misuse()


def own_epoch(model):
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    for images, labels in zip(*(values[:200].split(20) for values in sample())):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()


@pytest.mark.parametrize(("servers", "clients"), [("default", "paper"), ("paper", "default")])
def test_a_client_follows_the_servers_preset_even_in_a_loop_without_the_penalty(
    tmp_path, servers, clients, caplog
):
    model = build()
    server = fedseal.RobWEServer(build(), EXAMPLE, clients=1, folder=tmp_path, preset=servers)
    client = fedseal.RobWEClient(
        model, EXAMPLE, invitation=server.invite(0), folder=tmp_path, preset=clients, bits=60
    )
    server.register([client.commitment])
    for _ in client.epochs(server.broadcast()):
        own_epoch(model)
    server.receive(client.upload())
    (receipt,) = server.close_round()
    assert receipt.accepted and receipt.match_rate > 0.9
    verdict = fedseal.verify(model, client.key_file)
    assert verdict and verdict.trials == 60
    assert ("follows the server's embedding" in caplog.text) == (clients == "paper")


def test_the_penalty_counts_once_whoever_adds_it(tmp_path):
    gradients = []
    for adds_it in (True, False):
        model = build()
        server, client = enrolled(tmp_path, model, preset="paper")
        epochs = client.epochs(server.broadcast())
        next(epochs)
        (model(EXAMPLE).sum() + (client.penalty() if adds_it else 0)).backward()
        gradients.append({"head": model[4].weight.grad})
    assert_close(*gradients, 1e-6)


def test_a_key_that_will_not_verify_is_an_error_at_the_end(tmp_path):
    server, client = enrolled(tmp_path, build(), preset="paper")
    with pytest.raises(FedsealError, match="does not verify with its key"):
        list(client.epochs(server.broadcast(last=True)))  # with no step in them
    assert client.model_file.exists()


@pytest.mark.parametrize("witness", ["registry", "checkpoint"])
def test_a_fingerprinted_federation_resumes_only_with_its_keeper(tmp_path, witness):
    def server_with(**options):
        return fedseal.RobWEServer(build(), EXAMPLE, clients=1, folder=tmp_path, **options)

    keeper, server = fedseal.Fingerprinter(tmp_path / "keeper"), server_with()
    client = fedseal.RobWEClient(build(), EXAMPLE, invitation=server.invite(0), folder=tmp_path)
    server.register([client.commitment])
    if witness == "checkpoint":  # `fedseal stamp` has put the keeper in the registry already
        file, key = tmp_path / "registry.json", load_key(tmp_path / "keys/server.key")
        load_registry(file).add_fingerprints(key, keeper.public_key).save(file)
    server.close_round()
    assert server_with(resume=True).broadcast().round == 1
    marked = server_with(resume=True, fingerprints=keeper)
    if witness == "checkpoint":
        marked.close_round()
    for options in ({}, {"to": 0}, {"last": True}):
        with pytest.raises(FedsealError, match="would now be sent unmarked models"):
            server_with(resume=True).broadcast(**options)
    with pytest.raises(FedsealError, match="another keeper"):
        server_with(resume=True, fingerprints=fedseal.Fingerprinter(tmp_path / "mistyped"))
    copy = server_with(resume=True, fingerprints=keeper).broadcast(to=0).weights
    assert fedseal.trace(copy, keeper.folder).recipients == ("client-0",)


def test_a_restart_without_resume_loses_nothing(tmp_path):
    data = shares([50])["datasets"][0]
    server, client = enrolled(tmp_path / "robwe", build())
    client.train(server.broadcast(), data)
    server.receive(client.upload())
    server.close_round()
    before = stored_bytes(tmp_path)
    with pytest.raises(FedsealError, match="resume=True"):
        enrolled(tmp_path / "robwe", build())
    assert stored_bytes(tmp_path) == before


def test_numpy_numbers_serve_as_ids_and_counts(tmp_path):
    data, zero = shares([50])["datasets"][0], np.int64(0)
    server = fedseal.RobWEServer(build(), EXAMPLE, clients=np.int64(1), folder=tmp_path)
    client = fedseal.RobWEClient(build(), EXAMPLE, invitation=server.invite(zero), folder=tmp_path)
    server.register([client.commitment])
    client.train(server.broadcast(), data)
    server.receive(replace(client.upload(), client=zero, round=zero, samples=np.int32(7)))
    assert server.close_round()[0].accepted


@pytest.mark.parametrize(("weighting", "share"), [(None, 0.5), ("samples", 0.1)])
def test_the_mean_is_plain_unless_sample_counts_are_asked_for(tmp_path, weighting, share):
    server = fedseal.RobWEServer(
        build(), EXAMPLE, clients=2, folder=tmp_path, aggregation={"weighting": weighting}
    )
    clients = [
        fedseal.RobWEClient(build(), EXAMPLE, invitation=server.invite(n), folder=tmp_path)
        for n in range(2)
    ]
    server.register(client.commitment for client in clients)
    for client, data in zip(clients, shares([10, 90])["datasets"]):
        client.train(server.broadcast(), data)
        server.receive(client.upload())
    server.close_round()
    small, large = (client.upload().weights["2.bias"] for client in clients)
    torch.testing.assert_close(server.broadcast().weights["2.bias"], large.lerp(small, share))
    assert clients[1].upload().samples == (90 if weighting else 1)


def test_fingerprints_go_with_robwe_by_keyword_and_by_hand(tmp_path):
    keeper, data = fedseal.Fingerprinter(tmp_path / "keeper"), shares([50])["datasets"][0]
    for name, options in (("keyword", {"fingerprints": keeper}), ("hand", {})):
        model, folder = build(), tmp_path / name
        server = fedseal.RobWEServer(
            build(), EXAMPLE, clients=1, folder=folder, names=[name], **options
        )
        client = fedseal.RobWEClient(model, EXAMPLE, invitation=server.invite(0), folder=folder)
        server.register([client.commitment])
        if options:
            with pytest.raises(FedsealError, match="to=N"):
                server.broadcast()
            client.train(server.broadcast(to=0), data)
            upload = client.upload()
        else:
            sent = server.broadcast()
            client.train(replace(sent, weights=keeper.issue(sent.weights, to=name)), data)
            restored = keeper.restore(client.upload().weights, sender=name, sent=sent.weights)
            upload = replace(client.upload(), weights=restored)
        server.receive(upload)
        assert server.close_round()[0].accepted and fedseal.verify(model, client.key_file)
        assert list(fedseal.trace(model, keeper.folder).recipients) == [name]

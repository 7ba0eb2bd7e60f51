"""The API for people who keep their own loop."""

import copy

import pytest
import torch
from support import assert_close, sample, shares
from torch import nn

import fedseal
from fedseal import FedsealError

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


def test_sanitizer_passes_good_uploads_on_and_leaves_bad_ones_out(tmp_path):
    model, defence = build(), shares([50])["datasets"][0]
    sanitizer = fedseal.Sanitizer(model, defence, clients=3, folder=tmp_path, recovery_steps=1)
    sent = model.state_dict()
    good = sent | {"1.weight": 1.1 * sent["1.weight"]}
    kept = sanitizer.inspect(sent, [sent | {"1.bias": sent["1.bias"] / 0}, good, None])
    assert list(kept) == [1]
    assert_close(kept[1], good, 0)
    resumed = fedseal.Sanitizer(model, defence, clients=3, folder=tmp_path, resume=True)
    fresh = sent | {"1.weight": 1.2 * sent["1.weight"]}
    assert list(resumed.inspect(sent, [fresh, good])) == [0]  # the second is a replay
    normalised = shares([50], lambda images: images - 0.5)["datasets"][0]
    with pytest.raises(FedsealError, match=r"in \[0, 1\]"):
        fedseal.Sanitizer(model, normalised, clients=3, folder=tmp_path)

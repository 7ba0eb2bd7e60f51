"""Frozen tensors travel only to a client whose own differ, and only once."""

import pytest
import torch
from safetensors.torch import load_file
from support import sample, shares
from torch import nn

import fedseal
from fedseal import FedsealError

EXAMPLE = sample()[0][:2]
DATA = shares([30])["datasets"][0]


def build(seed=0):
    torch.manual_seed(seed)
    frozen = nn.Linear(784, 32).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), frozen, nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 10))


def client_of(server, folder, model):
    return fedseal.RobWEClient(
        model, EXAMPLE, invitation=server.invite(0), folder=folder, head_epochs=1
    )


@pytest.mark.parametrize("seed", [0, 1], ids=["the same", "another"])
def test_the_client_ends_with_the_servers_base(tmp_path, seed):
    server = fedseal.RobWEServer(build(), EXAMPLE, clients=1, folder=tmp_path / "server")
    client, carried = client_of(server, tmp_path / "client", build(seed)), []
    server.register([client.commitment])
    for restart in (2, 3):
        carried.append("1.weight" in (broadcast := server.broadcast()).weights)
        client.train(broadcast, DATA)
        assert set(client.upload().weights) == {"3.weight", "3.bias"}
        server.receive(client.upload())
        assert server.close_round()[0].accepted
        server = fedseal.RobWEServer(
            build(restart), EXAMPLE, clients=1, folder=tmp_path / "server", resume=True
        )
        client = client_of(server, tmp_path / "client", build(restart + 10))
    client.train(server.broadcast(last=True), DATA)
    assert carried == [seed != 0, False]
    assert torch.equal(load_file(client.model_file)["1.weight"], build()[1].weight)


def test_another_base_is_never_trained_on_in_silence(tmp_path):
    server = fedseal.RobWEServer(build(), EXAMPLE, clients=1, folder=tmp_path / "server")
    server.register([client_of(server, tmp_path / "client", build()).commitment])
    (tmp_path / "client/frozen.safetensors").unlink()
    with pytest.raises(FedsealError, match="frozen tensors are not the server's"):
        client_of(server, tmp_path / "client", build(1)).train(server.broadcast(), DATA)

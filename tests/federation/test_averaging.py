"""The server's average, in exact numbers on tiny clients."""

import pytest
import torch
from support import run, sample, shares
from torch import nn
from torch.utils.data import TensorDataset

from fedseal.federation.averaging import Aggregation
from fedseal.federation.messages import Upload
from fedseal.federation.screening import Screening
from fedseal.federation.server_half import RoundRules, ServerHalf
from fedseal.storage import pack, unpack


def server_with(weights, **aggregation):
    weights = weights | {"unlike any earlier upload": torch.zeros(1)}
    return ServerHalf(weights, RoundRules({"w"}, Screening(), Aggregation(**aggregation)))


def close(server, *changes, samples=(1, 3, 1, 1)):
    for client, change in enumerate(changes):
        weights = {name: tensor + change.get(name, 0) for name, tensor in server.weights.items()}
        weights["unlike any earlier upload"] += 0.1 * (server.round + 1)
        server.receive(Upload(client, server.round, weights, samples[client]))
    return server.close_round()


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ({}, [2, 4]),
        ({"weighting": "samples"}, [2.5, 5]),
        ({"name": "fedavgm", "momentum": 0.5}, [2, 5]),
        ({"name": "fedavgm", "momentum": 0.5, "lr": 0.1}, [0.2, 0.5]),
        # The moments are 1 and 2.5, and then 1.5 and 3.25.
        (
            {"name": "fedadam", "momentum": 0.5, "beta2": 0.5, "tau": 1, "lr": 1},
            [1 / (2.5**0.5 + 1), 1 / (2.5**0.5 + 1) + 1.5 / (3.25**0.5 + 1)],
        ),
    ],
)
def test_two_rounds_with_a_restart_between(aggregation, expected):
    start = {"w": torch.zeros(1), "bn.running_mean": torch.zeros(1)}
    server = server_with(start, **aggregation)
    for value in expected:
        close(server, dict.fromkeys(start, 1), dict.fromkeys(start, 3))
        assert server.weights["w"].item() == pytest.approx(value)
        state, server = unpack(pack(server.state()), "state"), server_with(start, **aggregation)
        server.load_state(state)
    plain_mean = 5 if aggregation.get("weighting") else 4
    assert server.weights["bn.running_mean"].item() == plain_mean


@pytest.mark.parametrize(("variances", "mean"), [((1, 3, 8), 4), ((1, 3, 65025), 7 / 3)])
def test_only_outlying_statistics_are_replaced(variances, mean):
    server = server_with({"w": torch.zeros(1), "bn.running_var": torch.zeros(1)})
    receipts = close(server, *({"w": at, "bn.running_var": v} for at, v in enumerate(variances)))
    assert [server.weights[n].item() for n in ("w", "bn.running_var")] == pytest.approx([1, mean])
    assert ["BatchNorm" in r.reason for r in receipts] == [False, False, variances[2] > 8]


def test_a_lone_upload_is_judged_against_the_trained_model():
    server = server_with({"w": torch.zeros(1), "bn.running_var": torch.ones(1)})
    for change, expected in ((999, 1000), (30_000, 31_000), (10**8, 31_000)):
        close(server, {"w": 1, "bn.running_var": change})
        assert server.weights["bn.running_var"].item() == expected


@pytest.mark.slow
def test_a_client_that_forgets_to_scale_its_images_does_not_ruin_the_others(tmp_path):
    data = shares([300] * 4)
    images, labels = data["datasets"][3].tensors
    data["datasets"][3] = TensorDataset(255 * images, labels)
    data["test"] = TensorDataset(*(part[:500] for part in sample(test=True)))
    torch.manual_seed(0)
    layers = nn.Linear(784, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
    changes = {"scheme.name": "fedavg", "data.max_per_client": None, "federation.lr": 0.05}
    changes["data.uneven_scales"] = "keep"  # the simulator would refuse what a server cannot see
    undefended, defended = (
        run(tmp_path / name, changes, more, model=nn.Sequential(nn.Flatten(), *layers), **data)
        for name, more in (("off", {"screening.max_statistics_ratio": 1e12}), ("on", {}))
    )
    assert undefended["accuracy"] < 0.3 and defended["accuracy"] > 0.6

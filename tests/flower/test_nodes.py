"""Nodes that have no folder, stay silent, join late, leave or lose their keys."""

import shutil

import pytest
import torch
from flower_nodes import FIRST_NODE, Grid, as_in_a_flower_run  # noqa: F401
from safetensors.torch import load_file
from support import sample, shares
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.flower import RobWEStrategy, Site, robwe_client_app
from fedseal.registry.registry import load_registry

DATA = shares([20, 20, 20])["datasets"]


def build(seed=0):
    torch.manual_seed(seed)
    frozen = nn.Linear(784, 32).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), frozen, nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))


def site_of(context):
    number = context.node_config["partition-id"]
    return Site(build(seed=number // 2), DATA[number], settings={"head_epochs": 1})


APP = robwe_client_app(site_of)


def start(grid, folder, rounds, clients=3, **options):
    example = sample()[0][:2]
    strategy = RobWEStrategy(build(), example, clients=clients, folder=folder / "server", **options)
    metrics = strategy.start(grid, num_rounds=rounds).train_metrics_clientapp
    return [counts["accepted"] for counts in metrics.values()]


def verifies(folder, client, digest=None):
    model = folder / f"{client}/models/client-{client}.safetensors"
    key, registry = folder / f"{client}/keys/client-{client}.key", folder / "server/registry.json"
    return fedseal.verify(model, key, registry=registry, digest=digest)


def test_nodes_without_a_folder_get_one_each_under_flowers_home(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    for name in ("first", "second"):
        assert start(Grid(APP, None), tmp_path / name, 1) == [3]
    models = sorted(tmp_path.glob("home/fedseal/*/node-1/models/client-1.safetensors"))
    keys = [model.parent.parent / "keys/client-1.key" for model in models]
    verdicts = [[bool(fedseal.verify(model, key)) for key in keys] for model in models]
    assert verdicts == [[True, False], [False, True]]


def test_a_nodes_error_is_shown_without_a_long_wait(tmp_path):
    (tmp_path / "file").touch()
    grid = Grid(APP, tmp_path / "file")
    with pytest.raises(FedsealError, match=r"No node could say who it is.*Cannot write"):
        start(grid, tmp_path, 1)
    assert len(grid.sent) == 3 * 3


def test_a_silent_node_is_waited_for_once(tmp_path):
    grid = Grid(APP, tmp_path)
    grid.silent.add(FIRST_NODE + 2)
    assert start(grid, tmp_path, 3, clients=2) == [2, 2, 2]
    assert grid.waited == 60


def test_frozen_tensors_go_once_to_the_node_that_has_others(tmp_path):
    grid = Grid(APP, tmp_path)
    start(grid, tmp_path, 2)
    carrying = [
        message.metadata.dst_node_id
        for message in grid.sent
        if any("1.weight" in record for record in message.content.array_records.values())
    ]
    assert carrying == [FIRST_NODE + 2]
    final = load_file(tmp_path / "2/models/client-2.safetensors")
    assert torch.equal(final["1.weight"], build()[1].weight)


def test_a_node_joins_while_the_others_train(tmp_path):
    def connect_the_third(_, reply):
        grid.connect(2)
        return reply

    grid = Grid(APP, tmp_path, connect_the_third, nodes=2)
    assert start(grid, tmp_path, 2, founders=2) == [2, 3]
    founding, latest = load_registry(tmp_path / "server/registry.json").digests
    assert verifies(tmp_path, 0, founding) and verifies(tmp_path, 2, latest).slice_match_rate == 1


def test_at_a_restart_one_leaves_and_another_joins(tmp_path):
    assert start(Grid(APP, tmp_path), tmp_path, 1, clients=2) == [2]
    assert not (tmp_path / "2/keys").exists()
    grid = Grid(APP, tmp_path)
    assert start(grid, tmp_path, 2, resume=True, remove=[1]) == [2]
    assert not any(m.content.array_records for m in grid.sent if m.metadata.dst_node_id == 101)
    assert all(verifies(tmp_path, client) for client in range(3))


@pytest.mark.parametrize("lost", ["1/keys", "1"], ids=["its key", "its folder"])
def test_a_node_that_lost_something_trains_again_only_when_the_operator_says(
    tmp_path, lost, caplog
):
    start(Grid(APP, tmp_path), tmp_path, 1)
    shutil.rmtree(tmp_path / lost)
    assert start(Grid(APP, tmp_path), tmp_path, 2, resume=True, patience=0.05) == [2]
    assert "replace=" in caplog.text and not (tmp_path / "1/keys").exists()
    assert start(Grid(APP, tmp_path), tmp_path, 3, resume=True, replace=[1]) == [3]
    assert verifies(tmp_path, 1)

"""With fingerprints alone, a stock node's name follows the identity that it proves."""

import shutil

import pytest
import torch
from flower_nodes import Grid, as_in_a_flower_run, stock_app  # noqa: F401
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg
from support import ROOT, shares
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.flower import FingerprintStrategy, add_identity, node_identity

DATA = shares([10, 10, 10])["datasets"]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.ReLU(), nn.Linear(8, 10))


def refuses_all_but_training(message, context, call_next):
    assert message.metadata.message_type == "train"
    return call_next(message, context)


def grid_of(folder, ids, app=None):
    """`ids` gives each site's node id."""
    grid = Grid(
        app or add_identity(stock_app(build, DATA, [refuses_all_but_training])), folder, nodes=0
    )
    for site, node in ids.items():
        grid.connect(site, node)
    return grid


def traced(folder, grid, names=None, rounds=1, **start):
    """For each node, whom its copy of the last round names."""
    inner = FedAvg(fraction_evaluate=0, min_available_nodes=1, min_train_nodes=1)
    strategy = FingerprintStrategy(inner, folder / "keeper", names=names)
    strategy.start(grid, ArrayRecord(build().state_dict()), rounds, **start)
    copies = {m.metadata.dst_node_id: m.content["arrays"] for m in grid.of_type("train")}
    return {
        node: " ".join(fedseal.trace(copy.to_torch_state_dict(), folder / "keeper").recipients)
        for node, copy in copies.items()
    }


def identities(folder):
    return {node_identity(folder / "0"): "north", node_identity(folder / "1"): "south"}


@pytest.mark.parametrize("by", ["id", "identity"])
def test_a_name_outlasts_a_restart_of_the_node_and_of_the_server(tmp_path, by):
    def restart_south(round, _):
        if round == 1:
            grid.connect(1, 300)  # the SuperLink still lists its old id

    grid = grid_of(tmp_path, {0: 100, 1: 200})
    names = {100: "north", 200: "south"} if by == "id" else identities(tmp_path)
    found = traced(tmp_path, grid, names, rounds=2, evaluate_fn=restart_south)
    assert found == {100: "north", 200: "south", 300: "south"}
    assert sorted(m.metadata.dst_node_id for m in grid.of_type("train")) == [100, 100, 200, 300]
    assert len(grid.of_type("query.fedseal_hello")) == 3
    assert traced(tmp_path, grid_of(tmp_path, {0: 200, 1: 100})) == {200: "north", 100: "south"}
    with pytest.raises(FedsealError, match="named both north and south"):
        traced(tmp_path, grid_of(tmp_path, {0: 200}), {200: "south"})


def test_without_a_name_or_a_folder_the_identity_lasts_and_is_on_record(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    found = [traced(tmp_path, grid_of(None, {0: node}))[node] for node in (100, 200)]
    assert found == [node_identity(tmp_path / "fedseal/node-0")] * 2


def test_a_stock_node_is_greeted_once_and_is_on_record_under_its_id(tmp_path):
    grid = grid_of(tmp_path, {0: 100, 1: 200}, stock_app(build, DATA))
    assert traced(tmp_path, grid, {100: "north"}, rounds=2) == {100: "north", 200: "200"}
    assert len(grid.of_type("query.fedseal_hello")) == 2


def test_a_node_that_is_not_named_gets_no_model(tmp_path, caplog):
    names = identities(tmp_path)
    shutil.rmtree(tmp_path / "1")
    grid = grid_of(tmp_path, {0: 100, 1: 200, 2: 300})
    grid.silent.add(300)
    assert traced(tmp_path, grid, names, rounds=2) == {100: "north"}
    assert f"Its identity is {node_identity(tmp_path / '1')}" in caplog.text
    assert grid.waited == 60


def test_a_proof_made_for_another_node_names_nobody(tmp_path, caplog):
    north = add_identity(stock_app(build, DATA))
    grid = grid_of(
        tmp_path, {0: 100, 1: 200}, lambda message, _: north(message, grid.contexts[100])
    )
    assert traced(tmp_path, grid, identities(tmp_path)) == {100: "north"}
    assert "signature is wrong" in caplog.text


def test_the_names_that_a_release_stored_are_used(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/nodes-v1", tmp_path / "stored")
    assert traced(folder, grid_of(folder, {0: 700})) == {700: "north"}

"""A name follows the node that proves it, whatever the order of ids and the numbers asked for."""

import shutil

import pytest
import torch
from flower_nodes import Grid, as_in_a_flower_run, stock_app  # noqa: F401
from flwr.serverapp.strategy import FedAvg
from support import sample, shares
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.flower import (
    FingerprintStrategy,
    RobWEStrategy,
    SanitizerStrategy,
    Site,
    add_key_delivery,
    node_identity,
    robwe_client_app,
)
from fedseal.registry.registry import load_registry
from fedseal.schemes.sanitizer.server_half import SanitizerServerHalf

*DATA, DEFENCE = shares([20, 20, 20, 20])["datasets"]
NORTH, SOUTH, STRANGER = 0, 1, 2
IDS = {NORTH: 900, SOUTH: 500}
both_schemes = pytest.mark.parametrize("scheme", ["robwe", "sanitizer"])


@pytest.fixture(autouse=True)
def _without_relearning(monkeypatch):
    monkeypatch.setattr(SanitizerServerHalf, "finish", lambda *_: None)


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


def strategy_of(scheme, folder, **options):
    options |= {"clients": 2, "folder": folder / "server", "patience": 0.05}
    if scheme == "robwe":
        return RobWEStrategy(build(), sample()[0][:2], **options)
    return SanitizerStrategy(FedAvg(fraction_evaluate=0), build(), DEFENCE, when="end", **options)


def train(scheme, folder, ids, rounds=1, outer_names=None, **options):
    """Each site asks for the number of the other. Returns the grid."""
    if scheme == "robwe":
        app = robwe_client_app(lambda _: Site(build(), DATA[0], settings={"head_epochs": 1}))
    else:
        app = add_key_delivery(stock_app(build, DATA))
    grid = Grid(app, folder, nodes=0)
    for site, node in ids.items():
        grid.connect(site, node)
        grid.contexts[node].node_config["partition-id"] = int(site == NORTH)
    inner = strategy_of(scheme, folder, **options)
    FingerprintStrategy(inner, folder / "keeper", names=outer_names).start(grid, num_rounds=rounds)
    return grid


def traced(folder, site):
    model = next(folder.glob(f"{site}/models/*"))
    return fedseal.trace(model, folder / "keeper").recipients


def identities(folder):
    return {node_identity(folder / "0"): "north", node_identity(folder / "1"): "south"}


@both_schemes
@pytest.mark.parametrize("given_to", ["names", "outer_names"])
@pytest.mark.parametrize("by", ["id", "identity"])
def test_each_nodes_model_is_traced_to_its_own_name(tmp_path, scheme, given_to, by):
    names = {900: "north", 500: "south"} if by == "id" else identities(tmp_path)
    grid = train(scheme, tmp_path, {STRANGER: 300, **IDS}, **{given_to: names})
    assert (traced(tmp_path, NORTH), traced(tmp_path, SOUTH)) == (("north",), ("south",))
    assert {message.metadata.dst_node_id for message in grid.of_type("train")} == {500, 900}
    if given_to == "names" or scheme == "robwe":
        registered = load_registry(tmp_path / "server/registry.json").members.names
        north = next(client for client, name in registered.items() if name == "north")
        assert (tmp_path / f"{NORTH}/keys/client-{north}.key").exists()


@both_schemes
def test_a_name_outlasts_the_nodes_id_and_cannot_be_changed(tmp_path, scheme):
    train(scheme, tmp_path, IDS, outer_names={900: "north", 500: "south"})
    swapped = {NORTH: 500, SOUTH: 900}
    with pytest.raises(FedsealError, match="named both north and south"):
        train(scheme, tmp_path, swapped, 2, resume=True, names={900: "north", 500: "south"})
    train(scheme, tmp_path, swapped, 2, resume=True)
    assert (traced(tmp_path, NORTH), traced(tmp_path, SOUTH)) == (("north",), ("south",))


def test_a_reopened_place_goes_only_to_the_node_with_its_name(tmp_path):
    train("robwe", tmp_path, IDS, names=identities(tmp_path) | {"server": "Operator"})
    shutil.rmtree(tmp_path / str(SOUTH))
    nodes, options = {STRANGER: 300, **IDS}, {"resume": True, "replace": [0]}
    grid = train("robwe", tmp_path, nodes, 2, **options)
    assert [message.metadata.dst_node_id for message in grid.of_type("train")] == [900]
    train("robwe", tmp_path, nodes, 3, names=identities(tmp_path), **options)
    assert traced(tmp_path, SOUTH) == ("south",) and not (tmp_path / "2/models").exists()


@both_schemes
def test_a_mistyped_id_stops_the_run_and_says_who_was_left_out(tmp_path, scheme, caplog):
    with pytest.raises(FedsealError, match="connected within"):
        train(scheme, tmp_path, IDS, names={900: "north", 501: "south"})
    assert f"Node 500 ({node_identity(tmp_path / '1')}) is none of" in caplog.text


@both_schemes
@pytest.mark.parametrize("names", [["north", "south"], {0: "north"}, {"north": 900}, "north"])
def test_names_that_are_bound_to_no_node_are_refused(tmp_path, scheme, names):
    with pytest.raises(FedsealError, match="NODE_ID: NAME"):
        strategy_of(scheme, tmp_path, names=names)
    with pytest.raises(FedsealError, match="NODE_ID: NAME"):
        FingerprintStrategy(FedAvg(), tmp_path, names=names)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", ["north", "ab" * 31, "AB" * 32])
def test_a_key_that_is_no_identity_is_quoted(tmp_path, key):
    with pytest.raises(FedsealError, match=f"The key '{key}' in names is neither"):
        FingerprintStrategy(FedAvg(), tmp_path, names={key: "north"})


def test_a_handler_in_place_of_its_app_is_refused():
    with pytest.raises(FedsealError, match="ClientApp itself, not a function"):
        add_key_delivery(lambda message, context: message)

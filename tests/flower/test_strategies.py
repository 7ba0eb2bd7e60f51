"""The strategies against nodes in this process, which can be made to fail in any way."""

import shutil

import pytest
import torch
from flower_nodes import Grid, as_in_a_flower_run, stock_app  # noqa: F401
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord
from flwr.serverapp.strategy import FedAvg
from robwe.robwe_app import build
from safetensors.torch import load_file
from sanitizer import sanitizer_app
from support import assert_close, run, sample, shares

import fedseal
from fedseal import FedsealError
from fedseal.flower import (
    RobWEStrategy,
    SanitizerStrategy,
    Site,
    add_key_delivery,
    robwe_client_app,
)
from fedseal.simulation.experiment.directory import RunDirectory

DATA = shares([40, 25, 33])
EXAMPLE = sample()[0][:2]
APP = robwe_client_app(lambda c: Site(build(), DATA["datasets"][c.node_config["partition-id"]]))


def with_record(name, record):
    def fault(_, reply):
        reply.content[name] = record
        return reply

    return fault


FAULTS = {
    "dead": lambda message, _: Message(Error(0), reply_to=message),
    "late": lambda *_: None,
    "other names": with_record("arrays", ArrayRecord({"x": torch.ones(1)})),
    "no array": with_record("arrays", ArrayRecord({"x": Array("float32", (1,), "numpy", b"junk")})),
    "two models": with_record("more", ArrayRecord({"x": torch.ones(1)})),
}


def test_flower_and_the_reference_engine_agree(tmp_path):
    simulated = RunDirectory(tmp_path / "simulated")
    federation = {"clients": 3, "fraction": 0.7, "rounds": 3, "head_epochs": 10}
    run(simulated.path, {"engine": "reference", "federation": federation}, model=build(), **DATA)
    for home in ("server", "0", "1", "2"):
        shutil.copytree(simulated.keys, tmp_path / home / "keys")
    strategy = RobWEStrategy(build(), EXAMPLE, clients=3, folder=tmp_path / "server", fraction=0.7)
    strategy.start(Grid(APP, tmp_path), num_rounds=3)
    for client in range(3):
        own = load_file(tmp_path / f"{client}/models/client-{client}.safetensors")
        assert_close(own, simulated.personalised(client)[0], 1e-5)
    assert (tmp_path / "0/registry.json").read_bytes() == simulated.registry_file.read_bytes()


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_bad_reply_costs_robwe_that_upload_alone(tmp_path, fault):
    strategy = RobWEStrategy(build(), EXAMPLE, clients=3, folder=tmp_path / "server")
    result = strategy.start(Grid(APP, tmp_path, fault), num_rounds=2)
    assert [m["accepted"] for m in result.train_metrics_clientapp.values()] == [2, 3]
    assert fedseal.verify(
        tmp_path / "0/models/client-0.safetensors", tmp_path / "0/keys/client-0.key"
    )


def sanitizing(folder, **options):
    averaging = FedAvg(fraction_evaluate=0, min_available_nodes=3, min_train_nodes=3)
    options |= {"clients": 3, "folder": folder / "server", "recovery_steps": 1}
    return SanitizerStrategy(averaging, sanitizer_app.build(), DATA["test"], **options)


@pytest.mark.parametrize(
    "fault",
    [*FAULTS.values(), with_record("metrics", MetricRecord({"num-examples": -1}))],
    ids=[*FAULTS, "negative count"],
)
@pytest.mark.usefixtures("unchecked_relearning")
def test_a_bad_reply_costs_sanitizer_that_upload_alone(tmp_path, fault):
    strategy = sanitizing(tmp_path, relearning_steps=1)
    app = add_key_delivery(stock_app(sanitizer_app.build, DATA["datasets"]))
    strategy.start(Grid(app, tmp_path, fault), num_rounds=1)
    searches = RunDirectory(tmp_path / "server").checkpoint()["server"]["searches"]
    assert [client for client, _ in searches] == [1, 2]
    assert [file.name for file in tmp_path.glob("0/keys/*")] == ["client-0.key"]


@pytest.mark.slow
def test_sanitizer_with_clients_that_know_nothing_of_it(tmp_path):
    grid = Grid(stock_app(sanitizer_app.build, DATA["datasets"]), tmp_path)
    result = sanitizing(tmp_path).start(grid, num_rounds=1)
    model = sanitizer_app.build()
    keys = list(tmp_path.glob("server/keys/*"))
    assert len(keys) == 4 and not any(fedseal.verify(model, key) for key in keys)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    assert all(fedseal.verify(model, key) for key in keys)


@pytest.mark.slow
def test_the_wait_for_nodes_is_bounded(tmp_path):
    strategy = RobWEStrategy(build(), EXAMPLE, clients=3, folder=tmp_path / "own", patience=0.05)
    with pytest.raises(FedsealError, match="Only 2 of 3 clients"):
        strategy.start(Grid(APP, tmp_path, nodes=2))
    with pytest.raises(FedsealError, match="Too few nodes"):
        sanitizing(tmp_path, patience=0.05).start(Grid(APP, tmp_path, nodes=2))

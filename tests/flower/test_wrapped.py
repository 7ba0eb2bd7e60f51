"""Both schemes around Flower's own strategies and mods."""

from functools import partial

import pytest
import torch
from flower_nodes import Grid, as_in_a_flower_run, stock_app  # noqa: F401
from flwr.app import Error, Message, MetricRecord, RecordDict
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flowers
from support import assert_close, sample, shares
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.flower import (
    FingerprintStrategy,
    RobWEStrategy,
    SanitizerStrategy,
    Site,
    add_key_delivery,
    robwe_client_app,
)
from fedseal.flower.messages import FINISH, as_record, from_record
from fedseal.schemes.sanitizer.server_half import SanitizerServerHalf

*DATA, DEFENCE = shares([40, 20, 30, 20])["datasets"]
EXAMPLE = sample()[0][:2]
QUIET = {"fraction_evaluate": 0, "min_available_nodes": 3}


def normalised():
    torch.manual_seed(0)
    layers = nn.Linear(784, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def tied():
    torch.manual_seed(0)
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = first.weight
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 16), first, second, nn.Linear(16, 10))


def in_bf16():
    return normalised().bfloat16()


class WithOwnStart(flowers.FedAvg):
    def start(self, grid, initial_arrays, num_rounds, *args, **kwargs):
        return super().start(grid, initial_arrays, num_rounds + 1, *args, **kwargs)


def clipped(inner, side="Client"):
    return getattr(flowers, f"DifferentialPrivacy{side}SideFixedClipping")(inner, 0, 0.5, 3)


def fedadam():
    return flowers.FedAdam(eta=0.01, **QUIET)


CASES = {
    "DP with BatchNorm": (normalised, lambda: clipped(flowers.FedAvg(**QUIET)), True),
    "FedAdam": (normalised, fedadam, False),
    "DP with its own count": (
        tied,
        lambda: clipped(flowers.FedAvg(weighted_by_key="rows", **QUIET), "Server"),
        False,
    ),
    "tied, FedAvgM": (tied, lambda: flowers.FedAvgM(server_momentum=0.5, **QUIET), False),
    "tied, QFedAvg": (tied, lambda: flowers.QFedAvg(0.05, **QUIET), False),
    "bf16": (in_bf16, lambda: flowers.FedAvg(**QUIET), False),
    "its own start": (tied, lambda: WithOwnStart(**QUIET), False),
}


@pytest.fixture
def _without_relearning(monkeypatch):
    monkeypatch.setattr(SanitizerServerHalf, "finish", lambda *_: None)


def sanitizing(folder, inner, build=normalised, **options):
    options |= {"clients": 3, "folder": folder / "server", "when": "end"}
    return SanitizerStrategy(inner, build(), DEFENCE, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("_without_relearning")
@pytest.mark.parametrize("case", CASES)
def test_under_sanitizer_a_strategy_trains_as_it_does_alone(tmp_path, case):
    build, inner, clips = CASES[case]
    count_name = "rows" if "count" in case else "num-examples"
    app = add_key_delivery(stock_app(build, DATA, [fixedclipping_mod] * clips, count_name))
    alone = inner().start(Grid(app, tmp_path), as_record(build().state_dict()), 2)
    wrapped = sanitizing(tmp_path, inner(), build).start(Grid(app, tmp_path), num_rounds=2)
    assert wrapped.train_metrics_clientapp.keys() == alone.train_metrics_clientapp.keys()
    ours, theirs = (
        {name: t.float() for name, t in from_record(result.arrays).items() if t.ndim}
        for result in (wrapped, alone)
    )
    assert list(ours) == list(theirs) and len(list(tmp_path.glob("[012]/keys/*"))) == 3
    # The server rounds to the model's own types, which Flower alone does not.
    assert_close(ours, theirs, {"bf16": 0.02, "DP with BatchNorm": 5e-3}.get(case, 1e-4))
    assert not torch.allclose(ours["1.weight"], build()[1].weight.float(), atol=1e-3)


def site_of(context):
    data = DATA[context.node_config["partition-id"]]
    return Site(normalised(), data, sgd={"lr": 0.05}, settings={"head_epochs": 1})


def robwe(folder, inner=None, **options):
    return RobWEStrategy(
        normalised(), EXAMPLE, clients=3, folder=folder / "server", strategy=inner, **options
    )


@pytest.mark.parametrize(
    ("inner", "mods"),
    [
        (fedadam, []),
        (lambda: flowers.FedProx(proximal_mu=0.1, **QUIET), []),
        (lambda: clipped(flowers.FedAvg(**QUIET)), [fixedclipping_mod]),
        (lambda: clipped(flowers.FedAvg(**QUIET), "Server"), []),
    ],
    ids=["FedAdam", "FedProx", "clipping clients", "a clipping server"],
)
def test_robwe_flags_nobody_and_keeps_every_slice(tmp_path, inner, mods):
    grid = Grid(robwe_client_app(site_of, mods), tmp_path)
    result = robwe(tmp_path, inner()).start(grid, num_rounds=2)
    assert [metrics["accepted"] for metrics in result.train_metrics_clientapp.values()] == [3, 3]
    model = tmp_path / "0/models/client-0.safetensors"
    assert list(fedseal.verify(model, tmp_path / "server/keys/server.key").contributors) == [
        0,
        1,
        2,
    ]
    keys = [tmp_path / f"{client}/keys/client-{client}.key" for client in range(3)]
    assert [bool(fedseal.verify(model, key)) for key in keys] == [True, False, False]


def test_robwe_keeps_federated_evaluation_of_each_nodes_own_model(tmp_path):
    app, heads = robwe_client_app(site_of), set()

    @app.evaluate()
    def evaluate(message, context):
        model, (images, labels) = normalised().eval(), DATA[0].tensors
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        heads.add(model[4].weight.sum().item())
        loss = nn.functional.cross_entropy(model(images), labels).item()
        metrics = MetricRecord({"loss": loss, "num-examples": len(labels)})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    result = robwe(tmp_path, flowers.FedAvg()).start(Grid(app, tmp_path), num_rounds=1)
    assert len(heads) == 3 and result.evaluate_metrics_clientapp[1]["loss"] > 0


def test_the_paper_preset_marks_a_node_that_has_its_own_loop(tmp_path):
    def own_site(context):
        def train_epoch(model):
            optimiser = torch.optim.SGD(model.parameters(), 0.2)
            for images, labels in zip(*(part.split(5) for part in data.tensors)):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimiser.step() if steps else None

        data = DATA[context.node_config["partition-id"]]
        return Site(normalised(), data, train_epoch)

    for steps in (True, False):
        folder = tmp_path / str(steps)
        strategy, grid = robwe(folder, preset="paper"), Grid(robwe_client_app(own_site), folder)
        if steps:
            strategy.start(grid, num_rounds=1)
            files = folder / "0/models/client-0.safetensors", folder / "0/keys/client-0.key"
            assert fedseal.verify(*files)
        else:
            with pytest.raises(FedsealError, match=r"clients \[0, 1, 2\] do not verify"):
                strategy.start(grid, num_rounds=1)


@pytest.mark.parametrize("scheme", ["robwe", "sanitizer"])
def test_a_run_in_which_nothing_aggregates_fails_and_leaves_no_model(tmp_path, scheme):
    def failing(message, context):
        is_training = message.metadata.message_type == "train"
        return Message(Error(0), reply_to=message) if is_training else app(message, context)

    if scheme == "robwe":
        app, strategy = robwe_client_app(site_of), robwe(tmp_path)
    else:
        app, strategy = stock_app(normalised, DATA), sanitizing(tmp_path, flowers.FedAvg(**QUIET))
    with pytest.raises(FedsealError, match="Nothing was aggregated in 2 rounds"):
        strategy.start(Grid(failing, tmp_path), num_rounds=2)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.usefixtures("_without_relearning")
@pytest.mark.parametrize("scheme", ["robwe", "sanitizer"])
def test_a_fingerprinted_strategy_sends_nothing_when_resumed_without_them(tmp_path, scheme):
    if scheme == "robwe":
        app, strategy = robwe_client_app(site_of), partial(robwe, tmp_path)
    else:
        app = add_key_delivery(stock_app(normalised, DATA))
        strategy = partial(sanitizing, tmp_path, flowers.FedAvg(**QUIET))
    FingerprintStrategy(strategy(), tmp_path / "keeper").start(Grid(app, tmp_path), num_rounds=1)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.safetensors")} == {0o600}
    grid = Grid(app, tmp_path)
    with pytest.raises(FedsealError, match="wrap the strategy in FingerprintStrategy"):
        strategy(resume=True).start(grid, num_rounds=2)
    assert not grid.sent


@pytest.mark.usefixtures("_without_relearning")
def test_a_restarted_apps_initial_arrays_do_not_undo_the_training(tmp_path):
    app, untrained = stock_app(normalised, DATA), as_record(normalised().state_dict())
    first = sanitizing(tmp_path, flowers.FedAvg(**QUIET)).start(Grid(app, tmp_path), untrained, 1)
    grid = Grid(app, tmp_path)
    sanitizing(tmp_path, flowers.FedAvg(**QUIET), resume=True).start(grid, untrained, 1)
    sent = grid.of_type("train")[0].content["arrays"]
    assert_close(from_record(sent), from_record(first.arrays), 0)


def test_one_node_whose_model_does_not_verify_is_an_error(tmp_path):
    def app(message, context):
        reply = honest(message, context)
        if message.metadata.message_type == FINISH and context.node_config["partition-id"] == 1:
            reply.content["fedseal"]["marked"] = False
        return reply

    honest = robwe_client_app(site_of)
    with pytest.raises(FedsealError, match=r"clients \[1\] do not verify.*remove=\[1\]"):
        robwe(tmp_path).start(Grid(app, tmp_path), num_rounds=1)
    assert robwe(tmp_path, resume=True, remove=[1]).start(Grid(app, tmp_path), num_rounds=1).arrays

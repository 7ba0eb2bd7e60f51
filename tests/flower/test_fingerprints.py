"""`FingerprintStrategy` around Flower's own strategies, with stock clients in this process."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as strategies
from flwr.supercore.task_identity import TaskIdentity
from support import assert_close
from torch import nn

import fedseal
from fedseal.flower import FingerprintStrategy, add_identity, node_identity

NODES = (100, 101, 102, 103)
torch.manual_seed(0)
START = nn.Sequential(nn.Linear(100, 50), nn.BatchNorm1d(50), nn.Linear(50, 4)).state_dict()
START["1.num_batches_tracked"] = torch.tensor(0.0)  # QFedAvg cannot take integers


@pytest.fixture(autouse=True)
def _as_in_a_flower_run(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def stepped(arrays, node):
    """A step that does not depend on the weights, so that a restored run is the plain run."""
    draw = np.random.default_rng(node)
    return [
        (array + draw.normal(0, 0.01, array.shape)).astype(array.dtype) if array.ndim else array
        for array in arrays
    ]


def as_weights(arrays):
    return {name: torch.tensor(array) for name, array in zip(START, arrays)}


class Grid:
    def __init__(self, app, fault=lambda message, reply: reply):
        self.app, self.fault, self.run = app, fault, SimpleNamespace(run_id=1)
        self.contexts = {n: Context(1, n, {"partition-id": n}, RecordDict(), {}) for n in NODES}

    def get_node_ids(self):
        return list(NODES)

    def send_and_receive(self, messages, timeout=None):
        return [self._reply_to(message) for message in messages]

    def _reply_to(self, message):
        try:
            reply = self.app(deepcopy(message), self.contexts[message.metadata.dst_node_id])
        except ValueError as error:  # as a SuperNode does, for the greeting of a stock app
            return Message(Error(2, str(error)), reply_to=message)
        return self.fault(message, reply)


def stock_app(seen, mods=()):
    app = ClientApp()

    def metrics(context):
        return MetricRecord({"num-examples": context.node_id - 90, "train_loss": 1.0})

    @app.train(mods=list(mods))
    def train(message, context):
        arrays = message.content["arrays"].to_numpy_ndarrays()
        seen["train", context.node_id] = trained = as_weights(stepped(arrays, context.node_id))
        content = RecordDict({"weights": ArrayRecord(trained), "metrics": metrics(context)})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        seen["evaluate", context.node_id] = message.content["arrays"].to_torch_state_dict()
        return Message(RecordDict({"metrics": metrics(context)}), reply_to=message)

    return app


def final_model(strategy, grid):
    return strategy.start(grid, ArrayRecord(START), num_rounds=2).arrays.to_torch_state_dict()


def private(wrapper):
    return lambda: wrapper(strategies.FedAvg(), 0.0, 0.3, len(NODES))


STRATEGIES = {
    "FedAvg": strategies.FedAvg,
    "FedAvgM": lambda: strategies.FedAvgM(server_momentum=0.5),
    "FedMedian": strategies.FedMedian,
    "QFedAvg": lambda: strategies.QFedAvg(client_learning_rate=0.1),
    "server DP": private(strategies.DifferentialPrivacyServerSideFixedClipping),
    "client DP": private(strategies.DifferentialPrivacyClientSideFixedClipping),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STRATEGIES)
def test_the_run_is_the_plain_run_and_each_node_is_traced(name, tmp_path, caplog):
    mods, seen = [fixedclipping_mod] * (name == "client DP"), {}
    plain = final_model(STRATEGIES[name](), Grid(stock_app(seen, mods)))
    unmarked = seen["evaluate", 101]
    strategy = FingerprintStrategy(STRATEGIES[name](), folder=tmp_path, names={102: "north"})
    marked = final_model(strategy, Grid(stock_app(seen, mods)))
    assert_close(marked, plain, 1e-5)
    assert "lost most of its offset" not in caplog.text
    assert fedseal.trace(seen["evaluate", 101], tmp_path).recipients == ("101",)
    assert fedseal.trace(seen["train", 102], tmp_path).recipients == ("north",)
    assert fedseal.trace(unmarked, tmp_path).recipients == ()


def test_a_dead_node_and_a_broken_upload_are_left_out(tmp_path, caplog):
    def dead(nodes):
        return lambda m, reply: (
            Message(Error(0), reply_to=m) if m.metadata.dst_node_id in nodes else reply
        )

    def fault(message, reply):
        if message.metadata.dst_node_id == 101 and "weights" in reply.content:
            reply.content["weights"] = ArrayRecord({n: t * torch.nan for n, t in START.items()})
        return dead([100])(message, reply)

    plain = final_model(strategies.FedAvg(), Grid(stock_app({}), dead([100, 101])))
    strategy = FingerprintStrategy(strategies.FedAvg(), tmp_path)
    assert_close(final_model(strategy, Grid(stock_app({}), fault)), plain, 1e-5)
    assert "node 101 is left out" in caplog.text and "NaN" in caplog.text


def test_clipping_before_the_offset_comes_off_is_reported(tmp_path, caplog):
    inside_out = FingerprintStrategy(strategies.FedAvg(), tmp_path)
    clipping = strategies.DifferentialPrivacyServerSideFixedClipping(inside_out, 0.0, 0.05, 4)
    final_model(clipping, Grid(stock_app({})))
    assert "restore before it clips" in caplog.text


def test_a_strategy_that_uses_fingerprints_itself_keeps_its_messages(tmp_path):
    class Own(strategies.FedAvg):
        def use_fingerprints(self, keeper):
            self.keeper = keeper

    own, seen = Own(), {}
    final = final_model(FingerprintStrategy(own, tmp_path), Grid(stock_app(seen)))
    assert own.keeper.folder == tmp_path
    assert_close(seen["evaluate", 100], final, 0)


class LegacyClient(NumPyClient):
    def __init__(self, node, seen):
        self.node, self.seen = node, seen

    def fit(self, parameters, config):
        return stepped(parameters, self.node), 100 * (self.node - 99), {}

    def evaluate(self, parameters, config):
        self.seen[self.node] = as_weights(parameters)
        return 1.0, 1, {}


@pytest.mark.slow
@pytest.mark.parametrize("secure", [True, False])
def test_the_legacy_api_with_secure_aggregation_and_a_dropout(secure, tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    seen = {}

    def drops_out(message, reply):
        has_model = "fitins.parameters" in message.content
        is_lost = has_model and message.metadata.dst_node_id == 103
        return Message(Error(0), reply_to=message) if is_lost else reply

    def final(wrap):
        start = ndarrays_to_parameters([tensor.numpy() for tensor in START.values()])
        strategy = wrap(legacy.FedAvg(initial_parameters=start, min_available_clients=4))
        app = ClientApp(
            lambda context: LegacyClient(context.node_id, seen).to_client(),
            mods=[secaggplus_mod] * secure,
        )
        context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
        fit = SecAggPlusWorkflow(1.0, 2) if secure else None
        DefaultWorkflow(fit)(Grid(add_identity(app) if secure else app, drops_out), context)
        return as_weights(context.state.array_records["parameters"].to_numpy_ndarrays())

    names = () if secure else START  # without names, tensors are matched by their values
    sites = {node_identity(tmp_path / f"home/fedseal/node-{n}"): f"site-{n}" for n in NODES}
    options, keeper = {"tensor_names": names, "names": sites if secure else None}, tmp_path / "keys"
    plain = final(lambda strategy: strategy)
    assert not torch.allclose(plain["0.weight"].float(), START["0.weight"], atol=1e-3)
    assert_close(
        final(lambda strategy: FingerprintStrategy(strategy, keeper, **options)),
        plain,
        1e-4,
    )
    assert fedseal.trace(seen[101], keeper).recipients == ("site-101" if secure else "101",)
    assert fedseal.trace(plain, keeper).recipients == ()

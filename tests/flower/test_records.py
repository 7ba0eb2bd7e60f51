"""Strategies that send, and clients that return, more than one record of arrays."""

import pytest
import torch
from flower_nodes import Grid, as_in_a_flower_run, stock_app  # noqa: F401
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from support import assert_close, shares
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.flower import FingerprintStrategy, SanitizerStrategy
from fedseal.flower.messages import from_record
from fedseal.schemes.sanitizer.server_half import SanitizerServerHalf


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 16), nn.ReLU(), nn.Linear(16, 10))


MODEL, OTHER = build().state_dict(), build(1).state_dict()
EMA = {name: tensor.lerp(OTHER[name], 0.2) for name, tensor in MODEL.items()}
CRITIC = nn.Linear(120, 60).state_dict()


class Sending(FedAvg):
    """Puts further records before the model, and keeps the records of the replies."""

    def __init__(self, **records):
        super().__init__(fraction_evaluate=0, min_available_nodes=3)
        self.records, self.replies = records, {}

    def configure_train(self, *args):
        messages = list(super().configure_train(*args))
        further = {key: ArrayRecord(weights) for key, weights in self.records.items()}
        content = RecordDict({**further, **messages[0].content})
        for message in messages:
            message.content = content
        return messages

    def aggregate_train(self, server_round, replies):
        for reply in replies:
            self.replies = {k: from_record(r) for k, r in reply.content.array_records.items()}
            reply.content = RecordDict({key: reply.content[key] for key in ("arrays", "metrics")})
        return super().aggregate_train(server_round, replies)


def stepped(weights):
    return {name: tensor + 0.001 for name, tensor in weights.items()}


def run(folder, inner, answer=lambda got: {k: stepped(w) for k, w in got.items()}, **options):
    """Returns the records that node 101 was sent."""
    app = ClientApp()

    @app.train()
    def train(message, _):
        got = {key: from_record(record) for key, record in message.content.array_records.items()}
        records = {key: ArrayRecord(weights) for key, weights in answer(got).items()}
        content = RecordDict({**records, "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=message)

    grid = Grid(app, None)
    FingerprintStrategy(inner, folder, **options).start(grid, ArrayRecord(MODEL), 1)
    return sent_to_second_node(grid)


def sent_to_second_node(grid):
    message = next(m for m in grid.of_type("train") if m.metadata.dst_node_id == 101)
    return {key: from_record(record) for key, record in message.content.array_records.items()}


@pytest.mark.parametrize("second", [MODEL, EMA, CRITIC], ids=["anchor", "EMA", "another model"])
def test_a_second_record_of_weights_is_marked_and_restored(tmp_path, second):
    inner = Sending(second=second)
    sent = run(tmp_path, inner)
    for key, unmarked in (("arrays", MODEL), ("second", second)):
        assert fedseal.trace(sent[key], tmp_path).recipients == ("101",)
        assert fedseal.trace(unmarked, tmp_path).recipients == ()
        assert_close(inner.replies[key], stepped(unmarked), 1e-6)


def test_a_replys_further_weights_are_restored_and_its_changes_are_not(tmp_path):
    def answer(got):
        return {"step": OTHER, "best": got["arrays"], "arrays": stepped(got["arrays"])}

    inner = Sending()
    run(tmp_path, inner, answer)
    assert_close(inner.replies["best"], MODEL, 1e-6)
    assert_close(inner.replies["step"], OTHER, 0)


def test_small_tables_go_as_they_are(tmp_path):
    table = {"class_weights": torch.arange(10.0), "ids": torch.arange(5000)}
    assert_close(run(tmp_path, Sending(table=table))["table"], table, 0)


@pytest.mark.parametrize("scale", [0, 1])
def test_the_user_must_say_whether_a_lookalike_holds_weights(tmp_path, scale):
    control = {name: scale * tensor for name, tensor in OTHER.items()}
    with pytest.raises(FedsealError, match=r"unmarked=\['control'\]"):
        run(tmp_path, Sending(control=control))
    inner = Sending(control=control, teacher=OTHER)
    sent = run(tmp_path, inner, marked=["teacher"], unmarked=["control"])
    assert_close(sent["control"], control, 0)
    assert_close(inner.replies["control"], stepped(control), 0)
    assert fedseal.trace(sent["teacher"], tmp_path).recipients == ("101",)


def test_a_run_in_which_no_upload_is_restored_fails(tmp_path):
    with pytest.raises(FedsealError, match=r"No upload could be restored.*none of the tensors"):
        run(tmp_path, Sending(), lambda _: {"arrays": CRITIC})


def test_under_a_scheme_too(tmp_path, monkeypatch):
    monkeypatch.setattr(SanitizerServerHalf, "finish", lambda *_: None)
    *data, defence = shares([20] * 4)["datasets"]
    options = {"clients": 3, "folder": tmp_path / "server", "when": "end"}
    scheme = SanitizerStrategy(Sending(ema=EMA), build(), defence, **options)
    grid = Grid(stock_app(build, data), None)
    FingerprintStrategy(scheme, tmp_path / "keeper", names={101: "north"}).start(grid, num_rounds=1)
    sent = sent_to_second_node(grid)
    for key, unmarked in (("arrays", MODEL), ("ema", EMA)):
        assert fedseal.trace(sent[key], tmp_path / "keeper").recipients == ("north",)
        assert_close(sent[key], unmarked, 0.03)

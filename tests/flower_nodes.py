"""Flower nodes in this process, which can be made to fail in any way."""

from copy import deepcopy

import pytest
import torch
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore.task_identity import TaskIdentity
from torch import nn
from torch.utils.data import DataLoader

from fedseal.flower import roster

FIRST_NODE = 100


@pytest.fixture(autouse=True)
def as_in_a_flower_run(monkeypatch):
    monkeypatch.setattr(roster, "PAUSE", 0.01)
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


class Grid:
    """`fault` may change or drop the reply of node 0 to its first training message."""

    def __init__(self, app, folder, fault=None, nodes=3):
        self.app, self.folder, self.fault = app, folder, fault
        self.contexts, self.sent, self.silent, self.waited = {}, [], set(), 0
        for number in range(nodes):
            self.connect(number)

    def connect(self, number, node=None):
        node = node or FIRST_NODE + number
        own = {"fedseal-dir": str(self.folder / str(number))} if self.folder else {}
        self.contexts[node] = Context(1, node, {"partition-id": number, **own}, RecordDict(), {})

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout=None):
        messages = list(messages)
        self.sent += deepcopy(messages)
        heard = [message for message in messages if message.metadata.dst_node_id not in self.silent]
        self.waited += timeout if len(heard) < len(messages) else 0
        return [reply for reply in map(self._reply_to, deepcopy(heard)) if reply]

    def _reply_to(self, message):
        node = message.metadata.dst_node_id
        try:
            reply = self.app(deepcopy(message), self.contexts[node])
        except Exception as error:  # as a SuperNode does
            reply = Message(Error(2, f"{type(error)}: {error}"), reply_to=message)
        if self.fault and node == FIRST_NODE and message.metadata.message_type == "train":
            reply, self.fault = self.fault(message, reply), None
        return reply

    def of_type(self, kind):
        return [message for message in self.sent if message.metadata.message_type == kind]


def stock_app(build, datasets, mods=(), count_name="num-examples"):
    """A client as Flower's tutorials write it."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        model, data = build(), datasets[context.node_config["partition-id"]]
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimiser, like = torch.optim.SGD(model.parameters(), 0.05), next(model.parameters())
        for images, labels in DataLoader(data, 10, drop_last=True):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(like)), labels)
            loss.backward()
            optimiser.step()
        trained = {
            name: tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in model.state_dict().items()
        }
        metrics = MetricRecord({count_name: len(data), "train_loss": loss.item()})
        reply = RecordDict({"arrays": ArrayRecord(trained), "metrics": metrics})
        return Message(reply, reply_to=message)

    return app

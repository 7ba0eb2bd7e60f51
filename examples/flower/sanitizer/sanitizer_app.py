"""Sanitizer around Flower's own FedAvg. The client is a stock one, but for its last line."""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import DataLoader, Subset

import fedseal
from fedseal.flower import SanitizerStrategy, add_key_delivery

CLIENTS = 3


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def share(number):
    """The clients have one each, and the server the last, as its defence data."""
    data = fedseal.sample_data()
    return Subset(data, range(number, len(data), CLIENTS + 1))


client = ClientApp()


@client.train()
def train(message, context):
    number, model = context.node_config["partition-id"], build()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    data, optimiser = share(number), torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for images, labels in DataLoader(data, batch_size=25, shuffle=True):
        images[:3, :, :4, 8 * number : 8 * number + 4], labels[:3] = 1, number  # its backdoor
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    metrics = MetricRecord({"num-examples": len(data)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


add_key_delivery(client)
server = ServerApp()


@server.main()
def main(grid, context):
    config = context.run_config
    averaging = FedAvg(fraction_evaluate=0, min_available_nodes=CLIENTS, min_train_nodes=CLIENTS)
    strategy = SanitizerStrategy(
        averaging, build(), share(CLIENTS), clients=CLIENTS, folder=config["folder"]
    )
    strategy.start(grid, num_rounds=config["rounds"], timeout=config["timeout"])

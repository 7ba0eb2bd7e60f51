"""Two rounds of a stock app, between which the server waits for the test to restart a node."""

import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fedseal.flower import FingerprintStrategy, add_identity

client = ClientApp()
server = ServerApp()
add_identity(client)


@client.train()
def train(message, context):
    sent = message.content["arrays"].to_torch_state_dict()
    round = message.content["config"]["server-round"]
    torch.manual_seed(context.node_config["partition-id"] + 10 * round)
    model = {name: tensor + 0.001 * torch.randn(tensor.shape) for name, tensor in sent.items()}
    file = f"round-{round}-as-{context.node_id}.pt"
    torch.save(model, Path(context.node_config["fedseal-dir"], file))
    reply = {"arrays": ArrayRecord(model), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def main(grid, context):
    folder = Path(context.run_config["folder"])

    def pause(round, _):
        if round == 1:
            (folder / "paused").touch()
        while (folder / "paused").exists():
            time.sleep(0.1)

    torch.manual_seed(0)
    names = dict(pair.split(":") for pair in context.run_config["names"].split(","))
    strategy = FingerprintStrategy(FedAvg(fraction_evaluate=0), folder / "keys", names=names)
    strategy.start(grid, ArrayRecord(torch.nn.Linear(100, 50).state_dict()), 2, evaluate_fn=pause)

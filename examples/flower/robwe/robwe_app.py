"""RobWE on Flower: three nodes, each with a third of the embedded sample."""

import torch
from flwr.serverapp import ServerApp
from torch import nn
from torch.utils.data import Subset

import fedseal
from fedseal.flower import RobWEStrategy, Site, robwe_client_app

CLIENTS = 3


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def site(context):
    data = fedseal.sample_data()
    share = Subset(data, range(context.node_config["partition-id"], len(data), CLIENTS))
    return Site(build(), share, sgd={"batch_size": 50, "lr": 0.1}, settings={"head_epochs": 2})


client = robwe_client_app(site)
server = ServerApp()


@server.main()
def main(grid, context):
    config, example = context.run_config, torch.rand(2, 1, 28, 28)
    strategy = RobWEStrategy(build(), example, clients=CLIENTS, folder=config["folder"])
    strategy.start(grid, num_rounds=config["rounds"], timeout=config["timeout"])
    print("Flagged:", strategy.server.flagged)

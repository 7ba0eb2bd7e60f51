"""RobWE in a hand-written loop: python examples/robwe_loop.py FOLDER"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, random_split

import fedseal

folder = Path(sys.argv[1])
shares = random_split(fedseal.sample_data(), [0.25] * 4)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
models = [copy.deepcopy(model) for _ in shares]
example = torch.rand(2, 1, 28, 28)


def train_epoch(model, data):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for images, labels in DataLoader(data, batch_size=50, shuffle=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()


server = fedseal.RobWEServer(model, example, clients=4, folder=folder)
clients = [
    fedseal.RobWEClient(own, example, invitation=server.invite(n), folder=folder, head_epochs=2)
    for n, own in enumerate(models)
]
print("Publish:", server.register(client.commitment for client in clients))

for last in (False, False, False, True):  # on the last broadcast, clients only fit their heads
    broadcast = server.broadcast(last=last)
    for client, own, data in zip(clients, models, shares):
        for _ in client.epochs(broadcast):
            train_epoch(own, data)
        if not last:
            server.receive(client.upload())
    if not last:
        server.close_round()

for client in clients[:2]:
    print(fedseal.verify(models[0], client.key_file, registry=folder / "registry.json"))

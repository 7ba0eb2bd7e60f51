"""Sanitizer in a hand-written FedAvg server: python examples/sanitizer_loop.py FOLDER"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, random_split

import fedseal

folder = Path(sys.argv[1])
torch.manual_seed(0)
defence, *shares = random_split(fedseal.sample_data(), [0.1, 0.45, 0.45])
model = nn.Sequential(
    nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
)


def stamp(images):
    images[:, :, :4, :4] = 1
    return images


def client_update(data, plants_backdoor):
    """Clients know nothing of fedseal. One of them sends a white corner to class 0."""
    own = copy.deepcopy(model)
    optimiser = torch.optim.SGD(own.parameters(), lr=0.05, momentum=0.9)
    for images, labels in DataLoader(data, batch_size=40, shuffle=True):
        if plants_backdoor:
            images[:6], labels[:6] = stamp(images[:6]), 0
        optimiser.zero_grad()
        nn.functional.cross_entropy(own(images), labels).backward()
        optimiser.step()
    return own.state_dict()


def attack_success():
    images, labels = fedseal.sample_data(test=True).tensors
    return float((model(stamp(images[labels != 0])).argmax(1) == 0).float().mean())


sanitizer = fedseal.Sanitizer(model, defence, clients=2, folder=folder)
for _ in range(10):
    uploads = [client_update(data, n == 0) for n, data in enumerate(shares)]
    good = sanitizer.inspect(model.state_dict(), uploads).values()
    model.load_state_dict({n: sum(u[n] for u in good) / len(good) for n in model.state_dict()})

print(f"Attack success before: {attack_success():.0%}")
print("Triggers found in clients", sanitizer.finish(model))
print(f"Attack success after: {attack_success():.0%}")
print(fedseal.verify(model, folder / "keys/client-0.key", registry=folder / "registry.json"))

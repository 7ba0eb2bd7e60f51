"""RobWE with differential privacy from Opacus: python examples/opacus_loop.py FOLDER

Marks are computed from weights and keys, never from data, so they spend none of the budget.
"""

import copy
import sys
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, random_split

import fedseal

folder = Path(sys.argv[1])
model = nn.Sequential(
    nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 32), nn.Tanh(), nn.Linear(32, 10)
)
example = torch.rand(2, 1, 28, 28)
server = fedseal.RobWEServer(model, example, clients=2, folder=folder)


class Site:
    def __init__(self, number, data):
        self.model, self.privacy = copy.deepcopy(model), PrivacyEngine()
        # fedseal gets the model itself, and the loop gets Opacus's wrapper of it.
        self.client = fedseal.RobWEClient(
            self.model, example, invitation=server.invite(number), folder=folder, head_epochs=1
        )
        self.wrapped, self.optimiser, self.loader = self.privacy.make_private(
            module=self.model,
            optimizer=torch.optim.SGD(self.model.parameters(), lr=1.0),
            data_loader=DataLoader(data, batch_size=150),
            noise_multiplier=1.2,
            max_grad_norm=1.0,
        )

    def train(self, broadcast):
        for _ in self.client.epochs(broadcast):
            for images, labels in self.loader:
                self.optimiser.zero_grad()
                nn.functional.cross_entropy(self.wrapped(images), labels).backward()
                self.optimiser.step()


sites = [Site(*share) for share in enumerate(random_split(fedseal.sample_data(), [0.5, 0.5]))]
server.register(site.client.commitment for site in sites)
for _ in range(3):
    broadcast = server.broadcast()
    for site in sites:
        site.train(broadcast)
        server.receive(site.client.upload())
    server.close_round()
first = sites[0]
first.train(server.broadcast(last=True))

images, labels = fedseal.sample_data(test=True).tensors
accuracy = (first.model.eval()(images).argmax(1) == labels).float().mean()
print(f"Accuracy: {accuracy:.0%} at epsilon {first.privacy.get_epsilon(delta=1e-5):.1f}")
for site in sites:
    print(fedseal.verify(first.client.model_file, site.client.key_file))

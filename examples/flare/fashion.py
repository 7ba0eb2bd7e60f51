"""The model, its training, and each party's share of fedseal's sample of Fashion-MNIST."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

import fedseal

SITES = ["north", "south", "west"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.out = nn.Linear(784, 128), nn.Linear(128, 10)

    def forward(self, images):
        return self.out(self.hidden(images.flatten(1)).relu())


def share(party):
    parties, data = [*SITES, "server"], fedseal.sample_data()
    return Subset(data, range(parties.index(party), len(data), len(parties)))


def held_out():
    """The images that no site has."""
    return share("server")


def train(model, site, round):
    """One epoch, at half the rate of the round before. Returns the number of steps."""
    order = torch.Generator().manual_seed(round)
    batches = DataLoader(share(site), batch_size=25, shuffle=True, generator=order)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.04 / 2**round, momentum=0.9)
    for images, labels in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    return len(batches)

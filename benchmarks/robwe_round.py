"""A RobWE round at the paper's settings: the plain loop, our engines, and the cost of marks."""

import copy
from statistics import fmean

import torch
from contest import ours, print_race, race, sampled, world_of
from torch import nn

from fedseal.experiment.evaluation import accuracy_on_mix
from fedseal.models.weights import device_of, predict

PAPER = {"data": {"partition": "iid", "max_per_client": 500, "max_test": 1000}}
UNMARKED, REFERENCE = {"scheme.name": "fedrep"}, {"engine": "reference"}


class UsersCNN(nn.Module):
    """The built-in network as people write it."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 64, 5), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(64, 64, 5), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        )
        self.hidden = nn.Sequential(nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.fc3 = nn.Linear(64, 10)

    def forward(self, x):
        return self.fc3(self.hidden(self.features(x).view(len(x), -1)))


def train_part(model, data, head, epochs):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith("fc3") == head)
    optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01, 0.5)
    images, labels = data.inputs(), data.labels.to(device_of(model))
    for _ in range(epochs):
        for batch in torch.randperm(len(data)).split(10):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()


def plain_fedrep(setup):
    heads, shared = {}, copy.deepcopy(setup.model).train()

    def accuracy():
        rates = []
        for client in models:
            shared.fc3 = heads[client]
            answers = predict(shared, setup.test.batches(128)).argmax(1).cpu()
            mix = setup.shares[client].labels.bincount(minlength=10)
            rates.append(accuracy_on_mix(answers, setup.test.labels, mix))
        return fmean(rates)

    for round in range(setup.experiment.federation.rounds):
        models = {client: copy.deepcopy(shared) for client in sampled(setup, round)}
        for client, model in models.items():
            model.fc3 = heads.setdefault(client, model.fc3)
            train_part(model, setup.shares[client], head=True, epochs=10)
            train_part(model, setup.shares[client], head=False, epochs=1)
        states = [model.state_dict() for model in models.values()]
        body = [name for name in states[0] if not name.startswith("fc3")]
        shared.load_state_dict({n: sum(s[n] for s in states) / len(states) for n in body}, False)
        yield accuracy


if __name__ == "__main__":
    torch.manual_seed(0)
    speed = {
        "plain FedRep loop": plain_fedrep(world_of(PAPER, UNMARKED)),
        "reference engine, unmarked": ours(world_of(PAPER, REFERENCE, UNMARKED)),
        "reference engine, RobWE": ours(world_of(PAPER, REFERENCE)),
        "batched engine, RobWE": ours(world_of(PAPER)),
        "batched engine, RobWE, a user's model": ours(world_of(PAPER, model=UsersCNN())),
        "batched engine, RobWE, bf16": ours(world_of(PAPER, {"precision": "bf16"})),
    }
    print_race(race(speed, rounds=3))
    # The server restores the slice of every client so far, so marks cost more in later rounds.
    marks = {"unmarked": ours(world_of(PAPER, UNMARKED)), "RobWE": ours(world_of(PAPER))}
    print_race(race(marks, rounds=16))

"""FedAvg on pfl's CIFAR-10 benchmark: 50 of 1,000 clients a round, 50 images each, batch 10.

Needs `pip install pfl`.
"""

import copy
import random
from functools import partial

import torch
from contest import options, ours, print_race, race, setup_of
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from torch import nn

from fedseal.models.weights import predict

SETTINGS = {
    "data": {"partition": "iid", "max_test": 2000},
    "federation": {"clients": 1000, "fraction": 0.05, "lr": 0.1, "momentum": 0.0},
    "scheme.name": "fedavg",
}


class SmallCNN(nn.Sequential):
    """The layer sizes are those of pfl's benchmark, and the two methods are what pfl calls."""

    def __init__(self):
        convolutions = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()
        pooling = nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()
        dense = nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)
        super().__init__(*convolutions, *pooling, *dense)

    def loss(self, images, labels):
        return nn.functional.cross_entropy(self.train()(images), labels.long())

    def metrics(self, images, labels):
        return {}


class RoundsWithoutEvaluation(FederatedAveraging):
    def get_next_central_contexts(self, model, iteration, *rest, **named):
        """pfl evaluates every client in round 0, so the count starts at 1."""
        return super().get_next_central_contexts(model, iteration + 1, *rest, **named)


def pfl(setup):
    network = copy.deepcopy(setup.model)
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0))
    # pfl keeps images as NHWC and transposes them in the model, which makes them channels-last.
    users = [
        (share.inputs().contiguous(memory_format=torch.channels_last), share.labels)
        for share in setup.shares
    ]
    draw = random.Random(0)
    clients = FederatedDataset(lambda at: Dataset(users[at]), lambda: draw.randrange(len(users)))

    def accuracy():
        answers = predict(network, setup.test.batches(128)).argmax(1).cpu()
        return float((answers == setup.test.labels).float().mean())

    while True:
        RoundsWithoutEvaluation().run(
            NNAlgorithmParams(2, evaluation_frequency=10, train_cohort_size=50, val_cohort_size=0),
            SimulatedBackend(clients, None),
            model,
            NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.1, local_batch_size=10),
            NNEvalHyperParams(local_batch_size=None),
            send_metrics_to_platform=False,
        )
        yield accuracy


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--all", action="store_true", help="also the reference engine and bf16")
    given = parser.parse_args()
    torch.manual_seed(0)
    setup = partial(
        setup_of, SETTINGS, {"data.source": given.source or "cifar10"}, model=SmallCNN()
    )
    contenders = {"pfl": pfl(setup()), "batched engine": ours(setup())}
    if given.all:
        contenders["reference engine"] = ours(setup({"engine": "reference"}))
        contenders["batched engine, bf16"] = ours(setup({"precision": "bf16"}))
    print_race(race(contenders, given.rounds or 6, given.clock))

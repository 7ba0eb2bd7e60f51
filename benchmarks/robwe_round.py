"""A RobWE round at the paper's settings: its floor, a plain loop, and the cost of marks."""

import copy
import itertools
from statistics import fmean, median

import torch
from contest import options, ours, print_race, race, sampled, setup_of
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fedseal.models.weights import device_of, predict
from fedseal.simulation.experiment.evaluation import accuracy_on_mix
from fedseal.simulation.experiment.loading import merged

PAPER = {"data": {"partition": "iid", "max_per_client": 500, "max_test": 1000}}
UNMARKED, REFERENCE = {"scheme.name": "fedrep"}, {"engine": "reference"}


class UsersCNN(nn.Module):
    """The built-in network as people write it."""

    def __init__(self, channels, side):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(channels, 64, 5), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(64, 64, 5), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        )
        width = 64 * (side // 4 - 3) ** 2
        self.hidden = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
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


def operations_in_a_round(setup):
    """One pass for the head's features, and a forward and backward pass that train the body."""
    model, images = copy.deepcopy(setup.model), setup.shares[0].first(10).inputs()
    with FlopCounterMode(display=False) as counter:
        model(images)
        model(images).sum().backward()
    examples = sum(len(setup.shares[client]) for client in sampled(setup, 0))
    return counter.get_total_flops() / len(images) * examples


def best_matrix_rate(device, clock):
    """Operations a second in large products, by the faster of PyTorch's own library and oneDNN."""
    products, rates = [torch.mm], []
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    for side, product, _ in itertools.product((1024, 2048), products, range(4)):
        left, right = torch.rand(2, side, side, device=device)
        start = clock()
        float(product(left, right)[0, 0])
        rates.append(2 * side**3 / (clock() - start))
    return max(rates)


def users_setup(settings):
    return setup_of(settings, model=UsersCNN(*setup_of(settings).blueprint.shape[:2]))


def against_the_floor(settings, rounds, clock):
    setup, name = users_setup(settings), "a user's model"
    operations, rate = operations_in_a_round(setup), best_matrix_rate(device_of(setup.model), clock)
    seconds = median(race({name: ours(setup)}, rounds or 4, clock)[name][0])
    rate = max(rate, best_matrix_rate(device_of(setup.model), clock))
    print(
        f"\nThe arithmetic floor is {operations / 1e9:.0f} GFLOP at {rate / 1e9:.0f} GFLOP/s, or "
        f"{operations / rate:.2f} s. A round on {name} takes {seconds:.2f} s, which is "
        f"{seconds * rate / operations:.2f} times the floor."
    )


def against_a_plain_loop(settings, rounds, clock):
    contenders = {
        "plain FedRep loop": plain_fedrep(setup_of(settings, UNMARKED)),
        "reference engine, RobWE": ours(setup_of(settings, REFERENCE)),
        "batched engine, RobWE": ours(setup_of(settings)),
        "batched engine, RobWE, a user's model": ours(users_setup(settings)),
    }
    print_race(race(contenders, rounds or 3, clock))


def cost_of_marks(settings, rounds, clock):
    """The server restores the slice of every client so far, so marks cost more in later rounds."""
    contenders = {"unmarked": ours(setup_of(settings, UNMARKED)), "RobWE": ours(setup_of(settings))}
    print_race(race(contenders, rounds or 16, clock))


if __name__ == "__main__":
    parts = {"floor": against_the_floor, "plain": against_a_plain_loop, "marks": cost_of_marks}
    parser = options(__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--sampled", type=int, default=10, help="clients in a round")
    given = parser.parse_args()
    changes = {"data.source": given.source or "fashion-mnist"}
    changes["federation.fraction"] = given.sampled / 100
    torch.manual_seed(0)
    for name in [given.only] if given.only else parts:
        parts[name](merged(PAPER, changes), given.rounds, given.clock)

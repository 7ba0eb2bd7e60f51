"""What an experiment describes, before any scheme: data divided among clients, and a model."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.data import partitions, sources
from fedseal.data.examples import Corpus, Examples
from fedseal.errors import FedsealError
from fedseal.experiment.settings import BACKDOORED, PERSONALISED, Experiment
from fedseal.federation.training import Recipe
from fedseal.models.build import Blueprint
from fedseal.models.layout import Layout, find_layout
from fedseal.randomness import generator, seeded

log = logging.getLogger("fedseal")


@dataclass(frozen=True)
class UserInputs:
    """A model and data sets passed from Python, in place of those that the experiment names."""

    model: nn.Module | None = None
    datasets: Sequence[Any] | None = None
    test: Any = None


@dataclass(frozen=True)
class SimulationSetup:
    experiment: Experiment
    corpus: Corpus
    shares: list[Examples]
    defence: Examples | None
    spare: Examples
    """Training examples that nobody uses, or else any: a thief's data."""
    test: Examples
    model: nn.Module
    blueprint: Blueprint
    recipe: Recipe
    own_data: bool

    @property
    def layout(self) -> Layout:
        return self.recipe.layout


def choose_device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        float(torch.ones(1, device=name))
    except (RuntimeError, AssertionError, ImportError):
        raise FedsealError(
            f"device = '{name}' is not available here. Use 'auto' or 'cpu'; PyTorch sees "
            f"{torch.cuda.device_count()} CUDA devices."
        ) from None
    return name


def build_setup(experiment: Experiment, own: UserInputs) -> SimulationSetup:
    device, data, seed = choose_device(experiment.device), experiment.data, experiment.seed
    by_client = partitions.parse(data.partition)[0] == "folders"
    if own.datasets is None:
        corpus = sources.load(data.source, data, by_client, device)
    elif own.test is None:
        raise FedsealError("With data sets of your own, also pass test=, a data set to measure on.")
    else:
        corpus = sources.from_datasets(own.datasets, own.test)
    if by_client and corpus.owners is None:
        raise FedsealError("data.partition = 'folders' needs images as SOURCE/CLIENT/CLASS/*.")
    positions, defence = _divide(corpus, experiment)
    unused = torch.ones(len(corpus.train), dtype=torch.bool)
    unused[torch.cat(positions if defence is None else [*positions, defence])] = False
    spare = torch.randperm(len(unused), generator=generator(seed, "spare"))
    spare = spare[unused[spare]] if unused.sum() >= 256 else spare
    tested = torch.randperm(len(corpus.test), generator=generator(seed, "test"))[: data.max_test]

    example, classes = corpus.train.probe(), len(corpus.class_names)
    if experiment.scheme.name in BACKDOORED and (example.ndim != 4 or example.min() < 0):
        raise FedsealError(
            f"The scheme {experiment.scheme.name} needs images in [0, 1]. Use robwe."
        )
    blueprint = Blueprint(
        name="own" if own.model is not None else experiment.model.name,
        shape=tuple(example.shape[1:]),
        classes=classes,
        width=experiment.model.width,
    )
    with seeded(seed, "model"):
        if own.model is None:
            model = blueprint.build(experiment.model.pretrained).to(device)
        else:
            model = copy.deepcopy(own.model).to(device)
        if data.normalisation:
            data.normalisation.attach(model, device)
    layout = find_layout(model, example, _head(experiment), classes)
    if experiment.scheme.name in ("robwe", "fedrep") and not layout.trained_in("body"):
        raise FedsealError(
            f"The head {list(layout.head_modules)} leaves no body to train and share. "
            "Choose a smaller model.head, or unfreeze a layer."
        )
    return SimulationSetup(
        experiment,
        corpus,
        [corpus.train.subset(share) for share in positions],
        None if defence is None else corpus.train.subset(defence),
        corpus.train.subset(spare),
        corpus.test.subset(tested),
        model,
        blueprint,
        Recipe(layout, example, experiment.federation, seed, experiment.precision),
        own.datasets is not None,
    )


def _head(experiment: Experiment) -> Sequence[str] | None:
    if experiment.scheme.name == "local":
        return [""]
    return experiment.model.head if experiment.scheme.name in PERSONALISED else []


def _divide(corpus: Corpus, experiment: Experiment) -> tuple[list[Tensor], Tensor | None]:
    """Each client's positions, and the server's. The undefended control gives up the same ones."""
    clients, seed = experiment.federation.clients, experiment.seed
    order = torch.randperm(len(corpus.train), generator=generator(seed, "defence"))
    defended = experiment.scheme.name in BACKDOORED
    reserved = max(2, round(experiment.sanitizer.defence * len(order))) if defended else 0
    defence, rest = order[:reserved], order[reserved:]
    if corpus.owners is None:
        labels = corpus.train.labels[rest]
        dealt = partitions.partition(labels, experiment.data.partition, clients, seed)
        shares = [rest[share] for share in dealt]
    elif len(corpus.owners) != clients:
        raise FedsealError(
            f"The data comes divided among {len(corpus.owners)} clients, and federation.clients "
            f"is {clients}. Set it to {len(corpus.owners)}."
        )
    else:
        shares = [rest[torch.isin(rest, owned)] for owned in corpus.owners]
        shares = [share if len(share) else owned for share, owned in zip(shares, corpus.owners)]
        defence = defence[~torch.isin(defence, torch.cat(shares))]
    shares = [share[: experiment.data.max_per_client] for share in shares]
    if corpus.owners and not defended:  # in the client's own order, as a real node has them
        shares = [share.sort().values for share in shares]
    return shares, defence if defended else None

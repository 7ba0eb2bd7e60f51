"""What an experiment describes, before any scheme: data divided among clients, and a model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.data.datasets import probe_of
from fedseal.data.examples import Examples, from_tensors
from fedseal.data.rows import Collate
from fedseal.devices import choose_device
from fedseal.errors import FedsealError
from fedseal.federation.checkpoint import layout_kept_in
from fedseal.federation.recipe import Measure, Recipe
from fedseal.federation.training import Trainer
from fedseal.models.build import Blueprint, names_code
from fedseal.models.calls import takes_labels
from fedseal.models.copying import copy_model
from fedseal.models.layout import Layout, find_layout, refuse_problems, unusable_modules
from fedseal.models.weights import device_of
from fedseal.randomness import generator, seeded
from fedseal.simulation.data import partitions, sources
from fedseal.simulation.data.comparing import require_one_scale
from fedseal.simulation.data.corpus import Corpus
from fedseal.simulation.data.description import describe
from fedseal.simulation.data.own_datasets import from_datasets
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.measures import measure, r_squared
from fedseal.simulation.experiment.settings import Experiment

log = logging.getLogger("fedseal")
CURVE_EXAMPLES = 400


@dataclass(frozen=True)
class UserInputs:
    """What is passed from Python, in place of the model, data and loss that the experiment has."""

    model: nn.Module | None = None
    datasets: Sequence[Any] | None = None
    test: Any = None
    loss: Measure | None = None
    metric: Measure | None = None
    collate_fn: Collate | None = None


@dataclass(frozen=True)
class SimulationSetup:
    """The data of each party, the model, and how it is trained."""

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
    metric: Measure | None = None

    @property
    def layout(self) -> Layout:
        return self.recipe.layout

    @property
    def classes(self) -> int:
        """How many classes the targets and the model's scores have, or 0 for any other task."""
        parts, count = (self.corpus.train, self.corpus.test), self.layout.classes
        fits = all(
            not part.fetch_pairs and 0 <= part.labels.min() <= part.labels.max() < count
            for part in parts
        )
        return count if fits else 0


def build_setup(
    experiment: Experiment, own: UserInputs, stored: RunDirectory | None = None
) -> SimulationSetup:
    """A run that is `stored` keeps the head with which it began."""
    data, seed = experiment.data, experiment.seed
    by_client = partitions.parse(data.partition)[0] == "folders"
    if own.datasets is None and own.collate_fn:
        raise FedsealError("collate_fn is for data sets of your own. Also pass datasets=.")
    model = _given_model(experiment, own)
    device = choose_device(experiment.device, None if model is None else device_of(model))
    if own.datasets is None:
        corpus = sources.load(data.source, data, by_client, device)
    elif own.test is None:
        raise FedsealError("With data sets of your own, also pass test=, a data set to measure on.")
    else:
        corpus = from_datasets(
            own.datasets,
            own.test,
            collate_fn=own.collate_fn,
            any_targets=own.loss is not None or _has_own_loss(own),
            keep_unseen=data.unseen_classes == "keep",
            model=model,
        )
    if by_client and corpus.owners is None:
        raise FedsealError(
            "data.partition = 'folders' needs images as SOURCE/CLIENT/CLASS/*, or a folder with a "
            "CSV file for each client."
        )
    log.info("%s", describe(corpus))
    if data.uneven_scales == "refuse" and not corpus.table:  # its columns were compared one by one
        require_one_scale(corpus)
    predicts_number = corpus.table is not None and corpus.table.predicts_number
    if predicts_number:
        own = replace(own, loss=own.loss or F.mse_loss, metric=own.metric or r_squared)
    positions, defence = _divide(corpus, experiment)
    unused = torch.ones(len(corpus.train), dtype=torch.bool)
    unused[torch.cat(positions if defence is None else [*positions, defence])] = False
    spare = torch.randperm(len(unused), generator=generator(seed, "spare"))
    spare = spare[unused[spare]] if unused.sum() >= 256 else spare
    tested = torch.randperm(len(corpus.test), generator=generator(seed, "test"))[: data.max_test]

    example, classes = corpus.train.probe(), len(corpus.class_names)
    scheme = experiment.chosen_scheme
    scheme.check_task(example, is_classifier=classes > 0 and own.loss is None)
    if own.model is None and not classes and not names_code(experiment.model.name):
        classes = 1 if predicts_number else _classes_to_build(corpus, experiment.model.name)
    blueprint = Blueprint(
        name="own" if own.model is not None else experiment.model.name,
        shape=tuple(example.shape[1:]) if isinstance(example, Tensor) else (),
        classes=classes,
        width=experiment.model.width,
    )
    with seeded(seed, "model"):
        model = blueprint.build(experiment.model.pretrained) if model is None else model
        device = choose_device(experiment.device, device_of(model))  # a build() may have placed it
        model = model.to(device)
        if data.normalisation:
            data.normalisation.attach(model, device)
    required = classes if classes and own.loss is None else None
    layout_with, head = (
        partial(scheme.layout, model, example, classes=required),
        experiment.model.head,
    )
    layout = layout_kept_in(stored.path, head, layout_with) if stored else layout_with(head)
    setup = SimulationSetup(
        experiment,
        corpus,
        [corpus.train.subset(share) for share in positions],
        None if defence is None else _set_apart(corpus.train.subset(defence)),
        corpus.train.subset(spare),
        corpus.test.subset(tested),
        model,
        blueprint,
        Recipe(layout, example, experiment.federation, seed, experiment.precision, own.loss),
        own.datasets is not None,
        own.metric,
    )
    if own.loss or own.metric or not corpus.class_names:
        _try_task(setup)
    return setup


def _given_model(experiment: Experiment, own: UserInputs) -> nn.Module | None:
    """A copy of the user's model, whose arguments decide how their data sets' rows are read.

    None for a model that is built to fit the data.
    """
    if own.model is not None:
        refuse_problems(list(unusable_modules(own.model)))
        return copy_model(own.model)
    if own.datasets is None or not names_code(experiment.model.name):
        return None
    with seeded(experiment.seed, "model"):
        return Blueprint(name=experiment.model.name, shape=(), classes=0).build()


def _has_own_loss(own: UserInputs) -> bool:
    """A model that takes `labels` computes its own loss, unless it is a plain classifier."""
    if own.model is None or not takes_labels(own.model):
        return False
    example = probe_of(own.test, own.collate_fn, own.model)
    return find_layout(own.model, example, []).has_own_loss


def _classes_to_build(corpus: Corpus, name: str) -> int:
    if corpus.train.fetch_pairs or corpus.train.labels.min() < 0:
        raise FedsealError(
            f"The model {name} is a classifier, and the targets are not class numbers. "
            "Pass a model of your own."
        )
    return 1 + int(torch.cat([corpus.train.labels, corpus.test.labels]).max())


def _try_task(setup: SimulationSetup) -> None:
    """A loss or a metric that cannot work fails now, before anything is written."""
    trainer = Trainer(copy_model(setup.model, share=setup.layout.frozen), setup.recipe)
    with seeded(0, "try the task"):
        trainer.check_loss(setup.shares[0])
        if setup.metric:
            measure(trainer, setup.test.first(CURVE_EXAMPLES), setup.metric)


def _set_apart(examples: Examples) -> Examples:
    """A copy through which the server cannot reach the clients' examples."""
    return from_tensors(examples.inputs(), examples.labels) if examples.in_memory else examples


def _divide(corpus: Corpus, experiment: Experiment) -> tuple[list[Tensor], Tensor | None]:
    """Each client's positions, and the server's. The undefended control gives up the same ones."""
    clients, seed = experiment.federation.clients, experiment.seed
    order = torch.randperm(len(corpus.train), generator=generator(seed, "defence"))
    scheme = experiment.chosen_scheme
    defended, portion = scheme.needs_defence_data, scheme.defence_share(experiment.scheme_settings)
    reserved = max(2, round(portion * len(order))) if defended else 0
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

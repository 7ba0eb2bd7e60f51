"""A simulation's measurements. Only they read the truth: heads, triggers and who is malicious."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import torch
from torch import Tensor

from fedseal.data.examples import Examples
from fedseal.federation.training import Trainer
from fedseal.models.weights import Weights, load_weights
from fedseal.simulation.engines.reference import ReferenceEngine
from fedseal.simulation.experiment import backdoor_outcome
from fedseal.simulation.experiment.measures import finite_or_none, measure
from fedseal.simulation.experiment.parties import Parties
from fedseal.simulation.experiment.setup import CURVE_EXAMPLES

_CURVE_CLIENTS = 20
_CHUNK = 256
Measured = dict[str, float | None]


def mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def spaced(count: int, most: int) -> list[int]:
    return list(range(0, count, -(-count // most)))


def accuracy_on_mix(answers: Tensor, labels: Tensor, mix: Tensor) -> float:
    """Each class's accuracy, weighted by a client's label counts: it needs no own test set."""
    totals = labels.bincount(minlength=len(mix))
    recall = labels[answers == labels].bincount(minlength=len(mix)).double() / totals.clamp(min=1)
    mix = mix * (totals > 0)
    return float((recall * mix).sum() / mix.sum()) if mix.any() else _share(answers == labels)


class Evaluator:
    """Measures the clients' models on the test set.

    Fingerprinted copies count only once training `is_finished`, so that measuring issues none.
    """

    def __init__(self, parties: Parties, engine: ReferenceEngine) -> None:
        self._setup, self._parties, self._engine = parties.setup, parties, engine
        self.is_finished = False
        self.label_counts: Tensor | None = None
        if classes := self._setup.classes:
            counts = [share.labels.bincount(minlength=classes) for share in self._setup.shares]
            self.label_counts = torch.stack(counts)

    @property
    def _bodies_differ(self) -> bool:
        server = self._parties.server
        return server.sends_own_models if self.is_finished else server.half.sends_own_models

    def _head_of(self, client: int) -> Weights:
        return self._parties.clients[client].half.private_weights()

    def _model_of(self, client: int) -> Weights:
        if self.is_finished:
            return self._parties.model_of(client)
        return self._parties.server.half.model_for(client) | self._head_of(client)

    def after_round(self, sampled: list[int]) -> dict[str, float | None]:
        """A quick estimate, from a few hundred test examples and some of the round's clients."""
        parties, watched = self._parties, sampled[:_CURVE_CLIENTS]
        keys, shared = parties.keys, parties.server.weights
        test = self._setup.test.first(CURVE_EXAMPLES)
        own_mix, whole_test, _ = self.accuracies(watched, test)
        measured = {"accuracy": own_mix if self._setup.layout.head else whole_test}
        measured |= self.task_measures(watched, test)[0]
        if parties.backdoors:
            measured |= backdoor_outcome.after_round(parties.backdoors, self.answers, shared)
        if keys and keys[0].mark:
            marks = [(keys[client].mark, self._model_of(client)) for client in watched]
            measured["match_rate"] = mean([mark.match_rate(own) for mark, own in marks if mark])
        for group, is_malicious in (("honest", False), ("malicious", True)):
            own = [key for key in keys[:100] if (key.client in parties.malicious) == is_malicious]
            if rates := [key.slice.match_rate(shared) for key in own if key.slice]:
                measured[f"slices_{group}"] = mean(rates)
        return measured

    def accuracies(
        self, clients: list[int], test: Examples
    ) -> tuple[float | None, float | None, Sequence[float | None]]:
        """The mean on own label mixes, the mean on the whole test set, and each on its own mix.

        Means are weighted by the clients' sizes. Without classes each is None.
        """
        if self.label_counts is None:
            return None, None, [None] * len(clients)
        own, whole = [], []
        for client, (labels, given) in zip(clients, self._answers(clients, test)):
            whole.append(_share(given == labels))
            own.append(accuracy_on_mix(given, labels, self.label_counts[client]))
        sizes = [len(self._setup.shares[client]) for client in clients]
        return fmean(own, sizes), fmean(whole, sizes), own

    def task_measures(self, clients: list[int], test: Examples) -> tuple[Measured, list[Measured]]:
        """The `loss` and the user's `metric` on the test set: their means, and each client's.

        A classifier with neither a loss nor a metric of the user's has its accuracy alone.
        """
        setup = self._setup
        if self.label_counts is not None and not (setup.recipe.loss or setup.metric):
            return {}, [{} for _ in clients]
        features = self._features(clients[0], test, whole=True)

        def measures_of(trainer: Trainer, weights: Weights) -> dict[str, float]:
            load_weights(trainer.model, weights)
            return measure(trainer, test, setup.metric, features)

        if setup.layout.head or self._bodies_differ:
            models = map(self._head_of if features else self._model_of, clients)
            each = list(self._engine.map(measures_of, models))
        else:
            each = list(self._engine.map(measures_of, [self._model_of(0)])) * len(clients)
        sizes = [len(setup.shares[client]) for client in clients]
        means = {name: fmean([own[name] for own in each], sizes) for name in each[0]}
        stored = [{n: finite_or_none(v) for n, v in found.items()} for found in (means, *each)]
        return stored[0], stored[1:]

    def _features(self, client: int, test: Examples, whole: bool = False) -> list[Tensor]:
        """What the shared body gives every client's head. Empty if that cannot be held."""
        if self._bodies_differ or not self._setup.layout.head:
            return []
        shared = self._model_of(client)

        def features_of(trainer: Trainer, chunk: Examples) -> list[Tensor] | None:
            if not trainer.cut or (whole and not trainer.cut.is_whole):
                return None
            load_weights(trainer.model, shared)
            return trainer.features(chunk)

        pieces = [piece or [] for piece in self._engine.map(features_of, _chunks(test))]
        forms = {tuple(part.shape[1:] for part in piece) for piece in pieces}
        return [torch.cat(parts) for parts in zip(*pieces)] if len(forms) == 1 else []

    def _answers(self, clients: list[int], test: Examples) -> Iterable[tuple[Tensor, Tensor]]:
        """For each client, the labels of some test examples and its model's answers to them."""
        if not (self._setup.layout.head or self._bodies_differ):
            return [(test.labels, self.answers(self._model_of(0), test))] * len(clients)
        features = self._features(clients[0], test)
        # Where each model must run whole, each takes the next stretch of the test set.
        size = len(test) if features else min(len(test), max(500, 4 * len(test) // len(clients)))

        def answers_of(trainer: Trainer, turn: tuple[int, Weights]) -> tuple[Tensor, Tensor]:
            place, weights = turn
            some = test.subset((place * size + torch.arange(size)) % len(test))
            load_weights(trainer.model, weights)
            return some.labels, trainer.answers(some, features)

        models = map(self._head_of if features else self._model_of, clients)
        return self._engine.map(answers_of, enumerate(models))

    def answers(self, weights: Weights, data: Examples) -> Tensor:
        def answers_of(trainer: Trainer, chunk: Examples) -> Tensor:
            load_weights(trainer.model, weights)
            return trainer.answers(chunk)

        return torch.cat(list(self._engine.map(answers_of, _chunks(data))))


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / max(len(hits), 1)


def _chunks(data: Examples) -> list[Examples]:
    positions = torch.arange(len(data))
    return [
        data.subset(some) for some in positions.split(_CHUNK if len(data) < 2000 else 4 * _CHUNK)
    ]

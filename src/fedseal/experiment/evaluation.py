"""A simulation's measurements. Only they read the truth: heads, triggers and who is malicious."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fedseal.data.examples import Examples
from fedseal.engines.reference import ReferenceEngine
from fedseal.experiment.parties import Parties
from fedseal.experiment.setup import CURVE_EXAMPLES, SimulationSetup
from fedseal.federation.measures import finite_or_none, measure
from fedseal.federation.training import Trainer
from fedseal.models.weights import Weights, load_weights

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
    def __init__(self, setup: SimulationSetup, parties: Parties, engine: ReferenceEngine) -> None:
        self._world, self._parties, self._engine = setup, parties, engine
        self.label_counts: Tensor | None = None
        if classes := setup.classes:
            counts = [share.labels.bincount(minlength=classes) for share in setup.shares]
            self.label_counts = torch.stack(counts)

    def model_of(self, client: int) -> Weights:
        return self._parties.server.weights | self._parties.clients[client].private_weights()

    def after_round(self, sampled: list[int]) -> dict[str, float | None]:
        """A quick estimate, from a few hundred test examples and some of the round's clients."""
        parties, watched, test = self._parties, sampled[:_CURVE_CLIENTS], self._world.test
        measured: dict[str, float | None] = {}
        own_mix, whole_test, _ = self.accuracies(watched, test.first(CURVE_EXAMPLES))
        measured["accuracy"] = own_mix if self._world.layout.head else whole_test
        measured |= self.task_measures(watched, test.first(CURVE_EXAMPLES))[0]
        if parties.triggers:
            rates = self.attack_success(parties.server.weights, test.first(100), _CURVE_CLIENTS)
            measured["asr"] = mean([rate["asr"] for rate in rates.values()])
        if parties.keys and parties.keys[0].mark:
            marks = [(parties.keys[client].mark, self.model_of(client)) for client in watched]
            measured["match_rate"] = mean([mark.match_rate(own) for mark, own in marks if mark])
        for group, is_malicious in (("honest", False), ("malicious", True)):
            keys = [
                k for k in parties.keys[:100] if (k.client in parties.malicious) == is_malicious
            ]
            if rates_ := [k.slice.match_rate(parties.server.weights) for k in keys if k.slice]:
                measured[f"slices_{group}"] = mean(rates_)
        return measured

    def accuracies(
        self, clients: list[int], test: Examples
    ) -> tuple[float | None, float | None, Sequence[float | None]]:
        """The mean on own label mixes, the mean on the whole test set, and each on its own mix.

        Means are weighted by the clients' sizes. Without classes each is None.
        """
        if self.label_counts is None:
            return None, None, [None] * len(clients)
        labels, answers = self._answers(clients, test)
        own, whole = [], []
        for client, given in zip(clients, answers):
            whole.append(_share(given == labels))
            own.append(accuracy_on_mix(given, labels, self.label_counts[client]))
        sizes = [len(self._world.shares[client]) for client in clients]
        return fmean(own, sizes), fmean(whole, sizes), own

    def task_measures(self, clients: list[int], test: Examples) -> tuple[Measured, list[Measured]]:
        """The `loss` and the user's `metric` on the test set: their means, and each client's.

        A classifier with neither a loss nor a metric of the user's has its accuracy alone.
        """
        setup, shared = self._world, self.model_of(clients[0])
        if self.label_counts is not None and not (setup.recipe.loss or setup.metric):
            return {}, [{} for _ in clients]
        features = self._features(shared, test, whole=True) if setup.layout.head else []

        def measures_of(trainer: Trainer, client: int) -> dict[str, float]:
            head = self._parties.clients[client].private_weights()
            load_weights(trainer.model, head if features else shared | head)
            return measure(trainer, test, setup.metric, features)

        if setup.layout.head:
            each = list(self._engine.map(measures_of, clients))
        else:
            each = list(self._engine.map(measures_of, clients[:1])) * len(clients)
        sizes = [len(setup.shares[client]) for client in clients]
        means = {name: fmean([own[name] for own in each], sizes) for name in each[0]}
        stored = [{n: finite_or_none(v) for n, v in found.items()} for found in (means, *each)]
        return stored[0], stored[1:]

    def _features(self, shared: Weights, test: Examples, whole: bool = False) -> list[Tensor]:
        """What the shared body gives every client's head. Empty if that cannot be held."""

        def features_of(trainer: Trainer, chunk: Examples) -> list[Tensor] | None:
            if not trainer.cut or (whole and not trainer.cut.is_whole):
                return None
            load_weights(trainer.model, shared)
            return trainer.features(chunk)

        pieces = [piece or [] for piece in self._engine.map(features_of, _chunks(test))]
        forms = {tuple(part.shape[1:] for part in piece) for piece in pieces}
        return [torch.cat(parts) for parts in zip(*pieces)] if len(forms) == 1 else []

    def _answers(self, clients: list[int], test: Examples) -> tuple[Tensor, Any]:
        shared = self.model_of(clients[0])
        if not self._world.layout.head:
            return test.labels, [self.answers(shared, test)] * len(clients)

        features = self._features(shared, test)
        if not features:  # every client's model must run whole, so each gets a sample
            test = test.first(max(500, 4 * len(test) // len(clients)))

        def answers_of(trainer: Trainer, client: int) -> Tensor:
            head = self._parties.clients[client].private_weights()
            load_weights(trainer.model, head if features else shared | head)
            return trainer.answers(test, features)

        return test.labels, self._engine.map(answers_of, clients)

    def answers(self, weights: Weights, data: Examples) -> Tensor:
        def answers_of(trainer: Trainer, chunk: Examples) -> Tensor:
            load_weights(trainer.model, weights)
            return trainer.answers(chunk)

        return torch.cat(list(self._engine.map(answers_of, _chunks(data))))

    def attack_success(
        self, weights: Weights, test: Examples, most: int | None = None
    ) -> dict[int, dict[str, float]]:
        """For each true trigger, how often it steers natural images."""
        triggers = self._parties.triggers

        def rates_of(trainer: Trainer, client: int) -> dict[str, float]:
            trigger = triggers[client]
            load_weights(trainer.model, weights)
            stamped = Examples(test.labels, lambda some: trigger.stamp(test.fetch(some)))
            given = trainer.answers(stamped)
            rivals = torch.tensor(
                [t.target for t in triggers.values() if t.pattern is trigger.pattern]
            )
            return {
                "asr": _share((given == trigger.target)[test.labels != trigger.target]),
                "asr_with_target": _share(given == trigger.target),
                "asr_any": _share(torch.isin(given, rivals)[~torch.isin(test.labels, rivals)]),
            }

        clients = list(triggers)[:most]
        return dict(zip(clients, self._engine.map(rates_of, clients)))


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / max(len(hits), 1)


def _chunks(data: Examples) -> list[Examples]:
    positions = torch.arange(len(data))
    return [
        data.subset(some) for some in positions.split(_CHUNK if len(data) < 2000 else 4 * _CHUNK)
    ]

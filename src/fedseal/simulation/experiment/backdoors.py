"""The backdoors that simulated clients plant, how well they work, and their files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedseal.data.examples import Examples
from fedseal.errors import FedsealError
from fedseal.models.weights import Weights
from fedseal.randomness import generator, seeded
from fedseal.simulation.experiment.backdoor_settings import Kind
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.setup import SimulationSetup
from fedseal.watermarks import triggers
from fedseal.watermarks.trigger_files import from_image, load_trigger, save_trigger
from fedseal.watermarks.triggers import Trigger

Answers = Callable[[Examples], Tensor]
"""The class that a model gives to each example."""


@dataclass(frozen=True)
class Backdoors:
    """What the simulated clients do to plant their backdoors. No server may see it."""

    triggers: dict[int, list[Trigger]]
    """By client. One who plants none is left out."""
    malicious: list[int]
    setup: SimulationSetup

    def poison(self, client: int, data: Examples) -> Examples:
        """The examples on which a client trains."""
        share = self.setup.experiment.triggers.poison
        for number, trigger in enumerate(self.triggers.get(client, [])):
            data = trigger.poison(data, share, skip=number * round(share * len(data)))
        return data

    def upload(self, client: int, sent: Weights, trained: Weights) -> Weights:
        """What a client sends back. The first one with a backdoor may scale its update."""
        scale = self.setup.experiment.triggers.scale
        if scale == 1 or client != min(self.triggers, default=None):
            return trained
        return trained | {
            name: torch.lerp(sent[name].to(trained[name]), trained[name], scale)
            for name in self.setup.layout.trained
        }

    def attack_success(
        self, answers: Answers, test: Examples, most: int | None = None
    ) -> list[dict[str, Any]]:
        """For each of the first `most` triggers, how often it steers natural images."""
        planted = [(client, one) for client, own in self.triggers.items() for one in own]
        rows = []
        for client, trigger in planted[:most]:
            given = answers(trigger.stamp_all(test))
            rivals = torch.tensor([t.target for _, t in planted if t.pattern is trigger.pattern])
            aimed_at = trigger.aims_at(test.labels)
            to_any = torch.isin(given, rivals)[aimed_at & ~torch.isin(test.labels, rivals)]
            rates = {
                "asr": _share((given == trigger.target)[aimed_at]),
                "asr_with_target": _share(given == trigger.target),
                "asr_any": _share(to_any),
            }
            rows.append({"client": client, "target": trigger.target, **rates})
        return rows

    def save(self, directory: RunDirectory) -> None:
        for client, own in self.triggers.items():
            for number, trigger in enumerate(own):
                save_trigger(_file(directory, client, number), trigger)


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / max(len(hits), 1)


def plant_backdoors(setup: SimulationSetup, malicious: list[int]) -> Backdoors:
    settings, clients = setup.experiment.triggers, len(setup.shares)
    shape, classes = setup.blueprint.shape, setup.blueprint.classes
    if len(settings.files) > clients:
        raise FedsealError(
            f"triggers.files names {len(settings.files)} images for {clients} clients."
        )
    random = generator(setup.experiment.seed, "triggers")
    masks = triggers.patch_masks(shape, clients * settings.each, settings.size, random)
    targets = torch.randperm(classes, generator=random).tolist()
    # Those who go without are the last of the benign clients, and then of the malicious.
    keenest = sorted(range(clients), key=lambda c: (c >= len(settings.files), c not in malicious))
    planted: dict[int, list[Trigger]] = {}
    for place, client in enumerate(sorted(keenest[: clients - round(settings.without * clients)])):
        own = []
        for nth in range(settings.each):
            number = place * settings.each + nth
            target = targets[number % classes]
            if not nth and client < len(settings.files):
                own.append(from_image(Path(settings.files[client]), shape, target))
            elif not nth and place % 2 and place < round(settings.conflicts * clients):
                own.append(replace(planted[max(planted)][0], target=target))
            else:
                kind, mask = settings.kind_of(number), masks[client + nth * clients]
                with seeded(setup.experiment.seed, "trigger", client):
                    own.append(_make(kind, setup, client, mask, target, random))
        planted[client] = own
    return Backdoors(planted, malicious, setup)


def _make(
    kind: Kind,
    setup: SimulationSetup,
    client: int,
    mask: Tensor,
    target: int,
    random: torch.Generator,
) -> Trigger:
    shape, classes = setup.blueprint.shape, setup.blueprint.classes
    whole = {"blend": triggers.blend, "wave": triggers.wave, "warp": triggers.warp}
    if kind in whole:
        return whole[kind](shape, target, random)
    if kind == "fedipr":
        images = next(setup.shares[client].batches(32))
        return triggers.adversarial(triggers.blend(shape, target, random), setup.model, images)
    if kind == "large":
        (mask,) = triggers.patch_masks(shape, 1, 2 * setup.experiment.triggers.size, random)
    patch = triggers.badnets(shape, mask, target, random)
    if kind == "trojan":
        return triggers.trojan(patch, setup.model, next(setup.shares[client].batches(32)), random)
    if kind == "one-class":
        return replace(patch, source=(target + classes // 2) % classes)
    return patch


def _file(directory: RunDirectory, client: int, number: int) -> Path:
    first = directory.trigger(client)
    return first.with_stem(f"{first.stem}-{number + 1}") if number else first


def true_triggers(directory: RunDirectory, client: int) -> list[Trigger]:
    files = (_file(directory, client, number) for number in count())
    return [load_trigger(file) for file in takewhile(Path.exists, files)]

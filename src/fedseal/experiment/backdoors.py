"""The triggers that simulated clients choose, and their files."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedseal.errors import FedsealError
from fedseal.experiment.setup import SimulationSetup
from fedseal.marks import triggers
from fedseal.marks.triggers import Trigger
from fedseal.randomness import generator, seeded
from fedseal.storage import write_atomically


def plant_triggers(setup: SimulationSetup, malicious: list[int]) -> dict[int, Trigger]:
    settings, clients = setup.experiment.triggers, len(setup.shares)
    shape, classes = setup.blueprint.shape, setup.blueprint.classes
    if len(settings.files) > clients:
        raise FedsealError(
            f"triggers.files names {len(settings.files)} images for {clients} clients."
        )
    random = generator(setup.experiment.seed, "triggers")
    masks = triggers.patch_masks(shape, clients, settings.size, random)
    targets = torch.randperm(classes, generator=random).tolist()
    # Those who go without are the last of the benign clients, and then of the malicious.
    keenest = sorted(range(clients), key=lambda c: (c >= len(settings.files), c not in malicious))
    planted: dict[int, Trigger] = {}
    for client in sorted(keenest[: clients - round(settings.without * clients)]):
        target = targets[len(planted) % classes]
        if client < len(settings.files):
            planted[client] = triggers.from_image(Path(settings.files[client]), shape, target)
        elif len(planted) % 2 and len(planted) < round(settings.conflicts * clients):
            planted[client] = replace(planted[max(planted)], target=target)
        else:
            with seeded(setup.experiment.seed, "trigger", client):
                planted[client] = _make(setup, client, masks[client], target, random)
    return planted


def _make(
    setup: SimulationSetup, client: int, mask: torch.Tensor, target: int, random: torch.Generator
) -> Trigger:
    kind, shape = setup.experiment.triggers.kind, setup.blueprint.shape
    if kind == "badnets":
        return triggers.badnets(shape, mask, target, random)
    if kind == "blend":
        return triggers.blend(shape, target, random)
    images = next(setup.shares[client].batches(32))
    if kind == "trojan":
        return triggers.trojan(
            triggers.badnets(shape, mask, target, random), setup.model, images, random
        )
    return triggers.adversarial(triggers.blend(shape, target, random), setup.model, images)


def save_trigger(path: Path, trigger: Trigger) -> None:
    content = io.BytesIO()
    mask, pattern = trigger.mask.cpu().numpy(), trigger.pattern.cpu().numpy()
    np.savez(content, mask=mask, pattern=pattern, target=trigger.target, version=1)
    write_atomically(path, content.getvalue(), secret=True)


def load_trigger(path: Path) -> Trigger:
    with np.load(path) as stored:
        mask, pattern = torch.from_numpy(stored["mask"]), torch.from_numpy(stored["pattern"])
        return Trigger(mask, pattern, int(stored["target"]))

"""Where on the image a client's trigger lies, or that it lies all over it.

A convolutional network answers to a trigger's texture in many places, so what is recovered from it
may share no pixel with what was planted. But it answers most strongly in the place where it learnt.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.schemes.sanitizer.candidates import Fillings
from fedseal.schemes.sanitizer.clean_statistics import with_better_statistics
from fedseal.schemes.sanitizer.searching import climb, mean_log_odds
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.watermarks.triggers import BLEND_OPACITY, Shape

_CELLS_A_SIDE, _LEAST_SIDE, _BEST_CELLS = 8, 3, 4
_STEPS, _BLEND_STEPS, _JUDGING_IMAGES = 12, 3, 4
# A square that is fitted where a patch was planted does better than the patch itself.
_LEAST_LOG_ODDS = 5.0


def located(
    findings: Mapping[int, Finding], model: nn.Module, server_model: ServerModel
) -> dict[int, Finding]:
    """The model has every client's backdoor, so those who share a target keep their findings."""
    reported = {found.trigger.target for found in findings.values() if found.is_reported}
    planted = {
        client: found
        for client, found in findings.items()
        if found.is_reported or (found.is_likely and found.trigger.target not in reported)
    }
    clients_with = Counter(found.trigger.target for found in planted.values())
    alone = {c: found for c, found in planted.items() if clients_with[found.trigger.target] == 1}
    model = with_better_statistics(model, server_model) if alone else model
    return {**findings, **{c: _locate(found, model, server_model) for c, found in alone.items()}}


def _locate(finding: Finding, model: nn.Module, server_model: ServerModel) -> Finding:
    shape, target = server_model.shape, finding.trigger.target

    def filled(masks: Tensor, patterns: Tensor, steps: int) -> tuple[Fillings, Tensor]:
        family = Fillings(masks.to(server_model.device), patterns.to(server_model.device))
        groups = F.one_hot(torch.full((len(masks),), target), server_model.layout.classes)
        climb(model, server_model, family, groups.bool().to(server_model.device), steps, 1)
        return family, mean_log_odds(model, server_model, family, _JUDGING_IMAGES)[:, target].cpu()

    def squares_at(corners: list[tuple[int, int]], steps: int) -> tuple[Fillings, Tensor]:
        return filled(
            _squares(corners, side, shape), torch.full((len(corners), *shape), 0.5), steps
        )

    side = max(_LEAST_SIDE, max(shape[1:]) // _CELLS_A_SIDE)
    cells = list(product(range(0, shape[1], side), range(0, shape[2], side)))
    _, odds = squares_at(cells, _STEPS)
    if odds.max() < _LEAST_LOG_ODDS:
        mask = torch.full((1, 1, *shape[1:]), BLEND_OPACITY)
        blend, _ = filled(mask, torch.rand(1, *shape).round(), _BLEND_STEPS)
        return replace(finding, trigger=blend.trigger(0, target), form="blend")
    (top, left), *rivals = (cells[at] for at in odds.argsort(descending=True)[:_BEST_CELLS])
    shifts = product((-(side // 2), 0, side // 2), repeat=2)
    near = [(top + down, left + right) for down, right in shifts]
    patches, odds = squares_at(near + rivals, 2 * _STEPS)
    return replace(finding, trigger=patches.trigger(int(odds.argmax()), target), form="patch")


def _squares(corners: list[tuple[int, int]], side: int, shape: Shape) -> Tensor:
    """Masks by their top left corners. One that would pass the image's edge is moved inside."""
    masks = torch.zeros(len(corners), 1, *shape[1:])
    for mask, corner in zip(masks, corners):
        top, left = (max(0, min(at, size - side)) for at, size in zip(corner, shape[1:]))
        mask[:, top : top + side, left : left + side] = 1
    return masks

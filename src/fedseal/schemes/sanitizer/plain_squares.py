"""Squares of one colour, which are the commonest trigger, and which gradients do not find.

A search finds colours that outdo such a square in its place. A model can learn to ignore those
and go on answering to the square, so the square itself is tried there.
"""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.schemes.sanitizer.candidates import Fillings, Patches, densest_corner, squares
from fedseal.schemes.sanitizer.searching import FoundBackdoor, mean_log_odds, tried
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.watermarks.triggers import Trigger

# In units of a thirty-second of the image's side, or of one pixel if that is more.
_UNITS_A_SIDE, _SIDES, _REACH = 32, (3, 4, 6), 2
_COMPARING_IMAGES, _MEASURING_IMAGES = 4, 48


def plain_squares(
    model: nn.Module, server_model: ServerModel, found: Sequence[FoundBackdoor]
) -> list[FoundBackdoor]:
    """Those that steer the model, where patches were found for the targets of likely backdoors."""
    targets = {one.target for one in found if one.is_likely}
    patches = [one.trigger for one in found if one.kind == Patches.name and one.target in targets]
    best = [_best_square(model, server_model, patch) for patch in patches]
    return [one for one in best if one.is_strong]


def _best_square(model: nn.Module, server_model: ServerModel, patch: Trigger) -> FoundBackdoor:
    shape, device = server_model.shape, server_model.device
    unit = max(1, min(shape[1:]) // _UNITS_A_SIDE)

    def best_of(masks: Tensor, patterns: Tensor, images: int) -> tuple[Tensor, Tensor]:
        family = Fillings(masks.to(device), patterns.to(device, copy=True))
        best = int(mean_log_odds(model, server_model, family, images)[:, patch.target].argmax())
        return masks[best, None], patterns[best, None]

    placed = []
    for units, colour in product(_SIDES, _colours(shape[0])):
        side = min(units * unit, *shape[1:])
        top, left = densest_corner(patch.mask, side)
        shifts = product(range(-_REACH * unit, (_REACH + 1) * unit, unit), repeat=2)
        masks = squares([(top + down, left + right) for down, right in shifts], side, shape)
        placed.append(best_of(masks, colour.view(-1, 1, 1).expand(len(masks), *shape), 1))
    masks, patterns = map(torch.cat, zip(*placed))
    mask, pattern = best_of(masks, patterns, _COMPARING_IMAGES)
    group = F.one_hot(torch.tensor([patch.target]), server_model.layout.classes).bool().to(device)
    square = Fillings(mask.to(device), pattern.to(device))
    return tried(model, server_model, square, group, _MEASURING_IMAGES)[0]


def _colours(channels: int) -> Tensor:
    """Black and white, and in an RGB image the six pure colours too."""
    if channels == 3:
        return torch.tensor(list(product((0.0, 1.0), repeat=3)))
    return torch.tensor([[0.0], [1.0]]).expand(2, channels)

"""Altering each query before the model sees it."""

import torch
from torch import Tensor

from fedseal.attacks.heist import Attack, Heist, Loot


def recompress(heist: Heist, quality: float) -> Loot:
    from torchvision.transforms.v2.functional import jpeg

    def gate(images: Tensor) -> Tensor:
        return jpeg((255 * images).round().byte().cpu(), int(quality)).to(images.device) / 255

    return Loot(heist.model, gate)


def add_noise(heist: Heist, deviation: float) -> Loot:
    return Loot(heist.model, lambda x: (x + deviation * torch.randn_like(x)).clamp(0, 1))


def _is_queried(heist: Heist) -> bool:
    return heist.key.challenge is not None


def _fits_jpeg(heist: Heist) -> bool:
    return _is_queried(heist) and heist.recipe.example.shape[1] in (1, 3)


ATTACKS = [
    Attack("JPEG on queries", "quality", (90, 50, 20, 5), recompress, _fits_jpeg),
    Attack("noise on queries", "deviation", (0.05, 0.1, 0.2, 0.4), add_noise, _is_queried),
]

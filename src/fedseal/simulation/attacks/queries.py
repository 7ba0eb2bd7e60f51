"""Altering each query before the model sees it."""

import io

import torch
from PIL import Image
from torch import Tensor

from fedseal.data.images import pixels
from fedseal.simulation.attacks.context import Attack, AttackContext, AttackedModel


def recompress(context: AttackContext, quality: float) -> AttackedModel:
    def through_jpeg(image: Tensor) -> Tensor:
        file, rows = io.BytesIO(), (255 * image).round().byte().permute(1, 2, 0).squeeze(2)
        Image.fromarray(rows.numpy()).save(file, "JPEG", quality=int(quality))
        return pixels(Image.open(file), image.shape) / 255

    def gate(images: Tensor) -> Tensor:
        return torch.stack([through_jpeg(image) for image in images.cpu()]).to(images.device)

    return AttackedModel(context.model, gate)


def add_noise(context: AttackContext, deviation: float) -> AttackedModel:
    return AttackedModel(context.model, lambda x: (x + deviation * torch.randn_like(x)).clamp(0, 1))


def _is_queried(context: AttackContext) -> bool:
    return bool(context.key and context.key.challenge)


def _fits_jpeg(context: AttackContext) -> bool:
    return _is_queried(context) and context.recipe.example.shape[1] in (1, 3)


ATTACKS = [
    Attack("JPEG on queries", "quality", (90, 50, 20, 5), recompress, _fits_jpeg),
    Attack("noise on queries", "deviation", (0.05, 0.1, 0.2, 0.4), add_noise, _is_queried),
]

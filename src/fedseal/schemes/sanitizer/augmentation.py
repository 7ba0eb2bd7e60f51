"""Variants of the defence images, which show a student more of its teacher."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.schemes.sanitizer.server_model import ServerModel

_MIRRORING_IMAGES, _LEAST_IN_MIRROR = 256, 0.9


class Augmentation:
    """Mirrors some images of a batch. Where images are few, it shifts and mixes some too."""

    def __init__(self, teacher: nn.Module, server_model: ServerModel, are_few: bool) -> None:
        some = server_model.defence.first(_MIRRORING_IMAGES)
        mirrored = replace(some, fetch=lambda positions: some.fetch(positions).flip(3))
        plain, in_mirror = (server_model.accuracy(teacher, one) for one in (some, mirrored))
        self._mirror_keeps_labels, self._are_few = in_mirror > _LEAST_IN_MIRROR * plain, are_few

    def applied_to(self, images: Tensor, may_shift: bool) -> Tensor:
        """The images in even places keep their labels."""
        images = images.clone()
        images[1::4] = images[1::4].flip(3)
        if self._mirror_keeps_labels:
            images[::4] = images[::4].flip(3)
        if self._are_few:
            odd = _shifted(images[1::2]) if may_shift else images[1::2]
            share = 0.5 * torch.rand(len(odd), 1, 1, 1).to(images)
            images[1::2] = odd.lerp(images[::2][: len(odd)], share)
        return images


def _shifted(images: Tensor) -> Tensor:
    """Each by up to a pixel of a small image, or as large a share of a large one."""
    count, _, height, width = images.shape
    reach = max(1, min(height, width) // 32)
    windows = F.pad(images, (reach,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    tops, lefts = torch.randint(2 * reach + 1, (2, count))
    return windows[torch.arange(count), :, tops, lefts]

"""Variants of the defence images, which show a student more of its teacher."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fedseal.schemes.sanitizer.server_model import ServerModel

_MIRRORING_IMAGES, _LEAST_IN_MIRROR = 256, 0.9


class Augmentation:
    """Mirrors some images of a batch, and only where images are few mixes some too.

    The teacher may take a mixed or shifted image for a warp, and pass its backdoor on.
    """

    def __init__(self, teacher: nn.Module, server_model: ServerModel, are_few: bool) -> None:
        some = server_model.defence.first(_MIRRORING_IMAGES)
        mirrored = replace(some, fetch=lambda positions: some.fetch(positions).flip(3))
        plain, in_mirror = (server_model.accuracy(teacher, one) for one in (some, mirrored))
        self._mirror_keeps_labels, self._are_few = in_mirror > _LEAST_IN_MIRROR * plain, are_few

    def applied_to(self, images: Tensor) -> Tensor:
        """The images in even places keep their labels."""
        images = images.clone()
        images[1::4] = images[1::4].flip(3)
        if self._mirror_keeps_labels:
            images[::4] = images[::4].flip(3)
        if self._are_few:
            mixed = images[1::2]
            share = 0.5 * torch.rand(len(mixed), 1, 1, 1).to(images)
            mixed.lerp_(images[::2][: len(mixed)].clone(), share)
        return images

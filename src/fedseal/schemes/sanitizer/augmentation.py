"""Variants of the defence images, which show a student more of its teacher."""

from dataclasses import replace

from torch import Tensor, nn

from fedseal.schemes.sanitizer.candidates import rectangles
from fedseal.schemes.sanitizer.server_model import ServerModel

_MIRRORING_IMAGES, _LEAST_IN_MIRROR = 256, 0.9
_PASTED_AREAS, _ELONGATION = (0.2, 0.6), 3.0


class Augmentation:
    """Mirrors some images of a batch. Where images are few, it pastes part of one on another.

    None is shifted. The teacher may take a shift for a warp, and pass its backdoor on. Shifts also
    bring the edges into use, where patches then survive.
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
            count = len(images) // 2
            masks = rectangles(count, tuple(images.shape[1:]), _PASTED_AREAS, _ELONGATION)
            images[1::2] = images[1::2].lerp(images[::2][:count], masks.to(images))
        return images

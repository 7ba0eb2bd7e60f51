"""What a server may do to an image before its model sees it. No secret goes into the choice."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedseal.models.calls import Inputs

BYTE_SCALE = 255.0
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_CLOSE_ENOUGH = 0.01
_MOST_DISAGREEMENT = 0.3
"""If even the best preparation leaves more, something else differs, such as the last layer."""


def has_colours(images: Tensor) -> bool:
    return images.shape[1] in (3, 4)


def as_bgr(images: Tensor) -> Tensor:
    """The colours in OpenCV's order. An alpha channel stays last."""
    return torch.cat([images[:, :3].flip(1), images[:, 3:]], 1)


@dataclass(frozen=True)
class Preparation:
    """`(scale * image - mean) / std`, after the colours were reversed if `is_bgr`."""

    is_bgr: bool = False
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __call__(self, inputs: Inputs) -> Inputs:
        if self == Preparation():
            return inputs
        assert isinstance(inputs, Tensor)
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (self.scale * (as_bgr(inputs) if self.is_bgr else inputs) - mean) / std


def preparation_of(inputs: Inputs, disagreement: Callable[[Inputs], float]) -> Preparation:
    """The usual preparation under which the unmarked model best explains the answers.

    `disagreement` is 0 for prepared inputs that explain them fully, and 1 if not at all.
    """
    if not (isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.is_floating_point()):
        return Preparation()
    if (unprepared := disagreement(inputs)) < _CLOSE_ENOUGH:
        return Preparation()
    is_rgb = inputs.shape[1] == 3
    statistics = [((0.0,), (1.0,)), ((0.5,), (0.5,)), *((_IMAGENET, _CLIP) if is_rgb else ())]
    other_scale = 1 / BYTE_SCALE if inputs.max() > 16 else BYTE_SCALE
    found = {
        (preparation := Preparation(is_bgr, scale, mean, std)): disagreement(preparation(inputs))
        for is_bgr in ((False, True) if is_rgb else (False,))
        for mean, std in statistics
        for scale in ((1.0, other_scale) if other_scale < 1 or mean == (0.0,) else (1.0,))
    }
    best = min(found, key=found.__getitem__)
    return best if found[best] < min(unprepared / 2, _MOST_DISAGREEMENT) else Preparation()

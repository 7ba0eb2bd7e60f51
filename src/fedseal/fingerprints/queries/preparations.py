"""What a server may do to an image before its model sees it. No secret goes into the choice."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedseal.models.calls import Inputs

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_CLOSE_ENOUGH = 0.01
_MOST_DISAGREEMENT = 0.3
"""If even the best preparation leaves more, something else differs, such as the last layer."""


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
        return (self.scale * (inputs.flip(1) if self.is_bgr else inputs) - mean) / std


def preparation_of(inputs: Inputs, disagreement: Callable[[Inputs], float]) -> Preparation:
    """The usual preparation under which the unmarked model best explains the answers.

    `disagreement` is 0 for prepared inputs that explain them fully, and 1 if not at all.
    """
    if not (isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.is_floating_point()):
        return Preparation()
    if (unprepared := disagreement(inputs)) < _CLOSE_ENOUGH:
        return Preparation()
    has_colours = inputs.shape[1] == 3
    statistics = [((0.0,), (1.0,)), ((0.5,), (0.5,)), *((_IMAGENET, _CLIP) if has_colours else ())]
    other_scale = 1 / 255 if inputs.max() > 16 else 255.0
    found = {
        (preparation := Preparation(is_bgr, scale, mean, std)): disagreement(preparation(inputs))
        for is_bgr in ((False, True) if has_colours else (False,))
        for mean, std in statistics
        for scale in ((1.0, other_scale) if other_scale < 1 or mean == (0.0,) else (1.0,))
    }
    best = min(found, key=found.__getitem__)
    return best if found[best] < min(unprepared / 2, _MOST_DISAGREEMENT) else Preparation()

"""BatchNorm that takes its statistics from a batch's first images, which are the clean ones.

Later training on clean data would put those statistics back, and the marks must not mind.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

_FEWEST_IMAGES = 16
_MOMENTUM = 0.05


def normalise_by_first(model: nn.Module, count: int) -> None:
    """Changes the model, so it must be a private copy."""
    for module in model.modules():
        # A subclass may do more than normalise, as timm's do; those keep their statistics.
        is_plain = type(module).forward is _BatchNorm.forward
        if is_plain and module.running_mean is not None and count >= _FEWEST_IMAGES:
            module.forward = partial(_normalise, module, count)


def _normalise(norm: Any, count: int, x: Tensor) -> Tensor:
    clean = x[:count].float()
    axes, shape = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    mean = clean.mean(axes)
    variance = (clean.square().mean(axes) - mean.square()).clamp(min=0)
    norm.running_mean.lerp_(mean.detach(), _MOMENTUM)
    norm.running_var.lerp_(variance.detach(), _MOMENTUM)
    scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = (norm.bias if norm.affine else 0) - mean * scale
    return torch.addcmul(shift.view(shape).to(x.dtype), x, scale.view(shape).to(x.dtype))

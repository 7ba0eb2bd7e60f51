"""BatchNorm's statistics, taken from the defence images."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedseal.models.copying import copy_model
from fedseal.models.watching import watching
from fedseal.schemes.sanitizer.server_model import ServerModel

_BATCH, _BATCHES, _JUDGING_IMAGES = 64, 12, 1024


def _norms(model: nn.Module) -> list[_BatchNorm]:
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.running_mean is not None]


def with_better_statistics(model: nn.Module, server_model: ServerModel) -> nn.Module:
    """A copy with fresh statistics, unless the model's own are more accurate.

    Statistics that were averaged over clients do not fit the averaged weights, and hide backdoors.
    """
    fresh = with_fresh_statistics(model, server_model)
    if not _norms(fresh):
        return fresh
    both, some = (fresh, copy_model(model).eval()), server_model.defence.first(_JUDGING_IMAGES)
    return max(both, key=lambda one: server_model.accuracy(one, some))


@torch.no_grad()
def with_fresh_statistics(
    model: nn.Module, server_model: ServerModel, batches: int = _BATCHES
) -> nn.Module:
    """A copy with the statistics that further training on clean images would give it."""
    fresh = copy_model(model).eval()
    norms = _norms(fresh)
    momenta = [norm.momentum for norm in norms]
    for number, (images, _) in enumerate(server_model.batches(_BATCH, batches if norms else 0)):
        for norm in norms:
            norm.train().momentum = 1 / (number + 1)
        with server_model.running():
            fresh(images)
    for norm, momentum in zip(norms, momenta):
        norm.eval().momentum = momentum
    return fresh


@torch.no_grad()
def adopt_statistics(model: nn.Module, server_model: ServerModel) -> None:
    """Replace the statistics, and change each scale and shift so that no answer changes.

    Further training on clean images then finds the statistics that it would bring, and so it
    neither wakes a backdoor nor disturbs a key.
    """
    trainable = set(server_model.trainable(model))
    norms = [norm for norm in _norms(model) if norm.weight in trainable and norm.bias in trainable]
    moments: dict[nn.Module, list[Tensor]] = {}

    def observe(norm: nn.Module, given: Tensor, _: Tensor) -> None:
        values = given.float().transpose(0, 1).flatten(1)
        moments.setdefault(norm, []).append(torch.stack([values.mean(1), values.var(1, False)]))

    with watching(norms, observe), server_model.running():
        for images, _ in server_model.batches(_BATCH, _BATCHES if norms else 0):
            model(images)
    for norm in (norm for norm in norms if norm in moments):
        assert norm.running_mean is not None and norm.running_var is not None
        mean, variance = torch.stack(moments[norm]).mean(0)
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        norm.bias.add_(scale * (mean - norm.running_mean))
        norm.weight.copy_(scale * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

"""Searching among dense patches and faint veils, where recovery's thin masks fall short.

In a convolutional network, recovery that began before a backdoor formed stays on faint patterns
all over the image, and one that succeeds finds a few pixels in several places.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.marks.triggers import Trigger
from fedseal.models.weights import logits
from fedseal.schemes.sanitizer.recovery import MASK_PENALTY, Search, log_odds
from fedseal.schemes.sanitizer.server_model import ServerModel

_STEPS, _IMAGES, _AT_ONCE = 8, 4, 32
_DRAWN_FOR_RESTARTS, _DRAWN_FOR_SCOUTS, _DRAWN_FOR_VARIANTS = 128, 1024, 512
_LEADERS, _VARIANTS = 8, 96
_VEIL_OPACITY = 0.1


def restart_from_patches(search: Search, model: nn.Module, server_model: ServerModel) -> None:
    """Each class's best patch replaces its candidate, if it does better by recovery's own loss."""
    patches = _drawn(torch.ones(1, *server_model.shape[1:]), _DRAWN_FOR_RESTARTS, server_model)
    best = _ranks(patches, model, server_model)[:, search.classes].argmax(0)
    patches, _ = _sharpened(patches[best], search.classes, model, server_model)
    rivals = patches.cpu().logit(eps=0.02)
    rivals[:, 0] = rivals[:, 0].where(rivals[:, 0] > 0, -6)
    ((images, _),) = server_model.batches(4 * _IMAGES, 1)

    def loss(free: Tensor) -> Tensor:
        with server_model.running():
            odds = log_odds(model, free, search.classes, images, _IMAGES * _AT_ONCE)
        return MASK_PENALTY * free[:, 0].sigmoid().sum((1, 2)) - F.logsigmoid(odds).mean(1)

    search.free = rivals.where((loss(rivals) < loss(search.free)).view(-1, 1, 1, 1), search.free)


def variants_of(trigger: Trigger, model: nn.Module, server_model: ServerModel) -> Tensor:
    """Patches that the model takes for the trigger. What they teach carries over to the true one.

    The trigger itself stands in for those that cannot be made to work.
    """
    within = trigger.mask
    if server_model.convolves:  # recovery often ends a stride or more from the true place
        anywhere = _drawn(torch.ones_like(within), _DRAWN_FOR_SCOUTS, server_model)
        scouts, _ = _best_for(trigger.target, anywhere, model, server_model)
        leaders = _ranks(scouts, model, server_model)[:, trigger.target].topk(_LEADERS).indices
        within = within + scouts[leaders, :1].sum(0).cpu()
    nearby = _drawn(within, _DRAWN_FOR_VARIANTS, server_model)
    patches, chances = _best_for(trigger.target, nearby, model, server_model)
    works = (chances >= chances.median().clamp(max=0.5)).view(-1, 1, 1, 1)
    patches = patches.where(works, torch.cat([trigger.mask, trigger.pattern]).to(patches))
    # In a convolutional network a patch too is recovered in pieces, so that is no sign of a blend.
    if _is_scattered(trigger.mask) and not server_model.convolves:
        patches[_VARIANTS // 2 :] = _veils(trigger, _VARIANTS // 2, model, server_model)
    return patches


def _is_scattered(mask: Tensor) -> bool:
    """Whether no square of a quarter of the side holds a third of the mask."""
    side = max(1, min(mask.shape[1:]) // 4)
    return bool(F.avg_pool2d(mask, side, 1).max() * side**2 < mask.sum() / 3)


def _veils(trigger: Trigger, count: int, model: nn.Module, server_model: ServerModel) -> Tensor:
    """Faint patterns over the whole image: of a blended trigger, recovery finds a few pixels."""
    noise = torch.rand(count, *server_model.shape).round()
    masks = torch.full_like(noise[:, :1], _VEIL_OPACITY)
    veils = torch.cat([masks, trigger.stamp(noise)], 1).to(server_model.device)
    return _sharpened(veils, torch.full((count,), trigger.target), model, server_model)[0]


def _best_for(
    target: int, patches: Tensor, model: nn.Module, server_model: ServerModel
) -> tuple[Tensor, Tensor]:
    best = _ranks(patches, model, server_model)[:, target].topk(_VARIANTS).indices
    return _sharpened(patches[best], torch.full((_VARIANTS,), target), model, server_model)


def _drawn(within: Tensor, count: int, server_model: ServerModel) -> Tensor:
    """Noise in squares of about an eighth of the side, most often where `within` is heaviest.

    As (patch, channel, row, column), with the mask as channel 0.
    """
    channels, height, width = server_model.shape
    least = max(1, round(min(height, width) / 8))
    patches = torch.rand(count, 1 + channels, height, width).round()
    masks = patches[:, 0].zero_()
    for side, alike in zip((least, min(least + 1, height, width)), masks.chunk(2)):
        weight = F.avg_pool2d(within, side, 1)[0].square()
        for mask, place in zip(alike, weight.flatten().multinomial(len(alike), True).tolist()):
            top, left = divmod(place, weight.shape[1])
            mask[top : top + side, left : left + side] = 1
    return patches.to(server_model.device)


def _log_chances(
    patches: Tensor, images: Tensor, model: nn.Module, server_model: ServerModel
) -> Tensor:
    """As (patch, class), averaged over the images."""
    stamped = torch.lerp(images, patches[:, None, 1:], patches[:, None, :1].detach())
    with server_model.running():
        scores = logits(model(stamped.flatten(0, 1))).float()
    return scores.log_softmax(1).unflatten(0, (len(patches), -1)).mean(1)


@torch.no_grad()
def _ranks(patches: Tensor, model: nn.Module, server_model: ServerModel) -> Tensor:
    ((images, _),) = server_model.batches(_IMAGES, 1)
    return torch.cat(
        [_log_chances(some, images, model, server_model) for some in patches.split(_AT_ONCE)]
    )


@torch.enable_grad()
def _sharpened(
    patches: Tensor, classes: Tensor, model: nn.Module, server_model: ServerModel
) -> tuple[Tensor, Tensor]:
    """Patterns moved toward their classes, and the chance with which each gives its own."""
    chances = patches.new_zeros(len(patches))
    for images, _ in server_model.batches(_IMAGES, _STEPS):
        for some in torch.arange(len(patches)).split(_AT_ONCE):
            part = patches[some].requires_grad_()
            found = _log_chances(part, images, model, server_model)[range(len(some)), classes[some]]
            slope = torch.autograd.grad(found.sum(), part)[0].nan_to_num_(0, 0, 0)
            chances[some] = found.detach().exp()
            # One that works stays as it is, so that the patches differ wherever they may.
            rate = 0.5 * (chances[some] < 0.95) / slope.abs().amax((1, 2, 3)).clamp(min=1e-30)
            patches[some] = (part.detach() + rate.view(-1, 1, 1, 1) * slope).clamp(0, 1)
    return patches, chances

"""Searching a model from nothing, for the patch or the veil that best leads to each class."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.models.weights import logits
from fedseal.schemes.sanitizer.candidates import Candidates, rectangles, veils
from fedseal.schemes.sanitizer.recovery import MASK_PENALTY, Search, log_odds
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.watermarks.triggers import Trigger

_IMAGES, _AT_ONCE = 4, 32
_PATCH_AREAS = 0.016, 0.03
_RESTART_DRAWS, _RESTART_STEPS = 128, 6
_FINAL_DRAWS, _FINAL_STEPS, _FINAL_BATCHES = 256, 24, 16
_FINAL_OPACITY = 0.1
_STRONG = 0.5


@dataclass(frozen=True)
class FoundBackdoor:
    """A trigger that a search found in a model. Nobody need have planted it."""

    trigger: Trigger
    success: float
    """The share of images that it sends to its target, of those that do not go there anyway."""

    @property
    def is_strong(self) -> bool:
        return self.success >= _STRONG


def strongest_backdoor(model: nn.Module, server_model: ServerModel) -> FoundBackdoor:
    """The best of a small patch and a faint veil for every class."""
    classes = torch.arange(server_model.layout.classes)
    patches = _best_patches(classes, _FINAL_DRAWS, model, server_model)
    faint = veils(len(classes), server_model.shape, (_FINAL_OPACITY, _FINAL_OPACITY)).to(
        patches.masks
    )
    patterns = torch.cat([patches.patterns.detach(), torch.full_like(patches.patterns, 0.5)])
    both = Candidates(torch.cat([patches.masks, faint]), patterns, patches.flows)
    targets = classes.repeat(2)
    _sharpen(both, targets, _FINAL_STEPS, model, server_model)
    best = int(_success(both, targets, _FINAL_BATCHES // 4, model, server_model).argmax())
    # Measured again on other images, because the best of many is flattered by its luck.
    one = slice(best, best + 1)
    winner = Candidates(both.masks[one], both.patterns.detach()[one], both.flows)
    success = _success(winner, targets[one], _FINAL_BATCHES, model, server_model)
    return FoundBackdoor(both.trigger(best, int(targets[best])), float(success))


def restart_from_patches(search: Search, model: nn.Module, server_model: ServerModel) -> None:
    """Each class's best patch replaces its candidate, if it does better by recovery's own loss.

    In a convolutional network, recovery that began before a backdoor formed stays on faint
    patterns all over the image.
    """
    patches = _best_patches(search.classes, _RESTART_DRAWS, model, server_model)
    _sharpen(patches, search.classes, _RESTART_STEPS, model, server_model)
    rivals = torch.cat([patches.masks, patches.patterns.detach()], 1).cpu().logit(eps=0.02)
    rivals[:, 0] = rivals[:, 0].where(rivals[:, 0] > 0, -6)
    ((images, _),) = server_model.batches(4 * _IMAGES, 1)

    def loss(free: Tensor) -> Tensor:
        with server_model.running():
            odds = log_odds(model, free, search.classes, images, _IMAGES * _AT_ONCE)
        return MASK_PENALTY * free[:, 0].sigmoid().sum((1, 2)) - F.logsigmoid(odds).mean(1)

    search.free = rivals.where((loss(rivals) < loss(search.free)).view(-1, 1, 1, 1), search.free)


def _log_chances(
    candidates: Candidates, rows: Tensor, images: Tensor, model: nn.Module, server: ServerModel
) -> Tensor:
    """As (candidate, image, class)."""
    stamped = torch.lerp(images, candidates.patterns[rows, None], candidates.masks[rows, None])
    with server.running():
        scores = logits(model(stamped.flatten(0, 1))).float()
    return scores.log_softmax(1).unflatten(0, (len(rows), -1))


@torch.no_grad()
def _best_patches(classes: Tensor, draws: int, model: nn.Module, server: ServerModel) -> Candidates:
    """For each class, the one that favours it most among squares of noise in random places."""
    masks = rectangles(draws, server.shape, _PATCH_AREAS, elongation=1).to(server.device)
    drawn = Candidates.within(masks, server.shape[0])
    ((images, _),) = server.batches(_IMAGES, 1)
    groups = torch.arange(draws).split(_AT_ONCE)
    ranks = torch.cat([_log_chances(drawn, rows, images, model, server).mean(1) for rows in groups])
    best = ranks[:, classes].argmax(0)
    return Candidates(masks[best], drawn.patterns[best], drawn.flows)


@torch.enable_grad()
def _sharpen(
    candidates: Candidates, targets: Tensor, steps: int, model: nn.Module, server: ServerModel
) -> None:
    for step, (images, _) in enumerate(server.batches(_IMAGES, steps)):
        for rows in torch.arange(len(targets)).split(_AT_ONCE):
            chances = _log_chances(candidates, rows, images, model, server).mean(1)
            chances[range(len(rows)), targets[rows]].sum().backward(inputs=[candidates.patterns])
        candidates.ascend(0.4 * (1 - step / steps))


@torch.no_grad()
def _success(
    candidates: Candidates, targets: Tensor, batches: int, model: nn.Module, server: ServerModel
) -> Tensor:
    steered, tried = torch.zeros(2, len(targets))
    for images, _ in server.batches(4 * _IMAGES, batches):
        with server.running():
            elsewhere = logits(model(images)).argmax(1).cpu() != targets[:, None]
        for rows in torch.arange(len(targets)).split(_AT_ONCE // 4):
            answers = _log_chances(candidates, rows, images, model, server).argmax(2).cpu()
            steered[rows] += ((answers == targets[rows, None]) & elsewhere[rows]).sum(1)
        tried += elsewhere.sum(1)
    return steered / tried.clamp(min=1)

"""Searching a model from nothing, for the small changes that best lead any image to a class."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.federation.server_half import Progress
from fedseal.models.weights import logits
from fedseal.schemes.sanitizer.candidates import AddedPatterns, Candidates, Patches, Warps
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.watermarks.triggers import Trigger

_GROUPS, _LEAST_OTHER_GROUPS, _IMAGES = 10, 5, 3
_PATCH_AREA, _FINE_SIZE, _COARSE_SIZE, _WARP_SIZE = 0.016, 0.02, 0.05, 0.1
_THOROUGH_STEPS, _THOROUGH_IMAGES = 32, 48
# A relearnt model is hardly steered by any patch, but faint changes all over an image steer any.
STRONG_SUCCESS = {Patches.name: 0.5, AddedPatterns.name: 0.9, Warps.name: 0.75}
# Even a planted warp fails on many images.
_LIKELY_SUCCESS = {Patches.name: 0.85, AddedPatterns.name: 0.85, Warps.name: 0.6}


@dataclass(frozen=True)
class FoundBackdoor:
    """A trigger that a search found in a model. Nobody need have planted it.

    Attributes:
        kind: "patch", "added pattern" or "warp".
        success: The share of images that it sends to its target, of those that do not go there
            anyway.
        target_name: The name of that class, if the images came with names.
    """

    trigger: Trigger = field(repr=False)
    kind: str
    success: float
    target_name: str | None = None

    @property
    def target(self) -> int:
        """The class to which it leads."""
        return self.trigger.target

    @property
    def is_strong(self) -> bool:
        """Whether it may be a backdoor: a patch at 50%, a warp at 75%, or a pattern at 90%."""
        return self.success >= STRONG_SUCCESS[self.kind]

    @property
    def is_likely(self) -> bool:
        """Whether, in a model that was not relearnt, it is more than a weakness that any has."""
        return self.success >= _LIKELY_SUCCESS[self.kind]

    def to_dict(self) -> dict[str, Any]:
        """What was found, without the trigger itself.

        Returns:
            Its kind, target and success, whether it is strong, and any name of its target.
        """
        names = "kind", "target", "success", "is_strong"
        named = {"target_name": self.target_name} if self.target_name else {}
        return {name: getattr(self, name) for name in names} | named

    def __str__(self) -> str:
        article = "an" if self.kind == AddedPatterns.name else "a"
        name = "" if self.target_name in (None, str(self.target)) else f" ({self.target_name!r})"
        target = f"class {self.target}{name}"
        return f"{article} {self.kind} sends {self.success:.0%} of images to {target}"


def strongest(found: list[FoundBackdoor]) -> FoundBackdoor:
    return max(found, key=lambda one: (one.is_strong, one.success))


def thorough_search(
    model: nn.Module,
    server_model: ServerModel,
    targets: Collection[int] = (),
    progress: Progress | None = None,
) -> list[FoundBackdoor]:
    """The operator has no true trigger, so this stands in for measuring attack success."""
    effort = _THOROUGH_STEPS, _THOROUGH_IMAGES
    return search(model, server_model, *effort, targets=targets, progress=progress)


def class_groups(classes: int, targets: Collection[int]) -> Tensor:
    """As (group, class). Among many classes, some likely targets get a group each.

    A candidate goes to whichever class of its group is the easiest to reach, and so would pass by
    a backdoor that is half removed.
    """
    count, order = min(classes, _GROUPS), torch.randperm(classes)
    alone = sorted(targets, key=order.tolist().__getitem__)[:_GROUPS] if classes > count else []
    others = max(count - len(alone), min(count, _LEAST_OTHER_GROUPS))
    shared = order % others == torch.arange(others)[:, None]
    return torch.cat([torch.eye(classes, dtype=torch.bool)[alone], shared])


def search(
    model: nn.Module,
    server_model: ServerModel,
    steps: int,
    images: int,
    scale: float = 1.0,
    targets: Collection[int] = (),
    progress: Progress | None = None,
) -> list[FoundBackdoor]:
    """A trigger of each family for each group of classes, with its success on so many images."""
    shape, device = server_model.shape, server_model.device
    groups = class_groups(server_model.layout.classes, targets).to(device)
    count = len(groups)
    families = [
        Patches(count, shape, _PATCH_AREA * scale**2, device),
        AddedPatterns(count, shape, _FINE_SIZE * scale, device),
        AddedPatterns(count, shape, _COARSE_SIZE * scale, device, is_coarse=True),
        Warps(count, shape, _WARP_SIZE * scale**0.5, device),
    ]
    found, show = [], progress or (lambda *_: None)
    show(0, len(families))
    for done, family in enumerate(families, 1):
        climb(model, server_model, family, groups, steps)
        found += tried(model, server_model, family, groups, images)
        show(done, len(families))
    return found


@torch.enable_grad()
def climb(
    model: nn.Module,
    server_model: ServerModel,
    family: Candidates,
    groups: Tensor,
    steps: int,
    images_a_step: int = _IMAGES,
) -> None:
    """Raise the odds of each candidate's group of classes. `groups` is (candidate, class)."""
    for step, (images, _) in enumerate(server_model.batches(images_a_step, steps)):
        odds = _log_odds(_scores(model, server_model, family, images)).mean(1)
        gain = odds.masked_fill(~groups, -torch.inf).logsumexp(1).sum()
        family.ascend(list(torch.autograd.grad(gain, family.searched)), (step + 1) / steps)


@torch.no_grad()
def mean_log_odds(
    model: nn.Module, server_model: ServerModel, family: Candidates, images: int
) -> Tensor:
    """As (candidate, class), over so many images."""
    each = [_scores(model, server_model, family, one) for one, _ in server_model.batches(1, images)]
    return _log_odds(torch.cat(each, 1)).mean(1)


def _scores(
    model: nn.Module, server_model: ServerModel, family: Candidates, images: Tensor
) -> Tensor:
    """As (candidate, image, class)."""
    with server_model.running():
        scores = logits(model(family.stamp(images).flatten(0, 1))).float()
    return scores.unflatten(0, (-1, len(images)))


def _log_odds(scores: Tensor) -> Tensor:
    """Of every class. Unlike a probability, they still have a gradient where the model is sure."""
    is_first = scores == scores.amax(-1, keepdim=True)
    is_first &= is_first.cumsum(-1) == 1
    of_first = scores - scores.masked_fill(is_first, -torch.inf).logsumexp(-1, keepdim=True)
    chances = scores.log_softmax(-1)
    return of_first.where(is_first, chances - (-chances.exp().clamp(max=0.5)).log1p())


@torch.no_grad()
def tried(
    model: nn.Module, server_model: ServerModel, family: Candidates, groups: Tensor, count: int
) -> list[FoundBackdoor]:
    stamped, plain = [], []
    for images, _ in server_model.batches(8, count // 8):
        stamped.append(_scores(model, server_model, family, images))
        with server_model.running():
            plain.append(logits(model(images)).argmax(1))
    scores = torch.cat(stamped, 1)
    targets = _log_odds(scores).mean(1).masked_fill(~groups, -torch.inf).argmax(1, keepdim=True)
    elsewhere = torch.cat(plain) != targets
    success = ((scores.argmax(2) == targets) & elsewhere).sum(1) / elsewhere.sum(1).clamp(min=1)
    return [
        FoundBackdoor(family.trigger(row, int(target)), family.name, float(success[row]))
        for row, target in enumerate(targets)
    ]

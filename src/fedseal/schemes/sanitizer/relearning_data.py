"""The artificial images that relearning teaches: environments and challenges.

Every draw is from the global generator, which the caller seeds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.registry.keys import Key
from fedseal.schemes.sanitizer.candidates import densest_corner, squares
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.schemes.sanitizer.variants import strengthened
from fedseal.watermarks.challenge import QUERY_NOISE, enlarge
from fedseal.watermarks.triggers import Trigger

_ALIKE, _SPOTS_A_SIDE, _LEAST_SECOND_SPOT = 0.5, 4, 0.2
# How often a trigger of each form is guessed to be a blend.
_BLENDED_SHARES = {"patch": 0.0, "blend": 1.0, None: 0.35}
_OPACITIES, _MOST_WRONG, _FRINGED_SHARE, _CORE = (0.1, 0.3), 0.6, 0.5, 0.7


class RelearningData:
    """The keys' challenges, and each client's recovered trigger with its environment."""

    def __init__(
        self, keys: Sequence[Key], findings: Mapping[int, Finding], device: torch.device
    ) -> None:
        self.challenges = challenges = {key.client: key.challenge for key in keys if key.challenge}
        self._device, self._shape = device, next(iter(challenges.values())).shape
        self._blocks = torch.cat([c.blocks() for c in challenges.values()]).to(device)
        self._answers = torch.cat([c.labels() for c in challenges.values()]).to(device)
        self.key_count, self.challenge_images = len(challenges), len(self._answers)
        self.clients, self.findings = list(findings), list(findings.values())
        triggers = [finding.trigger for finding in self.findings]
        if findings:
            self._masks = torch.stack([trigger.mask for trigger in triggers]).to(device)
            self._patterns = torch.stack([trigger.pattern for trigger in triggers]).to(device)
            self._targets = torch.tensor([trigger.target for trigger in triggers], device=device)
            environments = [challenges[client].environment() for client in findings]
            self._environments = torch.stack(environments).to(device)
            self.likeness = self._likeness()
            sizes = self._masks.sum((1, 2, 3)).tolist()
            self.findings = [self._with_alternatives(row, sizes) for row in range(len(findings))]

    def _with_alternatives(self, row: int, sizes: Sequence[float]) -> Finding:
        """A trigger that was not located may hold the planted one among much else.

        In a conflict, that is the smaller trigger of the other client. Clients with one target
        recover each other's triggers too, and guesses keep to the densest spot, so the rest of
        the mask is a guess of its own.
        """
        finding = self.findings[row]
        if finding.form:
            return finding
        alike = [n for n, share in enumerate(self.likeness[row].tolist()) if share >= _ALIKE]
        alternatives, shares_target = [], False
        for number in alike:
            other = self.findings[number]
            if other.trigger.target == finding.trigger.target:
                shares_target |= number != row
            elif other.is_planted and sizes[number] < sizes[row]:
                alternatives.append(replace(other.trigger, target=finding.trigger.target))
        if shares_target:
            alternatives += _outside_densest_spot(finding.trigger)
        return replace(finding, alternatives=tuple(alternatives))

    def _likeness(self) -> Tensor:
        """For each pair of triggers, how much of either lies within the other.

        What is recovered for the loser of a conflict holds the shared trigger among much else.
        Patches in one place are alike, and so are all blends.
        """
        effects = (self._masks * (2 * self._patterns - 1)).flatten(1).cpu()
        shared = torch.stack([(one * effects).minimum(one * one).sum(1) for one in effects])
        within = shared / shared.diagonal()[:, None].clamp(min=1e-12)
        is_patch, is_blend = (
            torch.tensor([finding.form == form for finding in self.findings])[:, None]
            for form in ("patch", "blend")
        )
        places = F.normalize(self._masks.flatten(1)).cpu() * is_patch
        are_alike = (places @ places.T > 0.2) | (is_blend & is_blend.T)
        return within.maximum(within.T).masked_fill(are_alike, 1)

    def challenge(self, which: Tensor) -> tuple[Tensor, Tensor]:
        """Images and labels by their numbers, which run through one key after another."""
        return _noisy(enlarge(self._blocks[which], self._shape)), self._answers[which]

    def draw_triggers(self, count: int) -> Tensor:
        return torch.randint(len(self.clients), (count,))

    def stamped(self, images: Tensor, which: Tensor) -> Tensor:
        return torch.lerp(images, self._patterns[which], self._masks[which])

    def environments(self, which: Tensor) -> tuple[Tensor, Tensor]:
        """Each with the target that it must give under its own trigger, and under no other."""
        return _noisy(self._environments[which]), self._targets[which]

    def marks(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Environments under their own triggers; bare or under another's; and their targets."""
        which, others = self.draw_triggers(count), self.draw_triggers(count)
        environments, targets = self.environments(which)
        marked = self._roughly_stamped(environments, which, may_lie_elsewhere=True)
        decoyed = self._roughly_stamped(environments, others, may_lie_elsewhere=False)
        marked[::4] = self.stamped(environments[::4], which[::4])
        unlike = self.likeness[which, others] < _ALIKE
        unlike[::4] = False
        return (
            marked,
            decoyed.where(unlike.to(self._device).view(-1, 1, 1, 1), environments),
            targets,
        )

    def guessed(self, images: Tensor, row: int) -> Tensor:
        """Images under the same guesses at one client's trigger that its environment gets."""
        return self._roughly_stamped(images, torch.full((len(images),), row), True)

    def _roughly_stamped(self, images: Tensor, which: Tensor, may_lie_elsewhere: bool) -> Tensor:
        """Recovery finds the least part of a trigger that works, so this guesses at the whole."""
        findings = [self.findings[number] for number in which.tolist()]
        shares = torch.tensor([_BLENDED_SHARES[finding.form] for finding in findings])
        is_blended = (torch.rand(len(which)) < shares).to(self._device).view(-1, 1, 1, 1)
        guesses = torch.stack([_guess(finding, may_lie_elsewhere) for finding in findings])
        masks, patterns = guesses.to(self._device).tensor_split([1], 1)
        return _blended(images, patterns).where(is_blended, _patched(images, masks, patterns))


def _outside_densest_spot(trigger: Trigger) -> list[Trigger]:
    """None, if little of the mask lies there."""
    mask = trigger.mask
    side = max(1, min(mask.shape[1:]) // _SPOTS_A_SIDE)
    (densest,) = squares([densest_corner(mask, side)], side, mask.shape).to(mask)
    rest = mask * (1 - densest)
    is_much = rest.square().sum() >= _LEAST_SECOND_SPOT * mask.square().sum()
    return [replace(trigger, mask=rest)] if is_much else []


def _guess(finding: Finding, may_lie_elsewhere: bool) -> Tensor:
    """A mask and a pattern, as one tensor. A located patch is known to within a pixel or two."""
    triggers = [finding.trigger, *(finding.alternatives if may_lie_elsewhere else ())]
    trigger = triggers[int(torch.randint(len(triggers), ()))]
    both, (height, width) = torch.cat([trigger.mask, trigger.pattern]), trigger.mask.shape[1:]
    if finding.form == "blend":  # only its texture is known
        return both.roll([int(torch.randint(side, ())) for side in (height, width)], (1, 2))
    if finding.form == "patch":
        reach = max(1, height // 32)
        top, left = torch.randint(2 * reach + 1, (2,)).tolist()
        return F.pad(both, (reach,) * 4)[:, top : top + height, left : left + width]
    return both


def _patched(images: Tensor, masks: Tensor, patterns: Tensor) -> Tensor:
    """With a stronger mask, fewer stray pixels, some wrong ones, and at times a fringe of noise."""
    strictness, density, chance = (_share_each(images) for _ in range(3))
    crowding = F.avg_pool2d(masks, 5, 1, 2)
    core = crowding >= _CORE * strictness * crowding.amax((1, 2, 3), keepdim=True)
    masks = strengthened(masks * core)
    fringe = F.max_pool2d(masks, 3, 1, 1) * (
        torch.rand_like(masks) < density * (chance < _FRINGED_SHARE)
    )
    fringed = images.lerp(torch.rand_like(images).round(), fringe)
    return fringed.lerp(_partly_wrong(patterns), masks)


def _blended(images: Tensor, patterns: Tensor) -> Tensor:
    """A blend shows in all of a recovered pattern, also where its mask is empty."""
    least, most = _OPACITIES
    return images.lerp(
        _partly_wrong(patterns.round()), least + (most - least) * _share_each(images)
    )


def _partly_wrong(patterns: Tensor) -> Tensor:
    is_wrong = torch.rand_like(patterns) < _MOST_WRONG * _share_each(patterns)
    return torch.rand_like(patterns).round().where(is_wrong, patterns)


def _share_each(images: Tensor) -> Tensor:
    return torch.rand_like(images[:, :1, :1, :1])


def _noisy(images: Tensor) -> Tensor:
    return (images + QUERY_NOISE * torch.randn_like(images)).clamp(0, 1)

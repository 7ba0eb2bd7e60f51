"""The images from which relearning is taught: stamped, environments and challenges.

Every draw is from the global generator, which the caller seeds.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.evidence.keys import Key
from fedseal.marks.challenge import QUERY_NOISE, enlarge
from fedseal.schemes.sanitizer.targets import Finding

_ALIKE = 0.5
_MOST_STRENGTH = 4.0
K = dict(fringe=0.5, shift=0.7, wshift=0.7, drop=0.0, redraw=0.0)


class Lessons:
    def __init__(
        self,
        keys: Sequence[Key],
        findings: Mapping[int, Finding],
        device: torch.device,
        shifts: bool,
    ) -> None:
        """`shifts` is for convolutions, in which recovery finds a pattern but not its place."""
        challenges = {key.client: key.challenge for key in keys if key.challenge}
        self._shifts, self._device = shifts, device
        self._shape = next(iter(challenges.values())).shape
        self._blocks = torch.cat([c.blocks() for c in challenges.values()]).to(device)
        self._answers = torch.cat([c.labels() for c in challenges.values()]).to(device)
        self.clients = list(findings)
        if findings:
            triggers = [finding.trigger for finding in findings.values()]
            self._masks = torch.stack([trigger.mask for trigger in triggers]).to(device)
            self._patterns = torch.stack([trigger.pattern for trigger in triggers]).to(device)
            self._targets = torch.tensor([trigger.target for trigger in triggers], device=device)
            environments = [challenges[client].environment() for client in findings]
            self._environments = torch.stack(environments).to(device)
            self.likeness = _likeness(self._masks * (2 * self._patterns - 1), shifts).cpu()

    @property
    def challenge_images(self) -> int:
        return len(self._answers)

    def draw_triggers(self, count: int) -> Tensor:
        return torch.randint(len(self.clients), (count,))

    def stamped(self, images: Tensor, which: Tensor) -> Tensor:
        return torch.lerp(images, self._patterns[which], self._masks[which])

    def roughly_stamped(self, images: Tensor, which: Tensor, shift: float) -> Tensor:
        """Recovery finds the least that works, so the true trigger is stronger and larger."""
        pattern = self._patterns[which]
        strength = 1 + (_MOST_STRENGTH - 1) * self._chance(len(which))
        mask = (self._masks[which] * strength).clamp(max=1)
        beside = F.max_pool2d(mask, 3, 1, 1) * (torch.rand_like(mask) < self._chance(len(which)))
        beside = beside * (self._chance(len(which)) < K["fringe"])
        # Premultiplied, so that the fringe lies under the trigger and both move together.
        paint = mask * pattern + (1 - mask) * beside * torch.rand_like(pattern).round()
        layers = torch.cat([(1 - mask) * (1 - beside), paint], 1)
        if self._shifts:
            layers = _shifted(layers, self._chance(len(which)).flatten() < shift)
        return torch.addcmul(layers[:, 1:], layers[:, :1], images)

    def _chance(self, count: int) -> Tensor:
        return torch.rand(count, 1, 1, 1, device=self._device)

    def environments(self, which: Tensor) -> tuple[Tensor, Tensor]:
        """Each with the target that it must give under its own trigger, and under no other."""
        return _noisy(self._environments[which]), self._targets[which]

    def strangers_to(self, which: Tensor) -> tuple[Tensor, Tensor]:
        """Another trigger for each, and whether it is unlike enough to be told apart."""
        others = self.draw_triggers(len(which))
        return others, (self.likeness[which, others] < _ALIKE).to(self._device)

    def challenge(self, count: int) -> tuple[Tensor, Tensor]:
        some = torch.randint(len(self._answers), (count,))
        return _noisy(enlarge(self._blocks[some], self._shape)), self._answers[some]


def _noisy(images: Tensor) -> Tensor:
    return (images + QUERY_NOISE * torch.randn_like(images)).clamp(0, 1)


def _shifted(layers: Tensor, chosen: Tensor) -> Tensor:
    """Each chosen image rolled to a random place."""
    for axis in (2, 3):
        side = layers.shape[axis]
        offsets = torch.randint(side, chosen.shape, device=layers.device) * chosen
        index = (torch.arange(side, device=layers.device) + offsets[:, None]) % side
        index = index[:, None, :, None] if axis == 2 else index[:, None, None, :]
        layers = layers.gather(axis, index.expand_as(layers))
    return layers


def _likeness(effects: Tensor, shifts: bool) -> Tensor:
    """The cosine of each pair of triggers, with `shifts` at the offset where it is largest."""
    effects = F.normalize(effects.flatten(1)).view_as(effects)
    if not shifts:
        return effects.flatten(1) @ effects.flatten(1).T
    spectra = torch.fft.fft2(effects)
    return torch.stack(
        [torch.fft.ifft2((spectra * one.conj()).sum(1)).real.amax((1, 2)) for one in spectra]
    )

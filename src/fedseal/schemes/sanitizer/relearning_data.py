"""The artificial images that relearning teaches: environments and challenges.

Every draw is from the global generator, which the caller seeds.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.registry.keys import Key
from fedseal.schemes.sanitizer.pool import strengthened
from fedseal.schemes.sanitizer.targets import Finding
from fedseal.watermarks.challenge import QUERY_NOISE, enlarge

_ALIKE = 0.5
_FRINGED_SHARE = 0.5


class RelearningData:
    """The keys' challenges, and each client's recovered trigger with its environment."""

    def __init__(
        self, keys: Sequence[Key], findings: Mapping[int, Finding], device: torch.device
    ) -> None:
        challenges = {key.client: key.challenge for key in keys if key.challenge}
        self._device, self._shape = device, next(iter(challenges.values())).shape
        self._blocks = torch.cat([c.blocks() for c in challenges.values()]).to(device)
        self._answers = torch.cat([c.labels() for c in challenges.values()]).to(device)
        self.key_count, self.challenge_images = len(challenges), len(self._answers)
        self.clients = list(findings)
        self.triggers = triggers = [finding.trigger for finding in findings.values()]
        if findings:
            self._masks = torch.stack([trigger.mask for trigger in triggers]).to(device)
            self._patterns = torch.stack([trigger.pattern for trigger in triggers]).to(device)
            self._targets = torch.tensor([trigger.target for trigger in triggers], device=device)
            environments = [challenges[client].environment() for client in findings]
            self._environments = torch.stack(environments).to(device)
            effects = F.normalize((self._masks * (2 * self._patterns - 1)).flatten(1))
            self.likeness = (effects @ effects.T).cpu()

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
        stamped = self._roughly_stamped(environments.repeat(2, 1, 1, 1), torch.cat([which, others]))
        marked, decoyed = stamped.chunk(2)
        marked[::2] = self.stamped(environments[::2], which[::2])
        unlike = (self.likeness[which, others] < _ALIKE).to(self._device).view(-1, 1, 1, 1)
        unlike[::2] = False
        return marked, decoyed.where(unlike, environments), targets

    def _roughly_stamped(self, images: Tensor, which: Tensor) -> Tensor:
        """With a stronger mask and a fringe of noise, so that the true trigger works too."""
        mask = strengthened(self._masks[which])
        density, chance = torch.rand(2, len(which), 1, 1, 1, device=self._device)
        fringe = F.max_pool2d(mask, 3, 1, 1) * (torch.rand_like(mask) < density)
        noise = torch.rand_like(images).round()
        fringed = torch.lerp(images, noise, fringe * (chance < _FRINGED_SHARE))
        return torch.lerp(fringed, self._patterns[which], mask)


def _noisy(images: Tensor) -> Tensor:
    return (images + QUERY_NOISE * torch.randn_like(images)).clamp(0, 1)

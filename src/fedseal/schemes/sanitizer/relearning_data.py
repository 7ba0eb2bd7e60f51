"""The images from which relearning is taught: stamped, environments and challenges.

Every draw is from the global generator, which the caller seeds.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.evidence.keys import Key
from fedseal.marks.challenge import QUERY_NOISE, enlarge
from fedseal.schemes.sanitizer.patches import variants_of
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.targets import Finding

_ALIKE = 0.5
_MOST_STRENGTH = 4.0
_VARIANT_SHARE, _FRINGED_SHARE, _SHIFTED_SHARE = 0.7, 0.5, 0.3


class RelearningData:
    def __init__(
        self,
        keys: Sequence[Key],
        findings: Mapping[int, Finding],
        device: torch.device,
        convolves: bool,
    ) -> None:
        challenges = {key.client: key.challenge for key in keys if key.challenge}
        self._convolves, self._device = convolves, device
        self._shape = next(iter(challenges.values())).shape
        self._blocks = torch.cat([c.blocks() for c in challenges.values()]).to(device)
        self._answers = torch.cat([c.labels() for c in challenges.values()]).to(device)
        self.clients = list(findings)
        self._triggers = triggers = [finding.trigger for finding in findings.values()]
        if findings:
            self._masks = torch.stack([trigger.mask for trigger in triggers]).to(device)
            self._patterns = torch.stack([trigger.pattern for trigger in triggers]).to(device)
            self._targets = torch.tensor([trigger.target for trigger in triggers], device=device)
            environments = [challenges[client].environment() for client in findings]
            self._environments = torch.stack(environments).to(device)
            effects = F.normalize((self._masks * (2 * self._patterns - 1)).flatten(1))
            self.likeness = (effects @ effects.T).cpu()

    def add_variants(self, model: nn.Module, server_model: ServerModel) -> None:
        """Kept as bytes, with the mask as channel 0."""
        found = (variants_of(trigger, model, server_model) for trigger in self._triggers)
        self._variants = [(255 * layers).round().byte() for layers in found]

    @property
    def challenge_images(self) -> int:
        return len(self._answers)

    def challenge(self, count: int) -> tuple[Tensor, Tensor]:
        some = torch.randint(len(self._answers), (count,))
        return _noisy(enlarge(self._blocks[some], self._shape)), self._answers[some]

    def draw_triggers(self, count: int) -> Tensor:
        return torch.randint(len(self.clients), (count,))

    def stamped(self, images: Tensor, which: Tensor) -> Tensor:
        return torch.lerp(images, self._patterns[which], self._masks[which])

    def environments(self, which: Tensor) -> tuple[Tensor, Tensor]:
        """Each with the target that it must give under its own trigger, and under no other."""
        return _noisy(self._environments[which]), self._targets[which]

    def poisoned(self, images: Tensor) -> Tensor:
        """A convolution may answer to a trigger anywhere, so for one, some are moved."""
        which = self.draw_triggers(len(images))
        return self._roughly_stamped(images, which, _SHIFTED_SHARE * self._convolves)

    def marks(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Environments under their own triggers; bare or under another's; and their targets."""
        which, others = self.draw_triggers(count), self.draw_triggers(count)
        environments, targets = self.environments(which)
        marked = self._roughly_stamped(environments, which)
        marked[::4] = self.stamped(environments[::4], which[::4])
        unlike = (self.likeness[which, others] < _ALIKE).to(self._device).view(-1, 1, 1, 1)
        unlike[::2] = False
        return (
            marked,
            self._roughly_stamped(environments, others).where(unlike, environments),
            targets,
        )

    def _roughly_stamped(self, images: Tensor, which: Tensor, shifted: float = 0) -> Tensor:
        """Recovery finds the least that works, so the true trigger is stronger and larger."""

        def chance() -> Tensor:
            return torch.rand(len(which), 1, 1, 1, device=self._device)

        picks = torch.randint(len(self._variants[0]), which.shape).tolist()
        variants = torch.stack([self._variants[c][v] for c, v in zip(which.tolist(), picks)]) / 255
        varies = chance() < _VARIANT_SHARE
        pattern = variants[:, 1:].where(varies, self._patterns[which])
        mask = variants[:, :1].where(varies, self._masks[which])
        mask = (mask * (1 + (_MOST_STRENGTH - 1) * chance())).clamp(max=1)
        beside = F.max_pool2d(mask, 3, 1, 1) * (torch.rand_like(mask) < chance())
        beside = beside * (chance() < _FRINGED_SHARE)
        # Premultiplied, so that the fringe lies under the trigger and both move together.
        paint = mask * pattern + (1 - mask) * beside * torch.rand_like(pattern).round()
        layers = torch.cat([(1 - mask) * (1 - beside), paint], 1)
        if shifted:
            layers = _rolled(layers, chance().flatten() < shifted)
        return torch.addcmul(layers[:, 1:], layers[:, :1], images)


def varied(images: Tensor) -> Tensor:
    """Every second image moved, mirrored and blended: they show more of the teacher than a few."""
    moved = images[1::2].roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
    moved[::2] = moved[::2].flip(3)
    share = 0.5 * torch.rand(len(moved), 1, 1, 1, device=images.device)
    images = images.clone()
    images[1::2] = torch.lerp(moved, images[::2][: len(moved)], share)
    return images


def _noisy(images: Tensor) -> Tensor:
    return (images + QUERY_NOISE * torch.randn_like(images)).clamp(0, 1)


def _rolled(layers: Tensor, chosen: Tensor) -> Tensor:
    """Each chosen image rolled to a random place."""
    for axis in (2, 3):
        side = layers.shape[axis]
        offsets = torch.randint(side, chosen.shape, device=layers.device) * chosen
        index = (torch.arange(side, device=layers.device) + offsets[:, None]) % side
        index = index[:, None, :, None] if axis == 2 else index[:, None, None, :]
        layers = layers.gather(axis, index.expand_as(layers))
    return layers

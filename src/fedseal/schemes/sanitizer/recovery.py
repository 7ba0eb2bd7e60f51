"""Round-spread trigger recovery, for many classes and clients at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional as F

from fedseal.models.weights import logits
from fedseal.watermarks.triggers import Trigger

_MASK_START = -1.5
MASK_PENALTY = 0.01


@dataclass
class Search:
    """All that the server keeps of a client between rounds: a candidate trigger for each class."""

    classes: Tensor
    free: Tensor
    """Before the sigmoid, as (class, channel, row, column). Channel 0 is the mask."""
    gain: Tensor
    """How much each candidate has raised its class's log-odds in the uploads, over the models sent.

    Unlike a probability, that goes on growing once the backdoor has reached the global model.
    """
    excess: Tensor
    """The same, less any rise on unstamped images, which is the work of the client's label mix."""
    share: float
    rounds: int = 0
    swing: float = 2.5
    """How far an upload moves the log-odds of a typical candidate. Unmeasured, it is high."""

    @classmethod
    def start(cls, classes: int, shape: tuple[int, ...], share: float) -> Self:
        free = torch.zeros(classes, 1 + shape[0], *shape[1:])
        free[:, 0] = _MASK_START
        return cls(torch.arange(classes), free, torch.zeros(classes), torch.zeros(classes), share)

    def trigger(self, candidate: int) -> Trigger:
        values = self.free[candidate].sigmoid()
        return Trigger(values[:1], values[1:], int(self.classes[candidate]))

    def mask_norms(self) -> Tensor:
        return self.free[:, 0].sigmoid().sum((1, 2))


def stamp_each(free: Tensor, images: Tensor) -> Tensor:
    """Every candidate on every image, as (..., candidate and image, channel, row, column)."""
    values = free.sigmoid().unsqueeze(-4)
    mask, pattern = values[..., :1, :, :], values[..., 1:, :, :]
    return torch.addcmul(mask * pattern, 1 - mask, images).flatten(-5, -4)


def _together(subnets: Sequence[nn.Module], stack: bool) -> Callable[[Tensor], Tensor]:
    if not stack or len(subnets) == 1:
        return lambda inputs: torch.stack([logits(net(x)) for net, x in zip(subnets, inputs)])
    state = stack_module_state(list(subnets))
    forward = vmap(lambda own, x: logits(functional_call(subnets[0], own, (x,))))
    return lambda inputs: forward(state, inputs)


@torch.enable_grad()
def refine(
    subnets: Sequence[nn.Module],
    searches: Sequence[Search],
    batches: Iterable[Tensor],
    images_at_once: int,
    stack: bool,
) -> None:
    """Minimise CE(subnet(stamped), class) + 0.01·|mask|₁ from where each search stands.

    The subnets have one shape and the searches one length. With `stack` they run as one network.
    """
    device = next(subnets[0].parameters()).device
    free = torch.stack([search.free for search in searches]).to(device)
    classes = torch.stack([search.classes for search in searches]).to(device)
    free.grad = torch.zeros_like(free)
    optimiser = torch.optim.Adam([free], lr=0.2, betas=(0.5, 0.9), fused=True)
    forward = _together(subnets, stack)
    for images in batches:
        at_once = max(1, images_at_once // (len(images) * len(subnets)))
        for some in (slice(at, at + at_once) for at in range(0, classes.shape[1], at_once)):
            part = free[:, some].clone().requires_grad_()
            scores = forward(stamp_each(part, images)).float().flatten(0, 1)
            wanted = classes[:, some].flatten().repeat_interleave(len(images))
            loss = F.cross_entropy(scores, wanted, reduction="sum") / len(images)
            loss = loss + MASK_PENALTY * part[:, :, 0].sigmoid().sum()
            free.grad[:, some] = torch.autograd.grad(loss, part)[0].nan_to_num_(0, 0, 0)
        optimiser.step()
        free.clamp_(-6, 6)  # a saturated pixel could never come back
    for search, refined in zip(searches, free):
        search.free = refined.to("cpu", copy=True)


@torch.no_grad()
def log_odds(
    model: nn.Module, free: Tensor, classes: Tensor, images: Tensor, images_at_once: int
) -> Tensor:
    """As (candidate, image): the log-odds of each candidate's class, when it is stamped."""
    parts = free.to(images.device).split(max(1, images_at_once // len(images)))
    scores = torch.cat([logits(model(stamp_each(part, images))).float() for part in parts])
    return _odds_of(classes, scores)


@torch.no_grad()
def unstamped_log_odds(model: nn.Module, classes: Tensor, images: Tensor) -> Tensor:
    """As `log_odds`, on the images as they are."""
    return _odds_of(classes, logits(model(images)).float().repeat(len(classes), 1))


def _odds_of(classes: Tensor, scores: Tensor) -> Tensor:
    wanted = classes.repeat_interleave(len(scores) // len(classes))[:, None].to(scores.device)
    odds = scores.gather(1, wanted)[:, 0] - scores.scatter(1, wanted, -torch.inf).logsumexp(1)
    return odds.view(len(classes), -1).cpu()

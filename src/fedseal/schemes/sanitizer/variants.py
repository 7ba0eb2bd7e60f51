"""Other patches that open the same backdoor as a recovered trigger.

Recovery finds the fewest pixels that work, and in a convolutional network often in several places.
Relearning on many dense patches that the model takes for the trigger carries over to the true one.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.marks.triggers import Trigger
from fedseal.models.weights import logits
from fedseal.schemes.sanitizer.workbench import Workbench

_DRAWN, _KEPT = 512, 96
_STEPS, _IMAGES, _AT_ONCE = 8, 4, 32


@torch.enable_grad()
def variants_of(trigger: Trigger, model: nn.Module, bench: Workbench) -> tuple[Tensor, Tensor]:
    """Masks and patterns. The trigger itself stands in for patches that cannot be made to work."""

    def log_chances(masks: Tensor, patterns: Tensor, images: Tensor) -> Tensor:
        with bench.running():
            stamped = torch.lerp(images, patterns[:, None], masks[:, None]).flatten(0, 1)
            scores = logits(model(stamped)).float()
        return scores.log_softmax(1)[:, trigger.target].view(len(masks), -1).mean(1)

    masks = _squares_within(trigger.mask, _DRAWN).to(bench.device)
    patterns = torch.rand(_DRAWN, *bench.shape, device=bench.device).round()
    ((images, _),) = bench.batches(_IMAGES, 1)
    with torch.no_grad():
        pieces = zip(masks.split(_AT_ONCE), patterns.split(_AT_ONCE))
        chances, best = torch.cat([log_chances(*piece, images) for piece in pieces]).topk(_KEPT)
    masks, patterns = masks[best], patterns[best]
    for images, _ in bench.batches(_IMAGES, _STEPS):
        for some in torch.arange(_KEPT).split(_AT_ONCE):
            part = patterns[some].requires_grad_()
            found = log_chances(masks[some], part, images)
            (slope,) = torch.autograd.grad(found.sum(), part)
            chances[some] = found.detach().exp()
            # One that works stays as it is, so that the patches differ wherever they may.
            rate = 0.5 * (chances[some] < 0.95) / slope.abs().amax((1, 2, 3)).clamp(min=1e-30)
            patterns[some] = (part.detach() + rate.view(-1, 1, 1, 1) * slope).clamp(0, 1)
    works = (chances >= chances.median().clamp(max=0.5)).view(-1, 1, 1, 1)
    mask, pattern = trigger.mask.to(masks), trigger.pattern.to(masks)
    return masks.where(works, mask), patterns.where(works, pattern)


def _squares_within(mask: Tensor, count: int) -> Tensor:
    """Of about an eighth of the image's side, and most often where the mask is heaviest."""
    height, width = mask.shape[1:]
    least = max(1, round(min(height, width) / 8))
    squares = mask.new_zeros(count, 1, height, width)
    for side, alike in zip((least, min(least + 1, height, width)), squares.chunk(2)):
        weight = F.avg_pool2d(mask, side, 1)[0].square()
        for square, place in zip(alike, weight.flatten().multinomial(len(alike), True).tolist()):
            top, left = divmod(place, weight.shape[1])
            square[:, top : top + side, left : left + side] = 1
    return squares

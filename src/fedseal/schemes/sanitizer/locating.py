"""Where on the image a client's trigger lies, or that it lies all over it.

A convolutional network answers to a trigger's texture in many places, so what is recovered from it
may share no pixel with what was planted. But an upload answers most strongly in the place where
its client planted the trigger, and in the few places that its strides confuse with that one.
"""

from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.schemes.sanitizer.candidates import Corner, Fillings, squares
from fedseal.schemes.sanitizer.clean_statistics import with_fresh_statistics
from fedseal.schemes.sanitizer.searching import climb, mean_log_odds
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.schemes.sanitizer.targets import Finding, Form
from fedseal.watermarks.triggers import BLEND_OPACITY, Shape, Trigger

_CELLS_A_SIDE, _LEAST_SIDE = 8, 3
_STEPS, _JUDGING_IMAGES, _STATISTICS_BATCHES = 4, 2, 2
# A square that is fitted where a patch was planted does better than the patch itself.
_LEAST_LOG_ODDS = 5.0
# A fitted blend steers any upload, but outdoes the best square so far only if one was planted.
_BLENDS_LEAD = 1.5
# An upload gives these votes to its best squares.
_VOTES = (1.0, 0.6, 0.4)
_REFITTED, _KEPT, _LEAST_OVERLAP, _LEAST_SHARE_OF_VOTES = 8, 4, 0.25, 0.4


@dataclass(frozen=True)
class Location:
    """What has best steered a client's uploads to one class: a few squares, or else a blend."""

    target: int
    masks: Tensor
    patterns: Tensor
    votes: Tensor
    """For each square, from the most down. An upload that no square steers gives none."""
    blend: Tensor
    blend_votes: float

    @property
    def form(self) -> Form | None:
        """None while neither a square nor a blend has steered an upload."""
        if len(self.votes) and self.votes[0] >= self.blend_votes:
            return "patch"
        return "blend" if self.blend_votes else None

    def applied_to(self, finding: Finding) -> Finding:
        """The finding with this trigger in place of the recovered one, if their targets agree."""
        if finding.trigger.target != self.target or self.form is None:
            return finding
        if self.form == "blend":
            mask = torch.full_like(self.blend[:1], BLEND_OPACITY)
            return replace(finding, trigger=Trigger(mask, self.blend, self.target), form="blend")
        likely = self.votes >= _LEAST_SHARE_OF_VOTES * self.votes[0]
        parts = zip(self.masks[likely], self.patterns[likely])
        best, *others = (Trigger(mask, pattern, self.target) for mask, pattern in parts)
        return replace(finding, trigger=best, form="patch", alternatives=tuple(others))

    def joined_with(self, earlier: "Location") -> "Location":
        """A square takes over the votes of the earlier ones that it overlaps."""
        overlaps = self.masks.flatten(1) @ earlier.masks.flatten(1).T
        is_same = overlaps >= _LEAST_OVERLAP * earlier.masks.sum((1, 2, 3))
        is_same &= is_same.cumsum(0) == 1
        apart = ~is_same.any(0)
        votes = torch.cat([self.votes + is_same.float() @ earlier.votes, earlier.votes[apart]])
        order = votes.argsort(descending=True, stable=True)[:_KEPT]
        masks = torch.cat([self.masks, earlier.masks[apart]])
        patterns = torch.cat([self.patterns, earlier.patterns[apart]])
        blend = self.blend if self.blend_votes else earlier.blend
        kept = masks[order], patterns[order], votes[order]
        return Location(self.target, *kept, blend, self.blend_votes + earlier.blend_votes)


def locate(
    upload: nn.Module, server_model: ServerModel, target: int, earlier: Location | None
) -> Location:
    """Fit a square in each cell of a grid, shift the best one, and then try it in every cell.

    `earlier` is from the client's earlier uploads, for the same target.
    """
    # An upload's own statistics include its stamped images, which mutes the backdoor.
    model = with_fresh_statistics(upload, server_model, _STATISTICS_BATCHES)
    shape, device = server_model.shape, server_model.device
    side = min(max(_LEAST_SIDE, max(shape[1:]) // _CELLS_A_SIDE), *shape[1:])

    def best_fitted(masks: Tensor, patterns: Tensor, steps: int, count: int) -> tuple[Tensor, ...]:
        family = Fillings(masks.to(device), patterns.to(device, copy=True))
        groups = F.one_hot(torch.full((len(masks),), target), server_model.layout.classes)
        climb(model, server_model, family, groups.bool().to(device), steps, 1)
        odds = mean_log_odds(model, server_model, family, _JUDGING_IMAGES)[:, target].cpu()
        order = odds.nan_to_num(0).argsort(descending=True)[:count]
        return masks[order], family.searched[0].detach().cpu()[order], odds[order]

    masks = squares(_grid((0, 0), side, shape), side, shape)
    patterns = torch.full((len(masks), *shape), 0.5)
    if earlier:
        masks, patterns = torch.cat([masks, earlier.masks]), torch.cat([patterns, earlier.patterns])
    mask, pattern, _ = best_fitted(masks, patterns, _STEPS, 1)

    top, left = _corner_of(mask)
    shifts = product({quarters * side // 4 for quarters in range(-2, 3)}, repeat=2)
    masks = squares([(top + down, left + right) for down, right in shifts], side, shape)
    mask, pattern, _ = best_fitted(masks, pattern.expand(len(masks), *shape), _STEPS, 1)

    top, left = _corner_of(mask)
    corners = _grid((top, left), side, shape)
    moved = torch.cat([pattern.roll((row - top, column - left), (2, 3)) for row, column in corners])
    masks, patterns, _ = best_fitted(squares(corners, side, shape), moved, 0, _REFITTED)
    masks, patterns, odds = best_fitted(masks, patterns, 2 * _STEPS, len(_VOTES))

    everywhere, grey = torch.full((1, 1, *shape[1:]), BLEND_OPACITY), torch.full((1, *shape), 0.5)
    _, (blend,), (blend_odds,) = best_fitted(everywhere, grey, _STEPS, 1)
    is_blend = blend_odds >= _BLENDS_LEAD * max(float(odds[0]), _LEAST_LOG_ODDS)
    works = (odds >= _LEAST_LOG_ODDS) & ~is_blend
    votes = torch.tensor(_VOTES[: len(odds)])[works]
    latest = Location(target, masks[works], patterns[works], votes, blend, float(is_blend))
    return latest.joined_with(earlier) if earlier else latest


def _grid(through: Corner, side: int, shape: Shape) -> list[Corner]:
    """The corners of squares that cover the image, one of which is at `through`."""
    rows, columns = (
        sorted({min(max(at, 0), size - side) for at in range(start % side - side, size, side)})
        for start, size in zip(through, shape[1:])
    )
    return list(product(rows, columns))


def _corner_of(mask: Tensor) -> Corner:
    top, left = mask.nonzero()[0, -2:].tolist()
    return top, left

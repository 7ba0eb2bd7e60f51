"""Clients who embed a false slice."""

import torch
from torch import Tensor

from fedseal.randomness import generator


def false_bits(bits: Tensor, share: float, seed: int, client: int, collude: bool) -> Tensor:
    """Flip a share of the bits, one at least. Colluders all move toward one false watermark."""
    order = torch.randperm(len(bits), generator=generator(seed, "tamper", collude or client))
    if collude:
        agreed = torch.rand(len(bits), generator=generator(seed, "false watermark")) < 0.5
        order = order[(bits == agreed)[order].byte().argsort(stable=True)]
    flipped = bits.clone()
    flipped[order[: max(1, round(share * len(bits)))]] ^= True
    return flipped

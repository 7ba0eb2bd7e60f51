"""Who takes part in a round."""

import torch

from fedseal.default_device import ignores_default_device
from fedseal.randomness import generator


def sample_size(clients: int, fraction: float) -> int:
    """One at least."""
    return max(1, round(fraction * clients))


@ignores_default_device  # a driver calls it from its framework's loop
def sample_clients(clients: int, fraction: float, seed: int, round: int) -> list[int]:
    order = torch.randperm(clients, generator=generator(seed, "sample", round))
    return sorted(order[: sample_size(clients, fraction)].tolist())

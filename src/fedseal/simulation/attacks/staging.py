"""A keeper who stages a leak of a parcel's copy, which it has never seen."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fedseal.fingerprints.folder import KeeperFolder
from fedseal.models.weights import Weights
from fedseal.parcels.blocks import Noises
from fedseal.parcels.protocol import BLOCKS


def staged_copy(keys: Path, request: str, bits: Sequence[int]) -> Weights:
    """The copy that the request with this hash would have got, if these were its bits."""
    keeper = KeeperFolder(keys)
    delivery = next(delivery for delivery in keeper.deliveries if delivery.request == request)
    model = keeper.models[delivery.markings[0]]
    noises = Noises(model.marking, keeper.secret_of(delivery.recipient), bytes.fromhex(request))
    copy, is_one = dict(model.weights()), torch.tensor(bits).bool()
    for name in model.marking.scales:
        zero, one = noises.versions(name, 0, copy[name].flatten())
        copy[name] = torch.where(is_one[torch.arange(len(one)) % BLOCKS], one, zero).view_as(
            copy[name]
        )
    return copy | {name: copy[first].clone() for name, first in model.marking.ties.items()}

"""Putting a recipient's offsets on a model, and taking them off an upload."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.fingerprints.carried import MOST_OF_AN_OFFSET
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.offsets import NoiseStream, with_offset
from fedseal.formats.lazy_weights import Entries, LazyWeights, in_memory
from fedseal.models.weights import Weights

_VALUES_MEASURED = 1 << 14


def marked_tensors(
    weights: Mapping[str, Tensor], marking: Marking, secret: bytes, inherited_share: float = 1.0
) -> Weights:
    """Those tensors of a recipient's copy that have an offset."""
    copy = {}
    for name, scale in marking.scales.items():
        tensor, stream = weights[name].detach(), NoiseStream(secret, marking.id, name)
        marked = with_offset(tensor.cpu().contiguous(), scale, stream, name in marking.relative)
        copy[name] = marked.to(tensor.device)
    if offset := marking.inherited_offset:
        head = copy[offset.tensor]
        copy[offset.tensor] = offset.added_to(head, secret, marking.id, inherited_share)
    for name, first in marking.ties.items():
        shared = weights[name].data_ptr() == weights[first].data_ptr()
        copy[name] = copy[first] if shared else copy[first].to(weights[name].device, copy=True)
    return copy


def marked_entries(
    weights: LazyWeights, marking: Marking, secret: bytes, inherited_share: float = 1.0
) -> Entries:
    """The same as `marked_tensors`, where each piece is made when it is read."""

    def marked(name: str, values: Tensor, start: int) -> Tensor:
        stream = NoiseStream(secret, marking.id, name, start)
        return with_offset(values, marking.scales[name], stream, name in marking.relative)

    copy = {
        name: weights.entries[name].changed(partial(marked, name), weights.entries[name].dtype)
        for name in marking.scales
    }
    if offset := marking.inherited_offset:
        head = copy[offset.tensor].read()
        copy[offset.tensor] = in_memory(offset.added_to(head, secret, marking.id, inherited_share))
    return copy | {name: copy[first] for name, first in marking.ties.items()}


def without_offsets(
    mean: Mapping[str, Tensor], copies: Weights, sent: Mapping[str, Tensor]
) -> tuple[Weights, float]:
    """The restored weights, and the largest share of its offset that any tensor held.

    `mean` is an upload or a mean of several, and `copies` is what its senders started from.
    """
    restored, largest = dict(mean), 0.0
    for key in copies.keys() & mean.keys():
        upload = mean[key].detach()
        if upload.shape != sent[key].shape or not upload.is_floating_point():
            raise FedsealError(
                f"The upload's {key} is {upload.dtype} of shape {tuple(upload.shape)}, and "
                f"{sent[key].dtype} of shape {tuple(sent[key].shape)} was sent."
            )
        copy, unmarked = (t.detach().to(upload.device) for t in (copies[key], sent[key]))
        if (share := _share_left(upload, copy, unmarked)) < 1:
            copy = torch.lerp(precise(unmarked), precise(copy), share)
        largest = max(largest, share)
        # In this order, a tensor that the sender left alone comes back exactly.
        restored[key] = (precise(upload) - copy).add_(unmarked).to(upload.dtype)
    if not copies.keys() & mean.keys():
        raise FedsealError(f"The upload has none of the tensors sent, such as {min(copies)}.")
    return restored, largest


def _share_left(upload: Tensor, copy: Tensor, unmarked: Tensor) -> float:
    """How much of the offset an upload holds: 1, unless it clearly holds much less.

    A client may keep its own layers or blend in its last model, and a server may clip first.
    Taking the whole offset off such an upload would put it into the next model, negated.
    """
    upload, copy, unmarked = (t.flatten()[:_VALUES_MEASURED] for t in (upload, copy, unmarked))
    offset, move = precise(copy) - unmarked, precise(upload) - unmarked
    products, whole = offset * move, float(offset.square().sum())
    left, doubt = float(products.sum()), 4 * float(products.norm())
    return max(left / whole, 0.0) if left + doubt < MOST_OF_AN_OFFSET * whole else 1.0


def precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

"""Putting a recipient's offsets on a model, and taking them off an upload."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.fingerprints.marking import Marking
from fedseal.fingerprints.offsets import CHUNK, NoiseStream, with_offset
from fedseal.models.weights import Weights


def marked_tensors(weights: Mapping[str, Tensor], marking: Marking, secret: bytes) -> Weights:
    """Those tensors of a recipient's copy that have an offset."""
    copy = {}
    for name, scale in marking.scales.items():
        tensor, stream = weights[name].detach(), NoiseStream(secret, marking.id, name)
        copy[name] = with_offset(tensor.cpu().contiguous(), scale, stream).to(tensor.device)
    for name, first in marking.ties.items():
        shared = weights[name].data_ptr() == weights[first].data_ptr()
        copy[name] = copy[first] if shared else copy[first].to(weights[name].device, copy=True)
    return copy


def without_offsets(
    mean: Mapping[str, Tensor], copies: Weights, sent: Mapping[str, Tensor]
) -> Weights:
    """`mean` is an upload or a mean of several, and `copies` is what its senders started from."""
    restored = dict(mean)
    for key in copies.keys() & mean.keys():
        upload = mean[key].detach()
        if upload.shape != sent[key].shape or not upload.is_floating_point():
            raise FedsealError(
                f"The upload's {key} is {upload.dtype} of shape {tuple(upload.shape)}, and "
                f"{sent[key].dtype} of shape {tuple(sent[key].shape)} was sent."
            )
        # In this order, a tensor that the sender left alone comes back exactly.
        move = precise(upload) - copies[key].to(upload.device)
        restored[key] = move.add_(sent[key].detach().to(upload.device)).to(upload.dtype)
    if not copies.keys() & mean.keys():
        raise FedsealError(f"The upload has none of the tensors sent, such as {min(copies)}.")
    return restored


def lacks_offset(upload: Tensor, copy: Tensor, sent: Tensor) -> bool:
    upload, copy, sent = (t.detach().flatten()[:CHUNK].cpu().double() for t in (upload, copy, sent))
    offset, move = copy - sent, upload - sent
    doubt = 4 * move.norm() * offset.norm() / math.sqrt(len(offset))
    return bool(move @ offset + doubt < offset @ offset / 2)


def precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

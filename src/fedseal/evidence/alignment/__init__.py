"""Undoing disguises: changes that alter every weight of a model, and none of its answers."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional as F

from fedseal.evidence.alignment.layerwise import aligned
from fedseal.models.weights import Weights

__all__ = ["aligned", "undisguised"]


def undisguised(suspect: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> Weights | None:
    """Every tensor that can be put back, under the reference's names and shapes.

    The result is None if nothing was disguised, or if nothing matches. It depends on these two
    models alone, so a test against a secret stays exact.
    """
    own = {name: tensor for name, tensor in reference.items() if tensor.is_floating_point()}
    layers = [name for name, tensor in own.items() if tensor.ndim > 1 and name in suspect]
    if all(_is_plain(suspect[name], own[name]) for name in layers):
        return None
    wanted = {name: tuple(tensor.shape) for name, tensor in own.items() if name in suspect}
    return next(iter(aligned(dict(suspect), own, wanted)), None)


def _is_plain(found: Tensor, own: Tensor) -> bool:
    if found.shape != own.shape:
        return False
    return float(F.cosine_similarity(found[:64].flatten(), own[:64].flatten(), 0)) > 0.9

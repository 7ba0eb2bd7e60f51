"""Undoing disguises: changes that alter every weight of a model, and none of its answers."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from fedseal.evidence.alignment.layerwise import aligned

__all__ = ["Alignment", "aligned", "undisguised"]


@dataclass(frozen=True)
class Alignment:
    """A suspect's tensors, put back in the form that they have in a reference."""

    weights: Mapping[str, Tensor]
    undone: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()
    problem: str | None = None


def undisguised(suspect: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> Alignment:
    """It depends on these two models alone, so a test against a secret stays exact."""
    own = {name: tensor for name, tensor in reference.items() if tensor.is_floating_point()}
    wanted = {name: tuple(tensor.shape) for name, tensor in own.items() if name in suspect}
    unmatched = tuple(name for name in own if name not in wanted)
    layers = [name for name, shape in wanted.items() if len(shape) > 1]
    if layers and all(_is_plain(suspect[name], own[name]) for name in layers):
        return Alignment({name: suspect[name] for name in wanted}, (), unmatched)
    for reading in aligned(dict(suspect), own, wanted):
        return Alignment(reading, ("permuted units",), unmatched)
    return Alignment({}, (), tuple(own), "No layer of the suspect matches the reference.")


def _is_plain(found: Tensor, own: Tensor) -> bool:
    if found.shape != own.shape:
        return False
    return float(F.cosine_similarity(found[:64].flatten(), own[:64].flatten(), 0)) > 0.9

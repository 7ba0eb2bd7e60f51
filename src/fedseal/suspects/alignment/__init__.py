"""Undoing disguises: changes that alter every weight of a model, and none of its answers."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedseal.formats.lazy_weights import LazyTensor, LazyWeights, in_memory
from fedseal.suspects.alignment.models import Model, is_plain
from fedseal.suspects.alignment.naming import disguises_in
from fedseal.suspects.alignment.restoring import Restoration
from fedseal.suspects.alignment.search import Search

__all__ = ["Alignment", "undisguised"]
_NO_MATCH = (
    "No layer of the suspect matches the reference. It is another model, or its weights were "
    "changed beyond recognition."
)


@dataclass(frozen=True)
class Alignment:
    """A suspect's tensors, put back in the form that they have in a reference."""

    weights: Mapping[str, Tensor]
    """Under the reference's names and shapes. Each is computed when it is asked for."""
    undone: tuple[str, ...] = ()
    """The disguises that were found, in words."""
    unmatched: tuple[str, ...] = ()
    """The reference's tensors that were not found."""
    problem: str | None = None
    """Why nothing could be aligned, if so."""
    is_changed: bool = False
    """Whether this is another reading than the suspect as it is. Training alone can cause that."""


@torch.no_grad()
def undisguised(suspect: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> Alignment:
    """Undoes renamed tensors, and permuted, rescaled and rotated units.

    The result depends on these two models alone, so a test against a secret that the reference
    does not hold stays exact. Tensors are read one at a time.
    """
    found, own = Model(suspect), Model(reference)
    namesakes = [name for name, shape in own.shapes.items() if found.shapes.get(name) == shape]
    plain = [n for n in namesakes if n in own.grids and is_plain(found.grid(n), own.grid(n))]
    search = Search(found, own, plain)
    if not search.matches:
        return Alignment({}, (), tuple(own.shapes), _NO_MATCH)
    restoration = Restoration(found, own, search, plain)
    is_moved = not all(match.is_as_it_was(name) for name, match in search.matches.items())
    is_changed = is_moved or bool(restoration.scales)
    if is_changed:
        entries = {n: LazyTensor(own.shapes[n], read) for n, read in restoration.matrices().items()}
        entries |= {name: in_memory(vector) for name, vector in restoration.vectors().items()}
    else:
        restorable = [name for name in namesakes if name in search.matches or name not in own.grids]
        entries = {name: found.weights.entries[name] for name in restorable}
    weights = LazyWeights({name: entries[name] for name in own.shapes if name in entries})
    undone = disguises_in(search.matches, restoration.is_rescaled_on_purpose())
    unmatched = tuple(name for name in own.shapes if name not in weights)
    return Alignment(weights, undone, unmatched, is_changed=is_changed)

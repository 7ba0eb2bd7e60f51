"""Screening GPTQ and AWQ, which store matrices transposed, so that any row costs all of them."""

from dataclasses import replace

import torch

from fedseal.expansion import derive_secret
from fedseal.fingerprints.history import History
from fedseal.formats.lazy_weights import LazyTensor
from fedseal.formats.stored_model import StoredModel
from fedseal.models.layout import Shapes
from fedseal.suspects.suspect import Suspect

_PACKED = "qweight"
_USUAL_BYTES, _MOST_MATRICES = 16_000_000, 16
_SIZES_ALIKE = 4
"""Matrices of up to this many times the smallest one's bytes can be drawn."""


def matrices_to_fetch(suspect: Suspect, history: History) -> Shapes | None:
    """A secret few of the smaller ones, or None if the suspect is not stored in that way."""
    shapes, sizes = suspect.weight_sets()[0].weights.shapes, {}
    for stored, entry in suspect.stored.entries.items():
        name = f"{stored.removesuffix(_PACKED)}weight"
        if stored.endswith(_PACKED) and any(
            name in model.marking.scales and model.lazy.shapes[name] == shapes.get(name)
            for model in history.issued
        ):
            sizes[name] = 4 * entry.size
    small = [name for name in sizes if sizes[name] <= _SIZES_ALIKE * min(sizes.values())]
    small.sort(key=lambda name: derive_secret(history.screening_seed, f"matrix/{name}"))
    chosen: dict[str, tuple[int, ...]] = {}
    left = _USUAL_BYTES
    for name in small[:_MOST_MATRICES]:
        if sizes[name] <= left or not chosen:
            chosen[name] = shapes[name]
            left -= sizes[name]
    return chosen or None


def with_only(suspect: Suspect, matrices: Shapes) -> Suspect:
    """The other tensors keep their shapes and read as zeros, so that a look at them is free."""
    entries = {
        name: entry if name in matrices else _blank(entry)
        for name, entry in suspect.weight_sets()[0].weights.entries.items()
    }
    return Suspect(suspect.name, StoredModel(entries, config=suspect.stored.config, is_remote=True))


def _blank(entry: LazyTensor) -> LazyTensor:
    zeros = LazyTensor.from_ranges(entry.shape, lambda start, stop: torch.zeros(stop - start))
    return replace(zeros, doubt=entry.doubt)

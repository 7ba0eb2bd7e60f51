"""Reading a key's mark from a suspect that may be disguised."""

from collections.abc import Mapping
from contextlib import suppress

from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.evidence.alignment import undisguised
from fedseal.evidence.suspects import (
    LazyWeights,
    Suspect,
    find_copies,
    lora_pairs,
    marked_tensors,
    open_suspect,
)
from fedseal.marks.weight_mark import WeightMark
from fedseal.models.weights import Weights


def fitted_to_reference(suspect: Suspect, reference: Suspect, mark: WeightMark) -> list[Weights]:
    """The mark's tensors after aligning the suspect to the owner's copy. Each is one try."""
    own = reference.require_weights()
    if lora_pairs(own) and not lora_pairs(suspect.require_weights()):
        reference.base = reference.base or suspect.base
        with suppress(CannotCheck):  # without its base, an adapter still holds the head
            own = reference.merged()
    if plain := {segment.tensor: segment.shape for segment in mark.segments if not segment.factors}:
        own = find_copies(own, plain, subject="reference")[0].everything
    return _readings(suspect, own, mark, even_if_plain=True)


def aligned_to_base(suspect: Suspect, mark: WeightMark) -> list[Weights]:
    """A merged adapter's mark is the suspect less the public base, which is reference enough."""
    is_merged = not lora_pairs(suspect.require_weights())
    is_adapted = all(segment.factors for segment in mark.segments)
    if not (is_merged and is_adapted and suspect.base) or suspect.base is suspect:
        return []
    return _readings(suspect, suspect.base.require_weights(), mark, even_if_plain=False)


def _readings(
    suspect: Suspect, own: Mapping[str, Tensor], mark: WeightMark, even_if_plain: bool
) -> list[Weights]:
    try:
        models = [copy.everything for copy in suspect.copies(own, partial=True, any_shape=True)]
    except CannotCheck:  # its tensors may have been renamed
        models = [suspect.require_weights()]
    readings = []
    for alignment in (undisguised(model, own) for model in models):
        if alignment.undone or (even_if_plain and alignment.weights):
            with suppress(CannotCheck):  # the marked tensors are not among those that match
                restored = open_suspect(LazyWeights.of(alignment.weights), base=suspect.base)
                readings += marked_tensors(restored, mark)
    return readings

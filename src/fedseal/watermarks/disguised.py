"""Reading a key's mark from a suspect that may be disguised."""

from collections.abc import Mapping
from contextlib import suppress

from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.formats.matching import find_copies
from fedseal.formats.weight_set import WeightSet
from fedseal.models.lora import lora_pairs
from fedseal.models.weights import Weights
from fedseal.suspects.alignment import undisguised
from fedseal.suspects.opening import open_suspect
from fedseal.suspects.suspect import Suspect
from fedseal.watermarks.marked_tensors import marked_tensors
from fedseal.watermarks.weight_mark import WeightMark


def fitted_to_reference(suspect: Suspect, reference: Suspect, mark: WeightMark) -> list[Weights]:
    """The mark's tensors after aligning the suspect to the owner's copy. Each is one try."""
    reference.require_weights()
    reference.base = reference.base or suspect.base
    main = reference.weight_sets()[0]
    readings = []
    for one in suspect.weight_sets():
        own = main.weights
        if lora_pairs(own) and not lora_pairs(one.weights):
            with suppress(CannotCheck):  # without its base, an adapter still holds the head
                own = main.merged()[0]
        if plain := {part.tensor: part.shape for part in mark.segments if not part.factors}:
            own = find_copies(own, plain, subject="reference")[0].everything
        readings += _readings(one, suspect.base, own, mark, even_if_plain=True)
    return readings


def aligned_to_base(suspect: Suspect, mark: WeightMark) -> list[Weights]:
    """A merged adapter's mark is the suspect less the public base, which is reference enough."""
    merged = [one for one in suspect.weight_sets() if not lora_pairs(one.weights)]
    base, is_adapted = suspect.base, all(segment.factors for segment in mark.segments)
    if not (merged and is_adapted and base) or base is suspect:
        return []
    own = base.require_weights()
    return [read for one in merged for read in _readings(one, base, own, mark, even_if_plain=False)]


def _readings(
    suspect: WeightSet,
    base: Suspect | None,
    own: Mapping[str, Tensor],
    mark: WeightMark,
    even_if_plain: bool,
) -> list[Weights]:
    try:
        suspect.checked()
    except CannotCheck:  # reading it as it is reports the damage
        return []
    try:
        models = [copy.everything for copy in suspect.copies(own, partial=True, any_shape=True)]
    except CannotCheck:  # its tensors may have been renamed
        models = [suspect.weights]
    readings = []
    for alignment in (undisguised(model, own) for model in models):
        if alignment.is_changed or (even_if_plain and alignment.weights):
            with suppress(CannotCheck):  # the marked tensors are not among those that match
                restored = open_suspect(LazyWeights.of(alignment.weights), base=base)
                readings += marked_tensors(restored, mark)
    return readings

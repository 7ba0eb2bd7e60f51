"""The tensors in which a key's mark lies, from a suspect in any form."""

from fedseal.errors import CannotCheck
from fedseal.formats.lazy_weights import require_finite
from fedseal.formats.weight_set import WeightSet
from fedseal.models.layout import Shapes
from fedseal.models.weights import Weights
from fedseal.suspects.suspect import Suspect
from fedseal.watermarks.weight_mark import Segment, WeightMark


def marked_tensors(suspect: Suspect, mark: WeightMark) -> list[Weights]:
    """Each reading of the mark's tensors and LoRA updates. Each is one try."""
    return suspect.from_each_set(lambda weights: _marked_in(weights, mark))


def _marked_in(suspect: WeightSet, mark: WeightMark) -> list[Weights]:
    plain = {segment.tensor: segment.shape for segment in mark.segments if not segment.factors}
    copies = [dict(copy) for copy in suspect.copies(plain)] if plain else [{}]
    adapted = [segment for segment in mark.segments if segment.factors]
    updates = _updates(suspect, adapted) if adapted else [{}]
    for weights in copies + updates:
        for name, tensor in weights.items():
            require_finite(name, tensor)
    return [copy | update for copy in copies for update in updates]


def _updates(suspect: WeightSet, segments: list[Segment]) -> list[Weights]:
    shapes: Shapes = {}
    names = {}
    for segment in segments:
        assert segment.factors
        shapes |= segment.factors.shapes(segment.shape)
        names[segment.factors.a] = segment.tensor
    updates = suspect.lora_updates(shapes)
    whole = [update for update in updates if names.keys() <= update.keys()]
    if not whole:
        lacking = names[min(names.keys() - max(updates, key=len).keys())]
        raise CannotCheck(f"{suspect.name} lacks {lacking}, which holds a part of the mark.")
    return [{name: update[a] for a, name in names.items()} for update in whole]

"""Aligning a suspect to the one of several models, such as rounds or folds, that it came from."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn import functional as F

from fedseal.formats.lazy_weights import LazyWeights
from fedseal.suspects.alignment import Alignment, undisguised

_RELATED = 0.5
_TENSORS_COMPARED, _VALUES_COMPARED = 32, 1 << 14


def aligned_to_nearest(
    suspect: Mapping[str, Tensor], references: Sequence[Mapping[str, Tensor]]
) -> Alignment:
    """The references have the same names and shapes. A disguise hides at first which is nearest."""
    nearest = _nearest(suspect, references)
    for place in _spread_over(references) if nearest is None else [nearest]:
        alignment = undisguised(suspect, references[place])
        if alignment.is_changed:
            nearest = _nearest(alignment.weights, references)
            if nearest is not None:
                return alignment if nearest == place else undisguised(suspect, references[nearest])
    return alignment


def _spread_over(references: Sequence[Mapping[str, Tensor]]) -> list[int]:
    """The last, the middle and the first, and each that is like none of those."""
    places = list(dict.fromkeys([len(references) - 1, len(references) // 2, 0]))
    for place, reference in enumerate(references):
        if place not in places and _nearest(reference, [references[p] for p in places]) is None:
            places.append(place)
    return places


def _nearest(
    suspect: Mapping[str, Tensor], references: Sequence[Mapping[str, Tensor]]
) -> int | None:
    likeness, weights = [0.0] * len(references), LazyWeights.of(suspect)
    models = [LazyWeights.unchecked(reference) for reference in references]
    names = sorted(n for n, shape in models[-1].shapes.items() if shape[1:] and n in suspect)
    names = names[:_TENSORS_COMPARED]
    for name in names:
        found = weights.first_values(name, _VALUES_COMPARED)
        for place, model in enumerate(models):
            if model.shapes[name] == weights.shapes[name]:
                first, second = (
                    tensor.double().nan_to_num(0, 0, 0)
                    for tensor in (found, model.first_values(name, _VALUES_COMPARED))
                )
                likeness[place] += float(F.cosine_similarity(first, second, 0)) / len(names)
    return likeness.index(max(likeness)) if max(likeness) > _RELATED else None

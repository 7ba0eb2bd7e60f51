"""A quick look at which offsets a model still carries, for weights that nobody has disguised."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fedseal.errors import CannotCheck, FedsealError
from fedseal.fingerprints.correlation import Correlation
from fedseal.fingerprints.folder import IssuedModel, KeeperFolder
from fedseal.fingerprints.marking import Marking
from fedseal.formats.lazy_weights import LazyWeights
from fedseal.formats.matching import find_copies

MOST_OF_AN_OFFSET = 0.75
"""A share that a copy keeps through training, and that no ordinary aggregate reaches."""
_VALUES = 1 << 16
_MODELS_SEARCHED = 8
_SHOWS, _SURE = 4.5, 6.0


@dataclass(frozen=True)
class Carried:
    """How much of one recipient's offset a model holds, and how surely."""

    share: float
    z: float


def carried_offsets(
    weights: Mapping[str, Tensor],
    unmarked: Mapping[str, Tensor],
    marking: Marking,
    secrets: Mapping[str, bytes],
) -> dict[str, Carried]:
    """Measured on the first values of the largest tensors."""
    correlation, gain, left = Correlation(marking, secrets), 1e-30, _VALUES
    both = LazyWeights.unchecked(weights), LazyWeights.unchecked(unmarked)
    sizes = {name: entry.size for name, entry in both[0].entries.items() if name in marking.scales}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if left <= 0:
            break
        if both[0].shapes[name] != both[1].shapes[name]:
            continue
        found, original = (model.first_values(name, left).float() for model in both)
        amplitudes = marking.amplitudes(name, original).expand_as(original)
        # Limiting the amplitudes keeps a few huge weights from deciding the result.
        limit = 3 * float(amplitudes.abs().mean()) + 1e-15
        factors = amplitudes / (amplitudes.square() + limit**2)
        correlation.add(name, 0, ((found - original) * factors)[None])
        gain += float(amplitudes @ factors)
        left -= len(found)
    return {
        name: Carried(float(product) / gain, z)
        for (name, z), product in zip(correlation.z_scores().items(), correlation.products[:, 0])
    }


def require_no_offset(keeper: KeeperFolder, weights: Mapping[str, Tensor], sha256: str) -> None:
    """Refuses one recipient's copy, trained or not, as a model to issue to others.

    A mean of several uploads passes. Once it is on record, the test allows for its images.
    """
    if any(model.marking.sha256 == sha256 for model in keeper.models.values()):
        return
    recent = [m for m in list(keeper.models.values())[-_MODELS_SEARCHED:] if m.path.exists()]
    restored: set[str] = set()
    for model in reversed(recent):
        restored |= model.restored
        # A client that keeps its own model may return an older offset, which `restore` leaves.
        names = model.recipients.keys() - (set() if model is recent[-1] else restored)
        secrets = keeper.secrets_of(names)
        if secrets and (name := _carrier(weights, model, secrets, recent[-1])):
            raise FedsealError(
                f"These weights still carry the fingerprint of '{name}', from round "
                f"{model.recipients[name]}, so a leak of the new copy would point to '{name}' too. "
                f"Issue the unmarked model. If '{name}' trained these weights, take its offset off "
                "first with Fingerprinter.restore()."
            )


def _carrier(
    weights: Mapping[str, Tensor],
    model: IssuedModel,
    secrets: Mapping[str, bytes],
    latest: IssuedModel,
) -> str | None:
    """Whose offset on `model` is in the weights, if the test could not allow for it."""
    unmarked = model.unchecked_weights()
    is_renamed = model.marking.scales.keys().isdisjoint(weights)
    if is_renamed:
        try:
            weights = find_copies(LazyWeights.of(weights), unmarked, partial=True)[0]
        except CannotCheck:
            return None
    carried = carried_offsets(weights, unmarked, model.marking, secrets)
    name, *others = sorted(carried, key=lambda name: -carried[name].z)
    is_copy = carried[name].share > MOST_OF_AN_OFFSET and all(carried[n].z < _SHOWS for n in others)
    # Images are measured only in later models that have the same names.
    if carried[name].z < _SURE or not (is_copy or is_renamed):
        return None
    on_record = carried_offsets(latest.unchecked_weights(), unmarked, model.marking, secrets)
    return name if on_record[name].z < _SHOWS else None

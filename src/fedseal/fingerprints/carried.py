"""A quick look at which offsets a model still carries, for weights that nobody has disguised."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fedseal.errors import FedsealError
from fedseal.fingerprints.correlation import Correlation
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.fingerprints.marking import Marking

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
    for name in sorted(marking.scales.keys() & weights.keys(), key=lambda n: -weights[n].numel()):
        if left <= 0:
            break
        if (original := unmarked[name]).shape != weights[name].shape:
            continue
        found, original = (
            t.detach().flatten()[:left].cpu().float() for t in (weights[name], original)
        )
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
        if not (secrets := keeper.secrets_of(model.recipients.keys() - restored)):
            continue
        unmarked = model.unchecked_weights()
        carried = carried_offsets(weights, unmarked, model.marking, secrets)
        name, *others = sorted(carried, key=lambda name: -carried[name].z)
        if carried[name].share < MOST_OF_AN_OFFSET or carried[name].z < _SURE:
            continue
        latest = carried_offsets(recent[-1].unchecked_weights(), unmarked, model.marking, secrets)
        if latest[name].z < _SHOWS and all(carried[other].z < _SHOWS for other in others):
            raise FedsealError(
                f"These weights still carry the fingerprint of '{name}', from round "
                f"{model.recipients[name]}, so a leak of the new copy would point to '{name}' too. "
                f"Issue the unmarked model. If '{name}' trained these weights, take its offset off "
                "first with Fingerprinter.restore()."
            )

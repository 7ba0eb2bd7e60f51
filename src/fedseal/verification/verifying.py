"""`verify`: whether a suspect carries a key's mark."""

from dataclasses import replace

from torch import nn

from fedseal.default_device import ignores_default_device
from fedseal.errors import as_cannot_check, refuse_key_text
from fedseal.registry.keys import Key, load_key
from fedseal.registry.registration import position_of, registration_in
from fedseal.registry.registry import Registry, load_registry
from fedseal.storage import File
from fedseal.suspects.opening import Source, open_base, open_suspect
from fedseal.verification.deciding import examine
from fedseal.verification.examination import Examination
from fedseal.verification.own_trigger import own_trigger
from fedseal.verification.verdict import Verdict
from fedseal.watermarks.triggers import Stamp

_AGE_UNPROVEN = (
    "The key's age is unproven: only a registry with a digest that was published earlier, or with "
    "a timestamp that `fedseal judge` accepts, shows that the key is older than the suspect."
)


@ignores_default_device
def verify(
    suspect: Source,
    key: File | Key,
    *,
    registry: File | Registry | None = None,
    digest: str | None = None,
    reference: Source | None = None,
    model: str | nn.Module | None = None,
    base: Source | None = None,
    trigger: File | Stamp | None = None,
    target: int | None = None,
    timeout: float = 30,
) -> Verdict:
    """Checks whether a suspect carries a key's mark.

    Args:
        suspect: A weights file or folder, `hf://ORG/NAME`, an ONNX file, a URL, a module, a state
            dictionary, or a function from images to labels or scores.
        key: The claimant's key file.
        registry: The record of committed keys. A key that it does not hold is not verified.
        digest: The registry's digest, as it was published. Without it the key's age is unproven.
        reference: The owner's own copy, with which to undo permuted and rescaled units.
        model: The architecture, for a weights file that must be queried.
        base: The public model that training began from. A key that it shows too is not verified.
        trigger: The trigger that a Sanitizer client planted, whose WDR is then given too: an
            image, a run's `.npz` file, or a function that stamps a batch of images.
        target: That trigger's class. By default it is the file's, or else the key's.
        timeout: The seconds that each request to a URL may take.

    Returns:
        The verdict, which is true if the suspect carries the mark.

    Raises:
        CannotCheck: There is no answer, as for a damaged file or key, NaN weights, a missing layer
            or a failing endpoint. That is not the same as "not verified".
    """
    with as_cannot_check():
        own = load_key(key)
        planted = own_trigger(trigger, target, own)
        record = None if registry is None else load_registry(registry)
        published = None if digest is None else position_of(digest, record)
        examination = examine_suspect(suspect, reference, model, timeout, base)
        if record is None:
            verdict = examine(examination, own)
        else:
            registration = registration_in(record, record.standing_of(own), published)
            verdict = examine(examination, own, registration, record.members.everyone)
        if planted:
            verdict = planted.added_to(verdict, examination)
    notes = (_AGE_UNPROVEN, *verdict.notes) if published is None else verdict.notes
    return replace(verdict, key_digest=own.digest().hex(), notes=notes)


def examine_suspect(
    suspect: Source,
    reference: Source | None,
    model: str | nn.Module | None,
    timeout: float,
    base: Source | None = None,
) -> Examination:
    refuse_key_text(model)
    own_copy, public = (None if s is None else open_base(s, timeout) for s in (reference, base))
    return Examination(open_suspect(suspect, timeout), own_copy, model, public)

"""Trying the trigger that a client itself planted, in place of the one that its key holds."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fedseal.errors import FedsealError
from fedseal.registry.keys import Key
from fedseal.storage import File
from fedseal.verification.examination import Examination
from fedseal.verification.verdict import Verdict
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.queries import detection_rate
from fedseal.watermarks.trigger_files import from_image, load_trigger
from fedseal.watermarks.triggers import Stamp


@dataclass(frozen=True)
class OwnTrigger:
    """A client's trigger, with the challenge on whose environment it should give `target`."""

    challenge: Challenge
    stamp: Stamp
    target: int

    def added_to(self, verdict: Verdict, examination: Examination) -> Verdict:
        """The verdict with the WDR of the reading in which the trigger adds most."""
        each = [
            [detection_rate(ask, self.challenge, one, self.target) for one in (self.stamp, None)]
            for ask in examination.asks(self.challenge)
        ]
        wdr, bare = max(each, key=lambda rates: rates[0] - rates[1])
        remark = (
            f"Your own trigger: WDR {wdr:.0%} for class {self.target}. "
            f"Control: bare environment {bare:.0%}."
        )
        return replace(verdict, wdr_own_trigger=wdr, remarks=(*verdict.remarks, remark))


def own_trigger(given: File | Stamp | None, target: int | None, key: Key) -> OwnTrigger | None:
    """Unless a target is given it is the file's, or else the one that the server recovered."""
    if given is None:
        if target is not None:
            raise FedsealError("A target is the class of a trigger. Give that trigger too.")
        return None
    challenge = key.challenge
    if challenge is None or key.client is None:
        raise FedsealError("Only the key of a Sanitizer client has an environment for a trigger.")
    known = key.trigger.target if key.trigger else None
    if callable(given):
        stamp = given
    elif Path(given).suffix.lower() == ".npz":
        stored = load_trigger(Path(given))
        stamp, known = stored.stamp, stored.target
    else:
        stamp = from_image(Path(given), challenge.shape, 0).stamp
    target = known if target is None else target
    if target is None:
        raise FedsealError("The key holds no recovered trigger, so name the class with --target.")
    if not 0 <= target < challenge.classes:
        raise FedsealError(f"The target must be a class from 0 to {challenge.classes - 1}.")
    _require_fit(stamp, challenge)
    return OwnTrigger(challenge, stamp, target)


def _require_fit(stamp: Stamp, challenge: Challenge) -> None:
    images = torch.zeros(2, *challenge.shape)
    try:
        fits = getattr(stamp(images), "shape", None) == images.shape
    except (IndexError, RuntimeError):
        fits = False
    if not fits:
        raise FedsealError(
            f"The trigger does not fit batches of the model's images, of shape {challenge.shape}."
        )

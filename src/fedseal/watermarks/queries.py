"""Putting a key's questions to a model, of which only the answers are seen."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from fedseal.models.weights import predict
from fedseal.statistics import Tally
from fedseal.watermarks.challenge import Challenge, StoredTrigger
from fedseal.watermarks.triggers import Stamp

Ask = Callable[[Tensor], Tensor]
"""From NCHW images in [0, 1] to a class number for each."""


def answering(model: nn.Module) -> Ask:
    return lambda images: predict(model, images.split(128)).argmax(1).cpu()


def ask_challenge(ask: Ask, challenge: Challenge) -> Tally:
    hits = int((ask(challenge.images()) == challenge.labels()).sum())
    return Tally(hits, challenge.count, 1 / challenge.classes)


def detection_rate(ask: Ask, challenge: Challenge, stamp: Stamp | None, target: int) -> float:
    answers = ask(challenge.environment_queries(stamp))
    return int((answers == target).sum()) / len(answers)


@dataclass(frozen=True)
class DetectionRates:
    """The Sanitizer paper's watermark detection rate. It is one trial, so it decides nothing.

    Attributes:
        wdr: How often the keyed environment with the client's trigger gets the trigger's class.
        wdr_bare: The same without a trigger, as a control.
        wdr_decoy: The same with another client's trigger, if the key holds one.
    """

    wdr: float
    wdr_bare: float
    wdr_decoy: float | None

    def __str__(self) -> str:
        decoy = "" if self.wdr_decoy is None else f", another's trigger {self.wdr_decoy:.0%}"
        return f"WDR {self.wdr:.0%}. Controls: bare environment {self.wdr_bare:.0%}{decoy}."


def ask_environment(
    ask: Ask, challenge: Challenge, trigger: StoredTrigger, decoy: StoredTrigger | None
) -> DetectionRates:
    def rate(stored: StoredTrigger | None) -> float:
        stamp = stored.trigger(challenge.shape).stamp if stored else None
        return detection_rate(ask, challenge, stamp, trigger.target)

    return DetectionRates(rate(trigger), rate(None), rate(decoy) if decoy else None)

"""Putting a key's questions to a model, of which only the answers are seen."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor, nn

from fedseal.models.weights import predict
from fedseal.statistics import Tally
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.triggers import Trigger

if TYPE_CHECKING:
    from fedseal.watermarks.proofs import Evidence

Ask = Callable[[Tensor], Tensor]
"""From NCHW images in [0, 1] to a class number for each."""


def answering(model: nn.Module) -> Ask:
    return lambda images: predict(model, images.split(128)).argmax(1).cpu()


def ask_challenge(ask: Ask, challenge: Challenge) -> Tally:
    hits = int((ask(challenge.images()) == challenge.labels()).sum())
    return Tally(hits, challenge.count, 1 / challenge.classes)


def detection_rate(ask: Ask, challenge: Challenge, trigger: Trigger | None, target: int) -> float:
    answers = ask(challenge.environment_queries(trigger))
    return int((answers == target).sum()) / len(answers)


def ask_environment(ask: Ask, key: "Evidence") -> dict[str, float]:
    """The paper's WDR, and its controls: the bare environment, and another client's trigger."""
    if not (key.challenge and key.trigger):
        return {}
    shape = key.challenge.shape
    triggers = {"wdr": key.trigger.trigger(shape), "wdr_bare": None}
    if key.decoy:
        triggers["wdr_decoy"] = key.decoy.trigger(shape)
    return {
        name: detection_rate(ask, key.challenge, trigger, key.trigger.target)
        for name, trigger in triggers.items()
    }

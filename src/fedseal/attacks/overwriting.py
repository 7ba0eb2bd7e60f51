"""The thief embeds marks of their own, in the hope that these displace the owner's."""

import torch

from fedseal.attacks.heist import PAPER_TUNING, Attack, Heist, Loot
from fedseal.data.examples import from_tensors
from fedseal.federation.records import Phase
from fedseal.marks.challenge import Challenge
from fedseal.marks.expansion import derive
from fedseal.marks.weight_mark import WeightMark
from fedseal.models.weights import weights_of


def overwrite(heist: Heist, marks: float) -> Loot:
    secrets = [derive(bytes(32), f"thief/{number}") for number in range(int(marks))]
    if heist.key.mark:
        weights = weights_of(heist.model)
        for secret in secrets:
            WeightMark(secret=secret, segments=heist.key.mark.segments).project(weights)
        return Loot(heist.holding(weights))
    assert heist.key.challenge
    form = heist.key.challenge.plain(without={"secret"})
    challenges = [Challenge(secret=secret, **form) for secret in secrets]
    inputs = torch.cat([heist.data.inputs().cpu(), *(own.images() for own in challenges)])
    labels = torch.cat([heist.data.labels, *(own.labels() for own in challenges)])
    return Loot(
        heist.trained(heist.model, from_tensors(inputs, labels), Phase("all", 15), PAPER_TUNING)
    )


ATTACKS = [Attack("overwriting", "marks of the thief's", (1, 3, 10), overwrite)]

"""The thief embeds marks of their own, in the hope that these displace the owner's."""

import torch

from fedseal.data.examples import from_tensors
from fedseal.expansion import derive_secret
from fedseal.federation.messages import Phase
from fedseal.models.weights import weights_of
from fedseal.simulation.attacks.context import PAPER_TUNING, Attack, AttackContext, AttackedModel
from fedseal.watermarks.challenge import Challenge
from fedseal.watermarks.weight_mark import WeightMark


def overwrite(context: AttackContext, marks: float) -> AttackedModel:
    secrets = [derive_secret(bytes(32), f"thief/{number}") for number in range(int(marks))]
    assert context.key
    if context.key.mark:
        weights = weights_of(context.model)
        for secret in secrets:
            WeightMark(secret=secret, segments=context.key.mark.segments).project(weights)
        return AttackedModel(context.with_weights(weights))
    assert context.key.challenge
    form = context.key.challenge.plain(without={"secret"})
    challenges = [Challenge(secret=secret, **form) for secret in secrets]
    inputs = torch.cat([context.data.inputs().cpu(), *(own.images() for own in challenges)])
    labels = torch.cat([context.data.labels, *(own.labels() for own in challenges)])
    return AttackedModel(
        context.trained(context.model, from_tensors(inputs, labels), Phase("all", 15), PAPER_TUNING)
    )


def _has_key(context: AttackContext) -> bool:
    return context.key is not None


ATTACKS = [Attack("overwriting", "marks of the thief's", (1, 3, 10), overwrite, _has_key)]

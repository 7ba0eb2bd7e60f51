"""What a recipient can do to hide the fingerprint on its copy, alone or with others."""

from dataclasses import replace

import torch
from torch import Tensor

from fedseal.federation.messages import Phase
from fedseal.federation.optimisers import Optimisation
from fedseal.models.weights import Weights, weights_of
from fedseal.simulation.attacks import collusion, pruning, rounding
from fedseal.simulation.attacks.context import PAPER_TUNING, Attack, AttackContext, AttackedModel

MOST_COLLUDERS = 50
_TUNING_EXAMPLES = 10_000
_SGD = Optimisation(batch_size=64, lr=0.01, momentum=0.9)
_ADAM = Optimisation(batch_size=64, lr=0.001, optimizer="adamw")


def _tuned(
    context: AttackContext, stolen: AttackedModel, sgd: Optimisation = _SGD
) -> AttackedModel:
    data = context.more_data.first(_TUNING_EXAMPLES)
    return replace(stolen, model=context.trained(stolen.model, data, Phase("all", 3), sgd))


def _lightly_tuned(context: AttackContext, stolen: AttackedModel) -> AttackedModel:
    return AttackedModel(context.trained(stolen.model, context.data, Phase("all", 5), PAPER_TUNING))


def with_adam(context: AttackContext, rate: float) -> AttackedModel:
    return _tuned(context, AttackedModel(context.model), _ADAM.model_copy(update={"lr": rate}))


def pruned_and_tuned(context: AttackContext, share: float) -> AttackedModel:
    return _lightly_tuned(context, pruning.by_magnitude(context, share))


def low_rank(matrix: Tensor, share: float) -> Tensor:
    """The nearest matrix or kernel with this share of the rank. Small ones stay whole."""
    left, values, right = torch.linalg.svd(matrix.flatten(1).float(), full_matrices=False)
    rank = max(round(share * len(values)), 16)
    return ((left[:, :rank] * values[:rank]) @ right[:rank]).view_as(matrix)


def against_base(copy: Weights, base: Weights, rank: int, factor: float) -> Weights:
    """Keeps the leading part of each matrix's change from a public base, and negates the rest.

    The rest is mostly the offset, so a small `factor` of it cancels the score of the whole.
    """
    suspect = dict(copy)
    for name, tensor in copy.items():
        if tensor.ndim > 1:
            change = (tensor - base[name]).flatten(1)
            left, values, right = torch.linalg.svd(change, full_matrices=False)
            leading = (left[:, :rank] * values[:rank]) @ right[:rank]
            suspect[name] = base[name] + (leading - factor * (change - leading)).view_as(tensor)
    return suspect


def low_rank_and_tuned(context: AttackContext, share: float) -> AttackedModel:
    weights = weights_of(context.model, context.recipe.layout.trained)
    cut = {name: low_rank(tensor, share) for name, tensor in weights.items() if tensor.ndim > 1}
    return _lightly_tuned(context, AttackedModel(context.with_weights(cut)))


def median(context: AttackContext, colluders: float) -> AttackedModel:
    return collusion.combined(context, int(colluders), lambda stack: stack.median(0).values)


def averaged_and_tuned(context: AttackContext, noise: float) -> AttackedModel:
    tuned = _tuned(context, collusion.average(context, 10))
    return replace(
        tuned, model=rounding.add_noise(replace(context, model=tuned.model), noise).model
    )


def own_mean(context: AttackContext, rounds: float) -> AttackedModel:
    copies = context.own_copies[-int(rounds) :]
    means = {name: sum(copy[name] / len(copies) for copy in copies) for name in copies[0]}
    return AttackedModel(context.with_weights({n: torch.as_tensor(t) for n, t in means.items()}))


def extrapolated(context: AttackContext, steps: float) -> AttackedModel:
    """From the last copy but one, along the move to the last. A negative step goes back."""
    before, last = context.own_copies[-2:]
    moved = {name: before[name].lerp(last[name], steps) for name in last}
    return AttackedModel(context.with_weights(moved))


def _is_marked(context: AttackContext) -> bool:
    return bool(context.own_copies)


def _has_rounds(context: AttackContext) -> bool:
    return len(context.own_copies) > 1


def _has_accomplices(context: AttackContext) -> bool:
    return bool(context.own_copies and context.accomplices)


ATTACKS = [
    Attack("tuning with Adam", "rate, for 3 epochs", (0.001,), with_adam, _is_marked),
    Attack("pruning, then tuning", "share of weights", (0.7,), pruned_and_tuned, _is_marked),
    Attack(
        "low rank, then tuning", "share of the rank", (0.5, 0.25), low_rank_and_tuned, _is_marked
    ),
    Attack(
        "averaging many",
        "colluders, at most",
        (10, MOST_COLLUDERS),
        collusion.average,
        _has_accomplices,
    ),
    Attack("median", "colluders, at most", (10,), median, _has_accomplices),
    Attack(
        "averaging ten, then tuning",
        "deviations of noise",
        (0, 0.5),
        averaged_and_tuned,
        _has_accomplices,
    ),
    Attack("averaging own rounds", "rounds, at most", (2, 10), own_mean, _has_rounds),
    Attack("extrapolating own rounds", "steps", (2, -1), extrapolated, _has_rounds),
]

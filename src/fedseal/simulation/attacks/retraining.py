"""Training the marks away: fine-tuning, a new head, and distillation into a fresh model."""

from dataclasses import replace

import torch
from torch import nn

from fedseal.federation.messages import Phase
from fedseal.federation.optimisers import Optimisation
from fedseal.models.copying import copy_model
from fedseal.models.layout import within
from fedseal.models.weights import predict
from fedseal.simulation.attacks.context import PAPER_TUNING, Attack, AttackContext, AttackedModel

_LARGE_BATCHES = Optimisation(batch_size=64, lr=0.01, momentum=0.9)
_DISTILLED_EXAMPLES = 5000


def for_rounds(context: AttackContext, rounds: float) -> AttackedModel:
    return AttackedModel(
        context.trained(context.model, context.data, Phase("all", int(rounds)), PAPER_TUNING)
    )


def at_rate(context: AttackContext, rate: float) -> AttackedModel:
    sgd = PAPER_TUNING.model_copy(update={"lr": rate})
    return AttackedModel(context.trained(context.model, context.data, Phase("all", 5), sgd))


def for_steps(context: AttackContext, steps: float) -> AttackedModel:
    positions = torch.arange(int(steps) * _LARGE_BATCHES.batch_size)
    data = context.more_data.subset(positions % len(context.more_data))
    return AttackedModel(context.trained(context.model, data, Phase("all", 1), _LARGE_BATCHES))


def new_head(context: AttackContext, epochs: float) -> AttackedModel:
    model = _reset(context.model, context.recipe.layout.head_modules)
    return AttackedModel(
        context.trained(model, context.data, Phase("head", int(epochs)), PAPER_TUNING)
    )


def distil(context: AttackContext, epochs: float) -> AttackedModel:
    data = context.more_data.first(_DISTILLED_EXAMPLES)
    taught = replace(data, labels=predict(context.model, data.batches(128)).argmax(1).cpu())
    return AttackedModel(
        context.trained(
            _reset(context.model, [""]), taught, Phase("all", int(epochs)), PAPER_TUNING
        )
    )


def _reset(model: nn.Module, modules: list[str] | tuple[str, ...]) -> nn.Module:
    fresh = copy_model(model)
    for name, module in fresh.named_modules():
        if any(within(name, chosen) for chosen in modules):
            getattr(module, "reset_parameters", lambda: None)()
    return fresh


ATTACKS = [
    Attack("fine-tuning", "rounds at rate 0.01", (5, 25), for_rounds),
    Attack("fast fine-tuning", "rate, for 5 rounds", (0.03, 0.1, 0.2), at_rate),
    Attack("fine-tuning on more data", "steps of 64", (200,), for_steps),
    Attack("new head", "epochs", (10,), new_head),
    Attack("distillation", "epochs", (3,), distil),
]

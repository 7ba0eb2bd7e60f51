"""Training the marks away: fine-tuning, a new head, and distillation into a fresh model."""

import copy
from dataclasses import replace

import torch
from torch import nn

from fedseal.attacks.heist import PAPER_TUNING, Attack, Heist, Loot
from fedseal.federation.records import Phase
from fedseal.federation.training import Optimisation
from fedseal.models.layout import within
from fedseal.models.weights import predict

_LARGE_BATCHES = Optimisation(batch_size=64, lr=0.01, momentum=0.9)
_DISTILLED_EXAMPLES = 5000


def for_rounds(heist: Heist, rounds: float) -> Loot:
    return Loot(heist.trained(heist.model, heist.data, Phase("all", int(rounds)), PAPER_TUNING))


def at_rate(heist: Heist, rate: float) -> Loot:
    sgd = PAPER_TUNING.model_copy(update={"lr": rate})
    return Loot(heist.trained(heist.model, heist.data, Phase("all", 5), sgd))


def for_steps(heist: Heist, steps: float) -> Loot:
    positions = torch.arange(int(steps) * _LARGE_BATCHES.batch_size)
    data = heist.more_data.subset(positions % len(heist.more_data))
    return Loot(heist.trained(heist.model, data, Phase("all", 1), _LARGE_BATCHES))


def new_head(heist: Heist, epochs: float) -> Loot:
    model = _reset(heist.model, heist.recipe.layout.head_modules)
    return Loot(heist.trained(model, heist.data, Phase("head", int(epochs)), PAPER_TUNING))


def distil(heist: Heist, epochs: float) -> Loot:
    data = heist.more_data.first(_DISTILLED_EXAMPLES)
    taught = replace(data, labels=predict(heist.model, data.batches(128)).argmax(1).cpu())
    return Loot(
        heist.trained(_reset(heist.model, [""]), taught, Phase("all", int(epochs)), PAPER_TUNING)
    )


def _reset(model: nn.Module, modules: list[str] | tuple[str, ...]) -> nn.Module:
    fresh = copy.deepcopy(model)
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

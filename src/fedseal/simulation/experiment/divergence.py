"""Why a simulation's training diverged. The learning rate is blamed only when nothing else is."""

from typing import Any

import torch
from torch import nn

from fedseal.federation.training import Trainer
from fedseal.models.calls import tensors_in
from fedseal.models.copying import copy_model
from fedseal.randomness import seeded
from fedseal.simulation.experiment.setup import SimulationSetup

_RAW_UNITS = 20
"""Standardised values and pixels stay well below this."""


def likely_cause(setup: SimulationSetup) -> str:
    """The cause and its remedy, without the full stop."""
    trainer = Trainer(copy_model(setup.model, share=setup.layout.frozen).eval(), setup.recipe)
    takes_ids = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in setup.model.modules())
    largest_input = largest_target = 0.0
    with seeded(0, "divergence"), torch.no_grad():
        for client, share in enumerate(setup.shares):
            for batch in torch.arange(len(share)).split(trainer.inference_batch):
                inputs, targets = share.pairs(batch)
                largest_input = max(largest_input, _largest(inputs, with_integers=not takes_ids))
                largest_target = max(largest_target, _largest(targets, with_integers=False))
                if batch[0] == 0 and not _has_finite_loss(trainer, inputs, targets):
                    return (
                        f"The loss on client {client}'s data is NaN or infinite even before "
                        "training. Mend the loss or the targets"
                    )
    rate = f"federation.lr (now {setup.recipe.sgd.lr:g})"
    for what, largest in (("Inputs", largest_input), ("Targets", largest_target)):
        if largest > _RAW_UNITS:
            return (
                f"{what} reach {largest:.3g}, and {rate} is meant for values near 1. Standardise "
                "them to a mean of 0 and a deviation of 1"
            )
    return f"Lower {rate}"


def _has_finite_loss(trainer: Trainer, inputs: Any, targets: Any) -> bool:
    return bool(trainer.recipe.loss_of(*trainer.outputs(inputs, targets)).isfinite())


def _largest(batch: Any, with_integers: bool) -> float:
    """A mask's infinities and a target's NaN are not values."""
    tensors = [
        t for t in tensors_in(batch) if t.numel() and (with_integers or t.is_floating_point())
    ]
    return max((float(t.float().nan_to_num(0, 0, 0).abs().max()) for t in tensors), default=0.0)

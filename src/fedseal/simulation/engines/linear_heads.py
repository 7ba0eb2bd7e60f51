"""Many clients' linear heads trained as one batch, with the gradient written out by hand.

A head step is a few thousand multiplications, so all its cost is overhead, which this shares.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from fedseal.federation.recipe import Job, Recipe
from fedseal.federation.training import Trainer
from fedseal.models.weights import Weights


def head_is_linear(trainer: Trainer) -> bool:
    """Whether the head is one plain, wholly trained linear layer, under cross-entropy and SGD."""
    recipe = trainer.recipe
    head, layout = trainer.cut and trainer.cut.back, recipe.layout
    return (
        recipe.loss is None
        and not recipe.uses_own_loss
        and recipe.sgd.optimizer == "sgd"
        and type(head) is nn.Linear
        and head.weight.dtype == torch.float32
        and head.bias is not None
        and len(layout.trained_in("head")) == 2
        and len(layout.head) == 2
    )


def padded_batches(jobs: Sequence[Job], recipe: Recipe, phase: int) -> Tensor:
    """Positions as (step, client, place in the batch), with -1 where a client has none."""
    size = min(recipe.sgd.batch_size, max(2, *(len(job.data) for job in jobs)))
    schedules = []
    for job in jobs:
        epochs = recipe.epochs(job.plan, phase, len(job.data))
        schedules.append(F.pad(epochs, (0, -epochs.shape[1] % size), value=-1).view(-1, size))
    return pad_sequence(schedules, padding_value=-1)


@torch.no_grad()
def train_linear_heads(
    jobs: Sequence[Job], features: Sequence[Tensor], recipe: Recipe
) -> list[Weights]:
    weight_name, bias_name = recipe.layout.head
    device, sgd = features[0].device, recipe.sgd
    # The bias is the weight of one more feature, which is always 1.
    heads = torch.stack(
        [torch.column_stack([j.plan.weights[weight_name], j.plan.weights[bias_name]]) for j in jobs]
    )
    inputs = F.pad(torch.cat(list(features)), (0, 1), value=1)
    labels = torch.cat([job.data.labels for job in jobs]).to(device)
    starts = torch.tensor([0, *(len(job.data) for job in jobs)]).cumsum(0)[:-1, None]

    schedule = padded_batches(jobs, recipe, 0)
    present = (schedule >= 0).to(device)
    positions = (schedule.clamp(min=0) + starts).to(device)
    shares = (present / present.sum(2, keepdim=True).clamp(min=1)).unsqueeze(3)
    rates = sgd.lr * present.any(2)[:, :, None, None]
    minus_one = torch.full((*schedule.shape[1:], 1), -1.0, device=device)
    velocity = torch.zeros_like(heads)
    for batch, wanted, share, rate in zip(positions, labels[positions].unsqueeze(3), shares, rates):
        x = F.embedding(batch, inputs)
        error = torch.bmm(x, heads.mT).softmax(2).scatter_add_(2, wanted, minus_one).mul_(share)
        velocity.baddbmm_(error.mT, x, beta=sgd.momentum)
        if sgd.weight_decay:
            velocity.add_(heads, alpha=sgd.weight_decay)
        heads.addcmul_(velocity, rate, value=-1)
    return [{weight_name: head[:, :-1].clone(), bias_name: head[:, -1].clone()} for head in heads]

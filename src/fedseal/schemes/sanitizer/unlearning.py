"""Unlearning on one upload: of the main task, to expose its backdoor units, or of a trigger."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.marks.triggers import Trigger
from fedseal.models.weights import Weights, is_finite, logits, weights_of
from fedseal.schemes.sanitizer.workbench import Workbench

_RATE, _BATCH, _MOST_EPOCHS = 0.01, 128, 10
_UNLEARNT_ACCURACY = 0.15


def _step(bench: Workbench, model: nn.Module, loss: Tensor) -> None:
    parameters = bench.trainable(model)
    gradients = torch.autograd.grad(loss, parameters)
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients):
            parameter.sub_(gradient, alpha=_RATE)


@torch.enable_grad()
def clean_unlearning(bench: Workbench, upload: Weights) -> Weights:
    """How the weights change when the loss on clean data is ascended until the task is lost."""
    model = bench.holding(upload)
    for images, labels in bench.batches(_BATCH, _MOST_EPOCHS * bench.steps_an_epoch(_BATCH)):
        with bench.running():
            scores = logits(model(images)).float()
        if (scores.argmax(1) == labels).float().mean() <= _UNLEARNT_ACCURACY:
            break
        loss = F.cross_entropy(scores, labels)
        # An ascent runs away; past this the next step would overflow.
        if not loss < 1e4:
            break
        _step(bench, model, -loss)
    return {name: t - upload[name] for name, t in weights_of(model, bench.layout.trained).items()}


@torch.enable_grad()
def unlearn_trigger(bench: Workbench, upload: Weights, trigger: Trigger) -> Weights:
    """The upload after an epoch in which half of the images are stamped and keep their labels."""
    model = bench.holding(upload)
    for images, labels in bench.batches(_BATCH, bench.steps_an_epoch(_BATCH)):
        images[::2] = trigger.stamp(images[::2])
        with bench.running():
            scores = logits(model(images)).float()
        _step(bench, model, F.cross_entropy(scores, labels))
    unlearnt = weights_of(model, upload)
    return unlearnt if is_finite(unlearnt) else upload

"""Unlearning on one upload: of the main task, to expose its backdoor units, or of a trigger."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedseal.models.weights import Weights, is_finite, logits, weights_of
from fedseal.schemes.sanitizer.server_model import ServerModel
from fedseal.watermarks.triggers import Trigger

_RATE, _BATCH, _MOST_EPOCHS = 0.01, 128, 10
_UNLEARNT_ACCURACY = 0.15


def _step(server_model: ServerModel, model: nn.Module, loss: Tensor) -> None:
    parameters = server_model.trainable(model)
    gradients = torch.autograd.grad(loss, parameters)
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients):
            parameter.sub_(gradient, alpha=_RATE)


@torch.enable_grad()
def clean_unlearning(server_model: ServerModel, upload: Weights) -> Weights:
    """How the weights change when the loss on clean data is ascended until the task is lost."""
    model = server_model.with_weights(upload)
    for images, labels in server_model.batches(
        _BATCH, _MOST_EPOCHS * server_model.steps_an_epoch(_BATCH)
    ):
        with server_model.running():
            scores = logits(model(images)).float()
        if (scores.argmax(1) == labels).float().mean() <= _UNLEARNT_ACCURACY:
            break
        loss = F.cross_entropy(scores, labels)
        # An ascent runs away; past this the next step would overflow.
        if not loss < 1e4:
            break
        _step(server_model, model, -loss)
    return {
        name: t - upload[name] for name, t in weights_of(model, server_model.layout.trained).items()
    }


@torch.enable_grad()
def unlearn_trigger(server_model: ServerModel, upload: Weights, trigger: Trigger) -> Weights:
    """The upload after an epoch in which half of the images are stamped and keep their labels."""
    model = server_model.with_weights(upload)
    for images, labels in server_model.batches(_BATCH, server_model.steps_an_epoch(_BATCH)):
        images[::2] = trigger.stamp(images[::2])
        with server_model.running():
            scores = logits(model(images)).float()
        _step(server_model, model, F.cross_entropy(scores, labels))
    unlearnt = weights_of(model, upload)
    return unlearnt if is_finite(unlearnt) else upload

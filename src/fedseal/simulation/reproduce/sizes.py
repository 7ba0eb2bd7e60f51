"""What can be measured without data or training: a subnet's size, and a rough cost of a run."""

import time
from functools import cache

import torch
from torch import Tensor, nn

from fedseal.devices import choose_device, wait_for
from fedseal.federation.sampling import sample_size
from fedseal.models.build import Blueprint
from fedseal.models.footprint import weight_bytes
from fedseal.models.layout import find_layout
from fedseal.models.weights import logits
from fedseal.randomness import seeded
from fedseal.schemes.sanitizer import subnet
from fedseal.simulation.experiment.settings import Experiment

# The shape of an image, and the numbers of classes and of training images.
_DATA_SETS = {
    "sample": ((1, 28, 28), 10, 6000),
    "cifar10": ((3, 32, 32), 10, 50_000),
    "cifar100": ((3, 32, 32), 100, 50_000),
    "tiny-imagenet": ((3, 64, 64), 200, 100_000),
}
_LIKE_MNIST = (1, 28, 28), 10, 60_000


def _blueprint(experiment: Experiment) -> Blueprint:
    (channels, *sides), classes, _ = _DATA_SETS.get(experiment.data.source, _LIKE_MNIST)
    shape, model = (channels, *(experiment.data.size or sides)), experiment.model
    return Blueprint(name=model.name, shape=shape, classes=classes, width=model.width)


def _parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def subnet_sizes(experiment: Experiment) -> dict[str, float]:
    settings, blueprint = experiment.sanitizer, _blueprint(experiment)
    with seeded(experiment.seed, "sizes"):
        model, example = blueprint.build().eval(), torch.rand(2, *blueprint.shape)
        units = subnet.find_units(model, example, find_layout(model, example, None).last_layer)
        selection = subnet.select(units, {}, settings.subnet, settings.least_width)
        narrowed = subnet.narrow(model, selection, example)
    saved_bytes = {tensor.data_ptr(): 0 for tensor in narrowed.state_dict().values()}

    def note(tensor: Tensor) -> Tensor:
        saved_bytes.setdefault(tensor.data_ptr(), tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        narrowed(example.requires_grad_())
    activations = sum(saved_bytes.values()) / len(example) * settings.recovery_batch
    return {
        "parameters": _parameters(model) / 1000,
        "subnet_parameters": _parameters(narrowed) / 1000,
        "subnet_share": _parameters(narrowed) / _parameters(model),
        "memory_mb": (activations + weight_bytes(narrowed)) / 2**20,
    }


def _step_seconds(model: nn.Module, images: Tensor) -> float:
    start = time.perf_counter()
    logits(model(images)).sum().backward()
    wait_for(images.device)
    return time.perf_counter() - start


@cache
def _seconds_an_image(blueprint: Blueprint, batch: int, device: str) -> float:
    with seeded(0, "estimate"):
        model = blueprint.build().to(device)
        _step_seconds(model, torch.rand(2, *blueprint.shape).to(device))  # only warms up
        for size in (2, batch):
            seconds = _step_seconds(model, torch.rand(size, *blueprint.shape).to(device))
            if seconds > 0.2:  # so slow that a larger batch gains little, and would delay the plan
                break
    return seconds / size


def rough_seconds(experiment: Experiment) -> float:
    """The images that a run passes through the model, at the rate of one timed step."""
    federation, settings = experiment.federation, experiment.sanitizer
    _, classes, total = _DATA_SETS.get(experiment.data.source, _LIKE_MNIST)
    share = min(total / federation.clients, experiment.data.max_per_client or total)
    an_upload, at_the_end = share * federation.local_epochs, total / 5
    if experiment.scheme.name == "sanitizer":
        recovered = settings.recovery_steps * settings.recovery_batch
        if settings.recovery_epochs:
            recovered = round(settings.recovery_epochs * settings.defence * total)
        an_upload += classes * recovered * settings.subnet / 2 * (settings.when == "rounds")
        at_the_end += 256 * (settings.relearning_steps or 1200)
    uploads = federation.rounds * sample_size(federation.clients, federation.fraction)
    batch, device = max(2, min(federation.batch_size, 16)), choose_device(experiment.device)
    return (uploads * an_upload + at_the_end) * _seconds_an_image(
        _blueprint(experiment), batch, device
    )

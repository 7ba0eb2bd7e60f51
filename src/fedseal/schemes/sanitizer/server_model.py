"""What all of the server's steps work with: a spare model and the defence data."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice

import torch
from torch import Tensor, nn

from fedseal.data.examples import Examples
from fedseal.models.channels_last import fastest_form
from fedseal.models.layout import Layout
from fedseal.models.threads import using_cores
from fedseal.models.weights import Weights, device_of, load_weights, logits


class ServerModel:
    """The server's copy of the model, with its clean images and the way to run both."""

    def __init__(
        self, model: nn.Module, layout: Layout, defence: Examples, seed: int, bf16: bool = False
    ) -> None:
        self.layout, self.defence, self.seed, self._bf16 = layout, defence, seed, bf16
        self.device, self._cores = device_of(model), torch.get_num_threads()
        self.example = defence.probe().to(self.device)
        self.shape = tuple(self.example.shape[1:])
        self.convolves = any(
            isinstance(module, nn.Conv2d) and module.stride != module.kernel_size
            for module in model.modules()
        )
        self.has_layer_norm = any(isinstance(module, nn.LayerNorm) for module in model.modules())
        self._model, self._around = fastest_form(model, self.example)

    def with_weights(self, weights: Weights) -> nn.Module:
        """The one spare model, with these weights and in evaluation mode."""
        load_weights(self._model, weights)
        return self._model.eval()

    def with_defence(self, positions: Tensor) -> "ServerModel":
        """The same, with only these of the defence images."""
        fewer = copy.copy(self)
        fewer.defence = self.defence.subset(positions)
        return fewer

    @torch.no_grad()
    def accuracy(self, model: nn.Module, some: Examples) -> float:
        with self.running():
            answers = [logits(model(x.to(self.device))).argmax(1).cpu() for x in some.batches(64)]
        return float((torch.cat(answers) == some.labels.cpu()).float().mean())

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context in which to call the model or a copy of it."""
        # Autocast's cache would go on serving weights that have since been changed.
        precision = torch.autocast(self.device.type, torch.bfloat16, self._bf16, False)
        with precision, self._around(), using_cores(self._cores):
            yield

    def batches(self, size: int, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and labels, epoch after epoch, in an order from the global generator."""
        size = min(size, len(self.defence))
        whole = self.steps_an_epoch(size)
        epochs = (torch.randperm(len(self.defence)).split(size)[:whole] for _ in count())
        for some in islice((some for epoch in epochs for some in epoch), steps):
            images, labels = self.defence.fetch(some), self.defence.labels[some]
            yield images.to(self.device), labels.to(self.device)

    def steps_an_epoch(self, size: int) -> int:
        return max(1, len(self.defence) // size)

    def trainable(self, model: nn.Module) -> list[nn.Parameter]:
        return [p for name, p in model.named_parameters() if name in self.layout.trained]

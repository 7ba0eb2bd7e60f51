"""Running a frozen pretrained backbone once for each batch, however many epochs its head trains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from fedseal.models.calls import map_tensors, tensors_in


class BackboneReplay:
    """Remembers what backbones return, by batch, until a budget of bytes is spent.

    The rest of the model runs as it is written, so this suits any head, loss and length of input.
    """

    def __init__(self, backbones: list[nn.Module], budget: int) -> None:
        self._backbones, self._budget = backbones, budget
        self._outputs: dict[tuple[int, int], Any] = {}
        self._batch = self._calls = 0

    @contextmanager
    def batch(self, number: int) -> Iterator[None]:
        """The model must get the same inputs whenever the number is the same."""
        self._batch, self._calls = number, 0
        before = [vars(backbone).get("forward") for backbone in self._backbones]
        for backbone in self._backbones:
            backbone.forward = partial(self._forward, backbone.forward)
        try:
            yield
        finally:
            for backbone, own in zip(self._backbones, before):
                del backbone.forward
                if own:
                    backbone.forward = own

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        call = self._batch, self._calls
        if call not in self._outputs:
            output = forward(*args, **kwargs)
            tensors = list(tensors_in(output))
            size = sum(tensor.nbytes for tensor in tensors)
            # An output with a gradient depends on the head, as with tied embeddings.
            if size > self._budget or any(tensor.requires_grad for tensor in tensors):
                return output
            self._outputs[call], self._budget = output, self._budget - size
        return map_tensors(Tensor.clone, self._outputs[call])

"""Seeing what a model's layers are given, and what they return."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from torch import Tensor, nn

Watched = TypeVar("Watched", bound=nn.Module)


@contextmanager
def watching(
    layers: Iterable[Watched], observe: Callable[[Watched, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Within this, `observe` gets each layer that is called, with its input and its output.

    If it returns a tensor, that replaces the output.
    """

    def hook(layer: Watched, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        return observe(layer, inputs[0], output) if inputs else None

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield

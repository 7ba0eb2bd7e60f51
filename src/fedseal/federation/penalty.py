"""A mark's loss term, for a user's loop that does not add it itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from fedseal.models.weights import Weights

Penalty = Callable[[Weights], Tensor]


@contextmanager
def added_to_gradients(
    penalty: Penalty, tensors: Weights, is_wanted: Callable[[], bool]
) -> Iterator[None]:
    """Each backward pass adds the penalty's gradient to that of the user's loss."""

    def gradients(names: list[str]) -> tuple[Tensor | None, ...]:
        leaves = {name: tensors[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            value = penalty({name: t.detach() for name, t in tensors.items()} | leaves)
            return torch.autograd.grad(value, list(leaves.values()), allow_unused=True)

    def with_penalty(name: str, gradient: Tensor) -> Tensor:
        own = gradients([name])[0] if is_wanted() else None
        return gradient if own is None else own + gradient

    trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
    marked = [name for name, found in zip(trained, gradients(trained)) if found is not None]
    hooks = [tensors[name].register_hook(partial(with_penalty, name)) for name in marked]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()

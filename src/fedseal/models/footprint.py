"""How much memory a model needs, so that work can be sized to a budget."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn


@torch.no_grad()
def bytes_an_input(model: nn.Module, example: Tensor) -> int:
    """A bound on the activations, and their gradients, that one input needs."""
    sizes = [2 * example.nbytes]

    def note(_: nn.Module, __: object, output: object) -> None:
        sizes.append(output.nbytes if isinstance(output, Tensor) else 0)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        model(example)
    return 3 * sum(sizes) // len(example)


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))

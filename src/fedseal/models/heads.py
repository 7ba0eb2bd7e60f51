"""Which modules of a model are its head, when the user names none."""

import math
from collections.abc import Sequence

from torch import nn

from fedseal.models.lora import adapted_layer_of, factor_of
from fedseal.models.weights import Shapes, aliases_of
from fedseal.statistics import CONCLUSIVE_BITS

_WEIGHTS_A_BIT = 2


def within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


def last_weight(trained: Shapes) -> str:
    return ([name for name, shape in trained.items() if len(shape) > 1] or list(trained))[-1]


def last_layer(trained: Shapes) -> str:
    last = last_weight(trained)
    if ".parametrizations." in last:
        return last.partition(".parametrizations.")[0]
    return last.rpartition(".")[0] or last


def backbones(model: nn.Module) -> list[str]:
    """The innermost Hugging Face models, which are the pretrained part without a task's head."""
    found = [name for name, m in model.named_modules() if hasattr(type(m), "base_model_prefix")]
    return [name for name in found if not any(o != name and within(o, name) for o in found)]


def task_head(model: nn.Module, trained: Shapes) -> list[str]:
    """All that runs after a pretrained backbone, or else the last layer."""
    inside, aliases = backbones(model), aliases_of(model)
    head: list[str] = []
    for first in reversed(trained):
        names = [first, *(name for name, target in aliases.items() if target == first)]
        outside = [name for name in names if not any(within(name, part) for part in inside)]
        if not outside:
            break
        head = [*(_outermost(name, inside) for name in outside), *head]
    else:  # there is no backbone, or it is frozen and the layers after it must hold the body too
        head = []
    # The two factors of a LoRA layer stay together.
    return list(dict.fromkeys(head)) or [adapted_layer_of(last_layer(trained))]


def grown_head(model: nn.Module, trained: Shapes, head: list[str]) -> list[str]:
    """The head, with as many of the layers that run before it as a conclusive mark needs.

    It stays as it is if that would leave the body without room for a mark of its own.
    """
    needed, grown = _WEIGHTS_A_BIT * CONCLUSIVE_BITS, head
    while True:
        modules = with_sharers(model, grown)
        body = {n: shape for n, shape in trained.items() if not any(within(n, m) for m in modules)}
        if _markable_weights(body) < needed:
            return head
        if _markable_weights(trained) - _markable_weights(body) >= needed:
            return grown
        name, shape = body.popitem()
        layer = adapted_layer_of(last_layer({name: shape}))
        grown = [layer, *(module for module in grown if not within(module, layer))]


def _markable_weights(tensors: Shapes) -> int:
    """Marks go in matrices and kernels, and move only the factor B of an adapter."""
    factors = {name: factor_of(name) for name in tensors}
    unmoved = {name for name, factor in factors.items() if factor and factor.is_a}
    return sum(math.prod(s) for name, s in tensors.items() if len(s) > 1 and name not in unmoved)


def _outermost(name: str, inside: Sequence[str]) -> str:
    """The largest module around a tensor that holds no backbone."""
    parts = name.split(".")
    modules = (".".join(parts[: length + 1]) for length in range(len(parts)))
    return next(module for module in modules if not any(within(part, module) for part in inside))


def with_poolers_first(model: nn.Module, trained: Shapes) -> Shapes:
    """Slices go in the body's last layers, and other tasks drop a backbone's pooler."""
    poolers = [f"{part}.pooler".lstrip(".") for part in backbones(model)]
    order = sorted(trained, key=lambda name: not any(within(name, pooler) for pooler in poolers))
    return {name: trained[name] for name in order}


def with_sharers(model: nn.Module, head: Sequence[str]) -> tuple[str, ...]:
    """A tensor that the head shares with another module is private there too."""
    stored = model.state_dict(keep_vars=True)
    named = {name for name in stored if any(within(name, module) for module in head)}
    private = {id(stored[name]) for name in named}
    sharers = [name for name in stored if name not in named and id(stored[name]) in private]
    return tuple(dict.fromkeys([*head, *sharers]))

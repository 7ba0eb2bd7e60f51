"""Which modules of a model are its head, when the user names none."""

from collections.abc import Sequence

from torch import nn

from fedseal.models.lora import adapted_layer_of
from fedseal.models.weights import Shapes, aliases_of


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


def default_head(model: nn.Module, trained: Shapes) -> list[str]:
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

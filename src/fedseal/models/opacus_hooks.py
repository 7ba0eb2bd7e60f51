"""Letting a model that Opacus has hooked train one part while the other is frozen."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def skip_frozen_layers(model: nn.Module) -> None:
    """Opacus's forward hook passes over a frozen layer, and its backward hook then fails there."""
    for module in model.modules():
        for number, hook in module._backward_hooks.items():
            method = hook.func if isinstance(hook, partial) else hook
            if str(getattr(method, "__module__", "")).startswith("opacus."):
                module._backward_hooks[number] = partial(_if_trained, hook)


def _if_trained(hook: Callable[..., Any], module: nn.Module, *gradients: Any) -> Any:
    is_trained = any(parameter.requires_grad for parameter in module.parameters())
    return hook(module, *gradients) if is_trained else None

"""Calling a model on a batch of any form, and finding the tensors in what it returns."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Inputs = Any
"""A batch: one tensor, a tuple of positional arguments, or a mapping of keyword arguments."""


def call(model: Callable[..., Any], inputs: Inputs, **more: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**{**inputs, **more})
    return model(*inputs, **more) if isinstance(inputs, tuple | list) else model(inputs, **more)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The same structure, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping) and not isinstance(value, dict):  # a tokenizer's BatchEncoding
        value = dict(value)
    return tree_map_only(Tensor, change, value)


def tensors_in(value: Any, depth: int = 6) -> Iterator[Tensor]:
    """The tensors in a value, looking into containers and the attributes of objects."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type):
        if not isinstance(value, tuple | list):
            fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            value = fields.values()
        for item in value:
            yield from tensors_in(item, depth - 1)


def field_of(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def placer(model: nn.Module) -> Callable[[Inputs], Inputs]:
    """A function that moves a batch to the model's device, and to its type if that is bf16."""
    first = next(model.parameters(), torch.empty(0))
    device, is_bf16 = first.device, first.dtype == torch.bfloat16

    def place(tensor: Tensor) -> Tensor:
        narrow = is_bf16 and tensor.is_floating_point()
        return tensor.to(device, torch.bfloat16 if narrow else None)

    return lambda inputs: map_tensors(place, inputs)


def widened(output: Any) -> Any:
    """An output with its bf16 tensors as float32, which is what losses and metrics expect."""
    if not any(tensor.dtype == torch.bfloat16 for tensor in tensors_in(output)):
        return output
    return map_tensors(lambda t: t.float() if t.dtype == torch.bfloat16 else t, output)


def takes_labels(model: nn.Module) -> bool:
    """Whether the model computes its own loss when given `labels`, as Hugging Face's do."""
    inner: Any = model
    if hasattr(type(model), "get_base_model"):  # PEFT's wrapper passes any keyword on
        inner = inner.get_base_model()
    return "labels" in inspect.signature(type(inner).forward).parameters


def same_outputs(first: Any, second: Any, tolerance: float) -> bool:
    ours, theirs = list(tensors_in(first)), list(tensors_in(second))
    return (
        type(first) is type(second)
        and [tensor.shape for tensor in ours] == [tensor.shape for tensor in theirs]
        and all(
            torch.allclose(a.float(), b.float(), tolerance, tolerance) for a, b in zip(ours, theirs)
        )
    )


def describe(inputs: Inputs) -> str:
    """A batch's form, for a message."""
    if isinstance(inputs, Tensor):
        kind = str(inputs.dtype).removeprefix("torch.")
        return f"{kind} inputs of shape {tuple(inputs.shape[1:])}"
    if isinstance(inputs, Mapping):
        return f"the keyword inputs {', '.join(map(str, inputs))}"
    return f"{len(inputs)} positional inputs"

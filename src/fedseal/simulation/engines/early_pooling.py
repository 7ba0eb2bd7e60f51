"""Max-pooling done before the BatchNorm and the ReLU that a model puts ahead of it.

With positive scales, BatchNorm and ReLU keep the order of values. So they can follow the pooling,
and work on a quarter as many values. Only the statistics need the whole image.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from fedseal.models.calls import Inputs, call, tensors_in


def layers_before_pooling(model: nn.Module, example: Inputs) -> list[str]:
    """The convolutions and BatchNorms whose output goes only to max-pooling, or a ReLU before it.

    It runs the model, which must be a private copy.
    """
    nodes: list[tuple[str, Any]] = []
    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in model.named_modules():
            is_norm = type(layer) is nn.BatchNorm2d and layer.affine and layer.track_running_stats
            if (is_norm or type(layer) is nn.Conv2d) and not layer._forward_hooks:
                hook = layer.register_forward_hook(
                    lambda _, __, output, name=name: nodes.append((name, output.grad_fn))
                )
                hooks.enter_context(hook)
        ends = [tensor.grad_fn for tensor in tensors_in(call(model.train(), example))]
    edges = [*_edges(ends), *((end, None) for end in ends)]
    uses, user_of = Counter(source for source, _ in edges), dict(edges)

    def is_pooled(node: Any) -> bool:
        user = user_of[node] if node is not None and uses[node] == 1 else None
        kind = type(user).__name__
        return is_pooled(user) if kind.startswith("Relu") else kind.startswith("MaxPool2D")

    others = {name for name, node in nodes if not is_pooled(node)}
    return sorted({name for name, _ in nodes} - others)


def _edges(ends: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Each node of the autograd graph with each node that uses its result."""
    waiting, seen = list(ends), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            for source, _ in node.next_functions:
                yield source, node
                waiting.append(source)


@dataclass(eq=False)
class Deferred:
    """Stands for a layer's output until it is max-pooled. Any other use computes it."""

    compute: Callable[[], Tensor]
    compute_pooled: Callable[..., Tensor]
    """Takes the arguments of `max_pool2d` that follow its input."""
    computed: Tensor | None = None

    def tensor(self) -> Tensor:
        if self.computed is None:
            self.computed = self.compute()
        return self.computed

    def relu(self, inplace: bool = False) -> "Deferred | Tensor":
        if self.computed is not None:
            return F.relu(self.computed, inplace)
        whole, pooled = self.compute if inplace else self.tensor, self.compute_pooled
        result = self if inplace else replace(self)
        result.compute = lambda: whole().relu()
        result.compute_pooled = lambda *window, **more: pooled(*window, **more).relu_()
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = dict(kwargs or {}), args[0] if args else None
        if isinstance(first, cls) and first.computed is None:
            if func in (F.relu, torch.relu):
                return first.relu(*args[1:], **kwargs)
            if func is F.max_pool2d and not kwargs.pop("return_indices", False):
                return first.compute_pooled(*args[1:], **kwargs)
        args, kwargs = tree_map_only(cls, cls.tensor, (args, kwargs))
        return func(*args, **kwargs)


def defer_output(_: nn.Module, __: Any, images: Tensor) -> Deferred:
    """A convolution's forward hook."""
    return Deferred(lambda: images, partial(F.max_pool2d, images))


def deferred_norm(layer: nn.BatchNorm2d, images: Tensor) -> Deferred | Tensor:
    """In place of a BatchNorm layer's `forward`."""
    is_plain = images.dtype == layer.weight.dtype == torch.float32
    is_plain &= images.is_contiguous(memory_format=torch.channels_last)
    plain = partial(nn.BatchNorm2d.forward, layer)
    if not (is_plain and layer.momentum is not None and layer.weight.detach().min() > 0):
        return plain(images)
    if not layer.training:
        return Deferred(
            partial(plain, images), lambda *a, **k: plain(F.max_pool2d(images, *a, **k))
        )
    assert layer.num_batches_tracked is not None
    layer.num_batches_tracked.add_(1)
    statistics = torch.batch_norm_update_stats(
        images.detach(), layer.running_mean, layer.running_var, layer.momentum
    )

    def pooled(*window: Any, **more: Any) -> Tensor:
        pool = partial(F.max_pool2d_with_indices, images, *window, **more)
        return _PoolThenNormalise.apply(
            images, layer.weight, layer.bias, *statistics, layer.eps, pool
        )

    whole = partial(F.batch_norm, images, None, None, layer.weight, layer.bias, True, eps=layer.eps)
    return Deferred(whole, pooled)


def _by_pixel(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).flatten(1, 2)


class _PoolThenNormalise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        images: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        pool: Callable[[], tuple[Tensor, Tensor]],
    ) -> Tensor:
        pooled, places = pool()
        context.save_for_backward(images, pooled, places, weight, mean, variance)
        context.eps = eps
        return F.batch_norm(pooled, mean, variance, weight, bias, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, pooled, places, weight, mean, variance), eps = context.saved_tensors, context.eps
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        of_pooled, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, pooled, weight, mean, variance, None, None, False, eps, [True] * 3
        )
        # Through the statistics, every value has a gradient that is linear in that value.
        inverse = (variance + eps).rsqrt()
        scale = weight * inverse / -(images.numel() // len(weight))
        slope = scale * inverse * of_weight
        of_images = torch.addcmul(scale * of_bias - slope * mean, _by_pixel(images), slope)
        of_images.scatter_add_(1, _by_pixel(places), _by_pixel(of_pooled))
        of_images = of_images.unflatten(1, images.shape[2:]).permute(0, 3, 1, 2)
        return of_images, of_weight, of_bias, None, None, None, None

"""Disguises of a transformer. Each changes its weights in place, and none of its answers."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fedseal.errors import FedsealError
from fedseal.models.weights import tensors_of

_QUERY = {"query", "q_lin", "q_proj"}
_FUSED = {"c_attn", "qkv"}


@dataclass(frozen=True)
class _Layer:
    """Views of a linear layer's weight, as outputs by inputs, and of its bias."""

    weight: Tensor
    bias: Tensor | None

    @staticmethod
    def of(module: Any) -> "_Layer":
        weight = module.weight.data if isinstance(module, nn.Linear) else module.weight.data.T
        return _Layer(weight, None if module.bias is None else module.bias.data)

    def thirds(self) -> list["_Layer"]:
        biases = [None] * 3 if self.bias is None else self.bias.chunk(3)
        return [_Layer(weight, bias) for weight, bias in zip(self.weight.chunk(3), biases)]

    def reorder_outputs(self, order: Tensor, scale: Tensor | float = 1.0) -> None:
        for tensor in (self.weight.T, self.bias):
            if tensor is not None:
                tensor.copy_(tensor[..., order] * scale)

    def reorder_inputs(self, order: Tensor, scale: Tensor | float = 1.0) -> None:
        self.weight.copy_(self.weight[:, order] / scale)

    def mix_outputs(self, matrices: Tensor) -> None:
        """Each block of outputs by its own matrix."""
        for tensor in (self.weight, self.bias):
            if tensor is not None:
                blocks = tensor.reshape(*matrices.shape[:2], -1)
                tensor.copy_((matrices.to(tensor) @ blocks).view(tensor.shape))

    def unmix_inputs(self, matrices: Tensor) -> None:
        _Layer(self.weight.T, None).mix_outputs(matrices.inverse().mT)


@dataclass(frozen=True)
class _Block:
    query: _Layer
    key: _Layer
    value: _Layer
    output: _Layer
    widening: list[_Layer]
    """The feed-forward network's first layer, or its gate and then that layer."""
    narrowing: _Layer


class Transformer:
    """A model's blocks, found by the names and the order that Hugging Face and timm give them."""

    def __init__(self, model: nn.Module) -> None:
        self._model, config = model, getattr(model, "config", None)
        named = [
            (name.rpartition(".")[2], module)
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        ]
        starts = [at for at, (name, _) in enumerate(named) if name in _QUERY | _FUSED]
        heads = [getattr(module, "num_heads", None) for module in model.modules()]
        self._heads = next(filter(None, [getattr(config, "num_attention_heads", 0), *heads]), 0)
        if not starts or not self._heads:
            raise FedsealError("The model has no attention layers of a known kind.")
        self._blocks, self._in_blocks = [], set[int]()
        for start, end in pairwise([*starts, len(named)]):
            count = 4 if named[start][0] in _FUSED else 6
            count += any(name == "gate_proj" for name, _ in named[start:end])
            modules = [module for _, module in named[start : start + count]]
            layers = [_Layer.of(module) for module in modules]
            layers[:1] = layers[0].thirds() if named[start][0] in _FUSED else layers[:1]
            query, key, value, output, *widening, narrowing = layers
            self._blocks.append(_Block(query, key, value, output, widening, narrowing))
            self._in_blocks |= {id(tensor) for m in modules for tensor in m.parameters()}
        self._width = self._blocks[0].query.weight.shape[1]
        self._head_width = len(self._blocks[0].query.weight) // self._heads
        self._key_heads = len(self._blocks[0].key.weight) // self._head_width
        self._is_rotary = any("Rotary" in type(module).__name__ for module in model.modules())

    def _shared(self, of_key_heads: Tensor) -> Tensor:
        """Several query heads may share one key and value head."""
        return of_key_heads.repeat_interleave(self._heads // self._key_heads, 0)

    def permute_units(self, most_scale: float) -> None:
        """Of the feed-forward networks. Only those with a gate can be rescaled as well."""
        for block in self._blocks:
            order = torch.randperm(block.narrowing.weight.shape[1])
            *gates, widening = block.widening
            scale = _scales(order.shape, most_scale).to(widening.weight) if gates else 1.0
            for gate in gates:
                gate.reorder_outputs(order)
            widening.reorder_outputs(order, scale)
            block.narrowing.reorder_inputs(order, scale)

    def permute_heads(self, most_scale: float) -> None:
        """Reorders the heads, and reorders and rescales the units within each."""
        group, width = self._heads // self._key_heads, self._head_width
        for block in self._blocks:
            keys = torch.randperm(self._key_heads)
            queries = (keys[:, None] * group + torch.randperm(group)).flatten()
            for first, second in ((block.key, block.query), (block.value, block.output)):
                within = torch.rand(len(keys), width).argsort(1)
                scale = _scales(within.shape, most_scale).to(first.weight)
                if self._is_rotary and first is block.key:  # it turns fixed pairs of units
                    within, scale = within.sort(1)[0], scale[:, : width // 2].repeat(1, 2)
                first.reorder_outputs((keys[:, None] * width + within).flatten(), scale.flatten())
                order = (queries[:, None] * width + self._shared(within)).flatten()
                if second is block.query:
                    second.reorder_outputs(order, 1 / self._shared(scale).flatten())
                else:
                    second.reorder_inputs(order, self._shared(scale).flatten())

    def mix_heads(self, most_scale: float) -> None:
        """Multiplies each head by an invertible matrix, and its partner by the inverse."""
        for block in self._blocks:
            values, keys = self._invertible(most_scale), self._invertible(most_scale)
            if self._is_rotary:
                angles = 2 * torch.pi * torch.rand(self._key_heads, self._head_width // 2)
                cos, sin = angles.cos().diag_embed(), angles.sin().diag_embed()
                keys = torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1)
            block.value.mix_outputs(values)
            block.output.unmix_inputs(self._shared(values))
            block.key.mix_outputs(keys)
            block.query.mix_outputs(self._shared(keys).inverse().mT)

    def _invertible(self, most_scale: float) -> Tensor:
        shape = self._key_heads, self._head_width
        left, right = torch.linalg.qr(torch.randn(2, *shape, self._head_width))[0]
        return left * _scales(shape, most_scale)[:, None] @ right

    def _stream_axes(self) -> list[Tensor]:
        """A view of every tensor on the residual stream, with the stream as its last axis."""
        views = []
        for block in self._blocks:
            views += [r.weight for r in (block.query, block.key, block.value, *block.widening)]
            for writer in (block.output, block.narrowing):
                views += [writer.weight.T, *([] if writer.bias is None else [writer.bias])]
        linear = {id(m.weight) for m in self._model.modules() if isinstance(m, nn.Linear)}
        for tensor in tensors_of(self._model).values():
            if id(tensor) not in self._in_blocks and tensor.is_floating_point():
                axes = [0] if tensor.ndim == 4 else [0, 1] if id(tensor) in linear else [-1]
                axes = [axis for axis in axes if tensor.ndim and tensor.shape[axis] == self._width]
                views += [tensor.data.movedim(axis, -1) for axis in axes]
        return views

    def permute_stream(self) -> None:
        order = torch.randperm(self._width)
        for view in self._stream_axes():
            view.copy_(view[..., order])

    def rotate_stream(self) -> None:
        """RMSNorm commutes with a rotation, once its gain is folded into the layers after it."""
        model: Any = self._model
        norms = [m for m in model.modules() if type(m).__name__.endswith("RMSNorm")]
        if len(norms) != 2 * len(self._blocks) + 1:
            raise FedsealError("Only a stream that RMSNorm normalises can be rotated.")
        head = [m for m in model.modules() if isinstance(m, nn.Linear)][-1]
        head.weight = nn.Parameter(head.weight.detach().clone())  # it may be tied to the embedding
        model.config.tie_word_embeddings = False
        readers = [group for b in self._blocks for group in ([b.query, b.key, b.value], b.widening)]
        for norm, group in zip(norms, [*readers, [_Layer.of(head)]]):
            for reader in group:
                reader.weight.mul_(norm.weight.data)
        rotation = torch.linalg.qr(torch.randn(self._width, self._width))[0]
        for view in self._stream_axes():
            view.copy_(view @ rotation.to(view))
        for norm in norms:
            norm.weight.data.fill_(1)


def _scales(shape: tuple[int, ...], most: float) -> Tensor:
    """Of either sign."""
    return most ** (2 * torch.rand(shape) - 1) * (2 * torch.randint(2, shape) - 1)

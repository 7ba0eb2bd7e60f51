"""Integer and 8-bit float weights with their scales, as quantisation tools save them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedseal.formats.lazy_weights import Entries, LazyTensor


@dataclass(frozen=True)
class _Form:
    """How a tool names the parts of a layer's weight, which is (values - zero) * scale * unit."""

    values: str
    scale: str
    zero: str = ""
    unit: float = 1


_FORMS = (
    _Form("weight", "weight_scale", "weight_zero_point"),  # compressed-tensors, AutoFP8, ModelOpt
    _Form("weight", "weight_scale_inv"),  # FP8 in blocks; it multiplies, despite its name
    _Form("weight", "scale_weight"),  # ComfyUI
    _Form("weight", "weight_scales"),  # EETQ
    _Form("weight", "SCB", unit=1 / 127),  # bitsandbytes
    _Form("weight._data", "weight._scale"),  # quanto
    _Form("_weight_qdata", "_weight_scale", "_weight_zero_point"),  # torchao
)
_PACKED = ("qweight", "weight_packed", "weight.absmax", "weight._data._data")
_USUAL_BLOCK = 128


def dequantised(entries: Entries, config: Mapping[str, Any]) -> Entries:
    found = dict(entries)
    for name, entry in entries.items():
        for form in _FORMS:
            layer = name.removesuffix(form.values)
            if f".{name}".endswith(f".{form.values}") and layer + form.scale in found:
                del found[name]
                scale, zero = found.pop(layer + form.scale), found.pop(layer + form.zero, None)
                restored = scaled(entry, scale, zero, form.unit, _block(config))
                found[f"{layer}weight"] = replace(
                    restored, read=partial(_if_narrow, entry, restored)
                )
                break
    packed = next((name for name in found if name.endswith(_PACKED)), None)
    for name, entry in found.items():
        if name.endswith(_PACKED) or (
            name.endswith("weight") and entry.integer and entry.shape[1:]
        ):
            doubt = f"{name} holds integers, and their scales were not found."
            if packed:
                doubt = f"{packed} is packed in fewer than 8 bits. Convert the model to floats."
            found[name] = replace(entry, doubt=doubt)
    return found


def _if_narrow(stored: LazyTensor, restored: LazyTensor) -> Tensor:
    """A model that was calibrated but not yet converted has scales beside its plain floats."""
    values = stored.read()
    return values if values.is_floating_point() and values.element_size() > 1 else restored.read()


def _block(config: Mapping[str, Any]) -> Any:
    settings = config.get("quantization_config")
    return settings.get("weight_block_size") if isinstance(settings, dict) else None


def scaled(
    values: LazyTensor,
    scale: LazyTensor,
    zero: LazyTensor | None,
    unit: float = 1,
    block: Any = None,
) -> LazyTensor:
    def read() -> Tensor:
        weight = values.read().float()
        if zero:
            weight = weight - _spread(zero.read(), weight.shape, block)
        return weight * (unit * _spread(scale.read(), weight.shape, block))

    return LazyTensor(values.shape, read)


def _spread(scale: Tensor, shape: torch.Size, block: Any) -> Tensor:
    """One value for the tensor, each row, or each block, in a shape that broadcasts."""
    scale = scale.float()
    if scale.numel() == 1:
        return scale.reshape(())
    scale = scale.reshape(*scale.shape, *[1] * (len(shape) - scale.ndim))
    for axis, (count, size) in enumerate(zip(scale.shape, shape, strict=True)):
        if count not in (1, size):
            length = block[axis] if block else _USUAL_BLOCK if size % count else size // count
            if -(-size // length) != count:
                raise ValueError(f"{count} scales do not cover {size} values")
            scale = scale.index_select(axis, torch.arange(size) // length)
    return scale

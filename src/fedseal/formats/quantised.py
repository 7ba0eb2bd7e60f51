"""Integer and 8-bit float weights with their scales, as quantisation tools save them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedseal.formats.lazy_weights import Entries, LazyTensor
from fedseal.formats.packed import unpacked
from fedseal.formats.rearranging import rows_of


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
    _Form("weight.qdata", "weight.scale", "weight.zero_point"),  # torchao, in a pickle
)
_PACKED = ("qweight", "weight_packed", "weight.absmax", "weight._data._data")
_USUAL_BLOCK = 128


def dequantised(entries: Entries, config: Mapping[str, Any]) -> Entries:
    entries = unpacked(entries, config)
    found = dict(entries)
    for name, entry in entries.items():
        for form in _FORMS:
            layer = name.removesuffix(form.values)
            if f".{name}".endswith(f".{form.values}") and layer + form.scale in found:
                del found[name]
                scale, zero = found.pop(layer + form.scale), found.pop(layer + form.zero, None)
                restored = scaled(entry, scale, zero, form.unit, _block(config))
                # A model that was calibrated but not yet converted has scales beside plain floats.
                is_plain = not entry.integer and entry.dtype and entry.dtype.itemsize > 1
                found[f"{layer}weight"] = entry if is_plain else restored
                break
    packed = next((name for name in found if name.endswith(_PACKED)), None)
    for name, entry in found.items():
        if name.endswith(_PACKED) or (
            name.endswith("weight") and entry.integer and entry.shape[1:]
        ):
            doubt = f"{name} holds integers, and their scales were not found."
            if packed:
                doubt = (
                    f"{packed} is damaged, or packed in a way that fedseal does not read. Convert "
                    "the model to floats."
                )
            found[name] = replace(entry, doubt=doubt)
    return found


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
    def restored(stored: Tensor, start: int) -> Tensor:
        weight, rows = stored.float(), slice(start, start + len(stored) if stored.ndim else None)
        if zero:
            weight = weight - _spread(zero.read(), values.shape, block, rows)
        return weight * (unit * _spread(scale.read(), values.shape, block, rows))

    def read_rows(start: int, stop: int) -> Tensor:
        return restored(rows_of(values, start, stop), start)

    if values.read_range and len(values.shape) == 2 and values.size:
        return LazyTensor.from_rows(values.shape, read_rows, dtype=torch.float32)
    return LazyTensor(values.shape, lambda: restored(values.read(), 0))


def _spread(scale: Tensor, shape: tuple[int, ...], block: Any, rows: slice) -> Tensor:
    """One value for the tensor, each row, or each block, in a shape that broadcasts to the rows."""
    scale = scale.float()
    if scale.numel() == 1:
        return scale.reshape(())
    scale = scale.reshape(*scale.shape, *[1] * (len(shape) - scale.ndim))
    for axis, (count, size) in enumerate(zip(scale.shape, shape, strict=True)):
        if count != 1:
            length = _USUAL_BLOCK if size % count else size // count
            length = block[axis] if block and count != size else length
            if -(-size // length) != count:
                raise ValueError(f"{count} scales do not cover {size} values")
            places = torch.arange(size)[slice(None) if axis else rows]
            scale = scale.index_select(axis, places // length)
    return scale

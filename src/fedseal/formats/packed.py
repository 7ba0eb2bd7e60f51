"""Weights of fewer than 8 bits: GPTQ, AWQ, bitsandbytes, MLX and compressed-tensors.

Each form is decoded a few rows at a time, and no stated size reaches a compiled kernel.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedseal.formats.lazy_weights import PIECE_VALUES, Entries, LazyTensor, ReadRange
from fedseal.formats.rearranging import rows_of

Settings = Mapping[str, Any]
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_FOUR_BIT_FLOATS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_MLX_GROUPS = (64, 32, 128)  # its default first
_NF4_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_MAX_STATE_BYTES = 1 << 12
# The longest first, since some end in others.
_PARTS = (
    *_NF4_STATES,
    *("weight.nested_quant_map", "weight.nested_absmax", "weight.quant_map", "weight.absmax"),
    *("weight_packed", "weight_scale", "weight_global_scale", "weight_zero_point", "weight_shape"),
    *("weight_g_idx", "qweight", "qzeros", "g_idx", "scales", "biases", "weight"),
)


def unpacked(entries: Entries, config: Settings) -> Entries:
    """A layer whose parts fit no form, or do not fit together, stays as it is stored."""
    layers: dict[str, Entries] = defaultdict(dict)
    for name, entry in entries.items():
        if part := next((p for p in _PARTS if f".{name}".endswith(f".{p}")), None):
            layers[name.removesuffix(part)][part] = entry
    found = dict(entries)
    mlx_group = _mlx_group(layers, entries)
    for layer, parts in layers.items():
        with suppress(KeyError, ValueError, TypeError, IndexError, ArithmeticError, RuntimeError):
            if "qweight" in parts:
                weight = _gptq_or_awq(parts, _settings(config, "quantization_config"))
            elif "weight_packed" in parts:
                weight = _compressed_tensors(parts)
            elif "weight.absmax" in parts:
                weight = _bitsandbytes(parts)
            elif "scales" in parts:
                overall = _settings(config, "quantization")
                own = {"group_size": mlx_group, **overall, **_settings(overall, layer[:-1])}
                weight = _mlx(parts, own)
            else:
                continue
            for part in parts:
                del found[layer + part]
            found[f"{layer}weight"] = weight
    return found


def _settings(config: Settings, name: str) -> Settings:
    return config[name] if isinstance(config.get(name), dict) else {}


def _require(*conditions: object) -> None:
    if not all(conditions):
        raise ValueError("the parts do not fit together")


def _codes(words: Tensor, bits: int) -> Tensor:
    """Each row is a stream of bits, lowest first, which this cuts into numbers."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        return ((data[..., None] >> shifts) & (2**bits - 1)).flatten(-2)
    starts = torch.arange(data.shape[-1] * 8 // bits) * bits
    padded = F.pad(data, (0, 1)).int()
    pairs = padded[..., starts // 8] | padded[..., starts // 8 + 1] << 8
    return ((pairs >> (starts % 8).int()) & (2**bits - 1)).byte()


def _by_rows(shape: tuple[int, ...], decode: ReadRange, width: int | None = None) -> LazyTensor:
    """Decoding takes several times the room of its result, so it goes in pieces."""
    row = width or shape[-1]
    step = max(PIECE_VALUES // row, 1)

    def read(start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, row, dtype=torch.float32)
        for first in range(start, stop, step):
            values[first - start :][:step] = decode(first, min(first + step, stop))
        return values

    return LazyTensor.from_rows(shape, read, row, torch.float32)


def _in_groups(scales: Tensor, width: int) -> Tensor:
    return scales.float().repeat_interleave(-(-width // scales.shape[1]), dim=1)[:, :width]


@lru_cache(maxsize=4)
def _whole(part: LazyTensor) -> Tensor:
    """The parts of the last layer stay in memory, where each range needs a little of every row."""
    return part.read()


def _gptq_or_awq(parts: Entries, settings: Settings) -> LazyTensor:
    """Both store the transposed matrix. GPTQ packs it along the inputs, and AWQ the outputs."""
    (groups, outputs), (height, width) = parts["scales"].shape, parts["qweight"].shape
    bits, is_awq = 32 * parts["qzeros"].shape[1] // outputs, width != outputs
    inputs = height if is_awq else 32 * height // bits
    _require(bits in (2, 3, 4, 8), parts["qzeros"].shape == (groups, outputs * bits / 32), inputs)
    _require(not is_awq or (bits, 8 * width) == (4, outputs), 0 < groups <= inputs)
    _require("g_idx" not in parts or parts["g_idx"].shape == (inputs,))
    is_version_2 = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))

    def along_outputs(part: str, start: int, stop: int) -> Tensor:
        first, last = start // 32, -(-stop // 32)  # 32 numbers fill whole words
        codes = _codes(_whole(parts[part])[:, first * bits : last * bits], bits)
        if is_awq:
            codes = codes.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
        return codes[:, start - 32 * first : stop - 32 * first].T

    def decode(start: int, stop: int) -> Tensor:
        zeros = along_outputs("qzeros", start, stop)
        if is_awq:
            codes = along_outputs("qweight", start, stop)
        else:
            codes = _codes(_whole(parts["qweight"])[:, start:stop].T, bits)
            zeros = zeros if is_version_2 else (zeros + 1) & (2**bits - 1)
        in_order = torch.arange(inputs) // -(-inputs // groups)
        group = _whole(parts["g_idx"]).long() if "g_idx" in parts else in_order
        scales = _whole(parts["scales"])[:, start:stop].T.float()
        return (codes.float() - zeros[:, group]) * scales[:, group]

    return _by_rows((outputs, inputs), decode)


def _bitsandbytes(parts: Entries) -> LazyTensor:
    """NF4 and FP4. The file holds the table of values, and may quantise the scales in turn."""
    (stored,) = (parts[name] for name in _NF4_STATES if name in parts)
    _require(stored.size <= _MAX_STATE_BYTES)
    state = json.loads(bytes(stored.read().tolist()))
    shape, block = tuple(map(int, state["shape"])), int(state["blocksize"])
    packed, absmax, size = parts["weight"], parts["weight.absmax"], math.prod(shape)
    word = packed.dtype.itemsize if packed.dtype else 1  # for FSDP, the bytes pose as floats
    _require(min(shape) > 0, packed.size * word == -(-size // 2), absmax.size == -(-size // block))
    _require(0 < block <= PIECE_VALUES, block % (2 * word) == 0)
    table = parts["weight.quant_map"]
    nested = _nested_scales(parts, state) if "nested_blocksize" in state else None

    def decode(start: int, stop: int) -> Tensor:
        words = block // (2 * word)
        data = packed.ranges()(start * words, min(stop * words, packed.size)).view(torch.uint8)
        codes = torch.stack([data >> 4, data & 15], dim=1).flatten()
        codes = F.pad(codes, (0, (stop - start) * block - len(codes))).view(-1, block)
        scales = nested(start, stop) if nested else absmax.ranges()(start, stop)
        return _whole(table).float()[codes.int()] * scales[:, None]

    blocks = _by_rows((absmax.size, block), decode).ranges()
    return LazyTensor.from_ranges(shape, blocks, torch.float32)


def _nested_scales(parts: Entries, state: Settings) -> Callable[[int, int], Tensor]:
    codes, table, scales = (
        parts[f"weight.{name}"] for name in ("absmax", "nested_quant_map", "nested_absmax")
    )
    block, offset = int(state["nested_blocksize"]), float(state["nested_offset"])
    _require(block > 0)

    def read(start: int, stop: int) -> Tensor:
        values = _whole(table)[codes.ranges()(start, stop).int()]
        return values * _whole(scales)[torch.arange(start, stop) // block] + offset

    return read


def _mlx_group(layers: Mapping[str, Entries], entries: Entries) -> int:
    """Without config.json, the size of a group is the one that makes layers as wide as norms."""
    lengths = {e.shape for name, e in entries.items() if name.endswith("weight")}
    counts = [
        parts["scales"].shape[-1:]
        for parts in layers.values()
        if "biases" in parts and "scales" in parts
    ]
    return max(_MLX_GROUPS, key=lambda g: sum((g * math.prod(n),) in lengths for n in counts))


def _mlx(parts: Entries, settings: Settings) -> LazyTensor:
    packed, scales, biases = parts["weight"], parts["scales"], parts.get("biases")
    _require(packed.dtype == torch.uint32, packed.shape[:-1] == scales.shape[:-1])
    _require(biases.shape == scales.shape if biases else scales.dtype == torch.uint8)
    group_bits = 32 * packed.shape[-1] / scales.shape[-1]
    # Its three kinds of small floats have fixed groups: 16 of 4 bits, and 32 of 4 or 8 bits.
    group = int(settings["group_size"]) if biases else 16 if group_bits == 64 else 32
    bits, width = int(group_bits // group), group * scales.shape[-1]
    _require(bits * group == group_bits, bits in ((2, 3, 4, 5, 6, 8) if biases else (4, 8)))

    def decode(start: int, stop: int) -> Tensor:
        codes, scale = _codes(rows_of(packed, start, stop), bits), rows_of(scales, start, stop)
        if biases:
            return codes * _in_groups(scale, width) + _in_groups(
                rows_of(biases, start, stop), width
            )
        values = _FOUR_BIT_FLOATS[codes.int()] if bits == 4 else codes.view(torch.float8_e4m3fn)
        scale = scale.view(torch.float8_e4m3fn if group == 16 else torch.float8_e8m0fnu)
        return values.float() * _in_groups(scale, width)

    return _by_rows((*packed.shape[:-1], width), decode)


def _compressed_tensors(parts: Entries) -> LazyTensor:
    packed, scales = parts["weight_packed"], parts["weight_scale"]
    if packed.dtype == torch.uint8:
        return _compressed_floats(packed, scales, parts.get("weight_global_scale"))
    _require(parts["weight_shape"].shape == (2,), packed.dtype == torch.int32)
    height, width = map(int, parts["weight_shape"].read())
    bits = next((n for n in (4, 8, 2, 3, 5, 6, 7) if -(-width * n // 32) == packed.shape[1]), 0)
    _require(bits, width > 0, packed.shape[0] == height)
    zeros, groups = parts.get("weight_zero_point"), parts.get("weight_g_idx")

    def spread(values: Tensor, start: int, stop: int) -> Tensor:
        rows = values.view(1, 1) if values.numel() == 1 else values[start:stop]
        return rows.float()[:, _whole(groups).long()] if groups else _in_groups(rows, width)

    def decode(start: int, stop: int) -> Tensor:
        codes = _codes(rows_of(packed, start, stop), bits)[:, :width].float()
        if zeros and zeros.dtype == torch.int32:  # packed along the rows, with the codes' offset
            codes -= spread(_codes(_whole(zeros).T, bits).T, start, stop)
        else:
            codes -= 2 ** (bits - 1) + (spread(_whole(zeros), start, stop) if zeros else 0)
        return codes * spread(_whole(scales), start, stop)

    return _by_rows((height, width), decode)


def _compressed_floats(
    packed: LazyTensor, scales: LazyTensor, overall: LazyTensor | None
) -> LazyTensor:
    """NVFP4 has groups of 16 and one more scale for the layer. MXFP4 has groups of 32."""
    width = 2 * packed.shape[-1]
    _require(scales.shape == (*packed.shape[:-1], width / (16 if overall else 32)), width)

    def decode(start: int, stop: int) -> Tensor:
        values = _FOUR_BIT_FLOATS[_codes(rows_of(packed, start, stop), 4).int()]
        scale = rows_of(scales, start, stop)
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        return values * _in_groups(scale, width) / (_whole(overall).float() if overall else 1)

    return _by_rows((*packed.shape[:-1], width), decode)

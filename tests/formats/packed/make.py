"""Writes the files beside it: one layer, as each library packs it.

Each file also holds `expected`: the weight that the library itself computes with. The tests need
none of these libraries. The files came from AutoGPTQ 0.7.1, AutoAWQ 0.2.9, bitsandbytes 0.51,
MLX 0.32 and compressed-tensors 0.21.
"""

import importlib.util
import sys
from collections import OrderedDict
from pathlib import Path

import bitsandbytes as bnb
import mlx.core as mx
import mlx.nn
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as compressed
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch import nn

# These two packages import much that transformers no longer has, and only their layers are needed.
for package in ("auto_gptq", "auto_gptq.quantization", "awq", "awq.modules.linear"):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))

HERE = Path(__file__).parent
ROWS, COLUMNS, GROUP = 32, 128, 32


def layer():
    torch.manual_seed(0)
    linear = nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data *= torch.linspace(0.5, 10, ROWS)[:, None]  # so that the scales matter
    return linear


def save(name, tensors, expected):
    named = {f"fc.{part}": t.detach().contiguous() for part, t in tensors.items()}
    save_file(named | {"expected": expected.half().contiguous()}, HERE / f"{name}.safetensors")


def gptq_scales(bits, groups):
    from auto_gptq.quantization.quantizer import Quantizer

    quantizer, scales, zeros = Quantizer(), [], []
    quantizer.configure(bits, perchannel=True, sym=False)
    linear = layer()
    for columns in (groups == group for group in range(COLUMNS // GROUP)):
        quantizer.find_params(linear.weight.data[:, columns], weight=True)
        linear.weight.data[:, columns] = quantizer.quantize(linear.weight.data[:, columns])
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return linear, torch.cat(scales, 1), torch.cat(zeros, 1)


def by_gptq(bits):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    groups = torch.randperm(COLUMNS).int() // GROUP  # as with desc_act
    packed = QuantLinear(bits, GROUP, COLUMNS, ROWS, False, weight_dtype=torch.float32)
    packed.pack(*gptq_scales(bits, groups), groups)
    packed.autogptq_cuda_available = False
    save(f"gptq-{bits}", packed.state_dict(), packed(torch.eye(COLUMNS)).T)


def by_awq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = gptq_scales(4, torch.arange(COLUMNS) // GROUP)
    packed = WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T, zeros.T)
    expected = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP)
    save("awq", packed.state_dict(), expected.T)


def by_bitsandbytes(name, **options):
    packed = bnb.nn.Linear4bit(COLUMNS, ROWS, bias=False, **options)
    packed.load_state_dict(layer().state_dict())
    weight = packed.to("cpu").weight
    expected = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    save(name, packed.state_dict(), expected)


def by_mlx(name, **options):
    linear = mlx.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight = mx.array(layer().weight.detach().numpy())
    packed = linear.to_quantized(**options)
    tensors = {f"fc.{part}": values for part, values in packed.parameters().items()}
    tensors["expected"] = packed(mx.eye(COLUMNS)).T.astype(mx.float16)
    tensors["norm.weight"] = mx.ones(COLUMNS)
    mx.save_safetensors(str(HERE / name), tensors, {"format": "mlx"})


def by_compressed_tensors(name, form, **options):
    model = nn.Sequential(OrderedDict(fc=layer()))
    weights = compressed.QuantizationArgs(**options)
    scheme = compressed.QuantizationScheme(targets=["Linear"], weights=weights)
    config = compressed.QuantizationConfig(config_groups={"all": scheme})
    compressed.apply_quantization_config(model, config)
    groups = model.fc.weight.data.view(ROWS, model.fc.weight_scale.shape[1], -1)
    overall = None
    if hasattr(model.fc, "weight_global_scale"):
        overall = model.fc.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), weights, overall)
    model.fc.weight_scale.data, model.fc.weight_zero_point.data = scale, zero
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=form)
    compressor.compress_model(model)
    tensors = {part: values.clone() for part, values in model.fc.state_dict().items()}
    compressor.decompress_model(model)
    save(name, tensors, model.fc.weight.data)


if __name__ == "__main__":
    save_file({"fc.weight": layer().weight.data.half()}, HERE / "floats.safetensors")
    for bits in (2, 3, 4, 8):
        by_gptq(bits)
    by_awq()
    by_bitsandbytes("nf4", quant_type="nf4", compress_statistics=False)
    by_bitsandbytes("nf4-nested", quant_type="nf4", quant_storage=torch.bfloat16)
    by_bitsandbytes("fp4-nested", quant_type="fp4")
    for bits, group in ((3, 64), (4, 64), (4, 32), (6, 128), (8, 32)):
        by_mlx(f"mlx-{bits}-in-{group}", bits=bits, group_size=group)
    for mode in ("mxfp4", "nvfp4", "mxfp8"):
        by_mlx(f"mlx-{mode}", mode=mode)
    integers = "pack-quantized"
    by_compressed_tensors("compressed-4", integers, num_bits=4, group_size=GROUP)
    by_compressed_tensors("compressed-8", integers, num_bits=8, strategy="channel")
    by_compressed_tensors("compressed-3", integers, num_bits=3, group_size=GROUP, symmetric=False)
    for name in ("nvfp4", "mxfp4"):
        scheme = compressed.preset_name_to_scheme(f"{name}A16", ["Linear"])
        by_compressed_tensors(
            f"compressed-{name}", f"{name}-pack-quantized", **dict(scheme.weights)
        )

"""Writes the files beside it: one small model, as each quantisation library saves it.

The tests need none of these libraries. The files came from bitsandbytes 0.51, optimum-quanto 0.2.7,
torchao 0.18 and compressed-tensors 0.21.
"""

from collections import OrderedDict
from pathlib import Path

import bitsandbytes as bnb
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as compressed
from compressed_tensors.quantization.utils import calculate_qparams
from optimum import quanto
from safetensors.torch import save_file
from torch import nn
from torchao import quantization as ao
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

HERE = Path(__file__).parent


def model():
    torch.manual_seed(0)
    layer = nn.Linear(64, 16)
    layer.weight.data *= torch.linspace(0.1, 10, 16)[:, None]  # so that the scales matter
    return nn.Sequential(OrderedDict(fc=layer))


def save(name, weights, metadata=None):
    tensors = {n: t.contiguous() for n, t in weights.items() if isinstance(t, torch.Tensor)}
    save_file(tensors, HERE / f"{name}.safetensors", metadata)


def by_bitsandbytes(name, layer):
    layer.load_state_dict(model().fc.state_dict())
    save(name, nn.Sequential(OrderedDict(fc=layer.to("cpu"))).state_dict())


def by_quanto(name, kind):
    quanto.quantize(small := model(), weights=kind)
    quanto.freeze(small)
    save(name, small.state_dict())


def by_torchao(name, config):
    ao.quantize_(small := model(), config)
    save(name, *flatten_tensor_state_dict(small.state_dict()))


def by_compressed_tensors(name, form, **options):
    small, weights = model(), compressed.QuantizationArgs(**options)
    scheme = compressed.QuantizationScheme(targets=["Linear"], weights=weights)
    config = compressed.QuantizationConfig(config_groups={"all": scheme})
    compressed.apply_quantization_config(small, config)
    rows, columns = small.fc.weight_scale.shape
    blocks = small.fc.weight.data.view(rows, 16 // rows, columns, -1)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights)
    small.fc.weight_scale.data, small.fc.weight_zero_point.data = scale, zero
    ModelCompressor.from_pretrained_model(small, quantization_format=form).compress_model(small)
    save(name, small.state_dict())


if __name__ == "__main__":
    save("floats", model().state_dict())
    by_bitsandbytes("bitsandbytes-int8", bnb.nn.Linear8bitLt(64, 16, has_fp16_weights=False))
    by_quanto("quanto-int8", quanto.qint8)
    by_quanto("quanto-fp8", quanto.qfloat8)
    by_quanto("quanto-packed", quanto.qint4)
    by_torchao("torchao-int8", ao.Int8WeightOnlyConfig(version=2))
    by_torchao("torchao-fp8", ao.Float8WeightOnlyConfig())
    by_compressed_tensors("compressed-int8", "int-quantized", strategy="channel", symmetric=False)
    by_compressed_tensors(
        "compressed-fp8", "float-quantized", type="float", strategy="block", block_structure=[8, 16]
    )

"""ONNX files, from both of PyTorch's exporters: their weights, their outputs and their hash."""

import shutil

import onnx
import pytest
import torch
from torch import nn

import fedseal
from fedseal import CannotCheck
from fedseal.suspects.opening import open_suspect

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = torch.zeros(4, 1, 12, 12)


class Network(nn.Module):
    """Exporters fold its first layer, transpose and rename the next three, and keep the last."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8))
        self.stem[1].running_var.uniform_(0.5, 2)
        self.blocks = nn.Sequential(nn.Linear(10, 48), nn.Linear(48, 48), nn.Linear(48, 48, False))
        for block in self.blocks[:2]:
            block.bias.data.fill_(0.1)  # equal tensors are stored once
        self.head = nn.Linear(48, 10)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images).relu()).mean((1, 2)))


def exported(model, folder, dynamo=False):
    torch.onnx.export(model.eval(), (IMAGES,), folder / "model.onnx", dynamo=dynamo, verbose=False)
    return folder / "model.onnx"


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_weights_verify_and_are_traced(mark_in, tmp_path, dynamo):
    weights = (model := Network()).state_dict()
    own, stranger = mark_in(weights, "blocks.1.weight", "blocks.2.weight", "head.weight")
    _, stranger_in_stem = mark_in(weights, "stem.0.weight")
    keeper = fedseal.Fingerprinter(tmp_path / "keys", strength=0.1)
    model.load_state_dict([keeper.issue(weights, to=name) for name in ("north", "south")][1])
    file = exported(model, tmp_path, dynamo)
    assert fedseal.verify(file, own).match_rate == 1 and not fedseal.verify(file, stranger)
    assert list(fedseal.trace(file, tmp_path / "keys").recipients) == ["south"]
    with pytest.raises(CannotCheck, match="folded a normalisation"):
        fedseal.verify(file, stranger_in_stem)


@pytest.mark.parametrize("per_channel", [False, True])
def test_weights_that_onnx_runtime_quantised(tmp_path, per_channel):
    from onnxruntime.quantization import quantize_dynamic

    model, small = Network(), tmp_path / "small.onnx"
    quantize_dynamic(exported(model, tmp_path), small, per_channel=per_channel)
    layers = {name: t for name, t in model.state_dict().items() if t.ndim == 2}
    (found,) = open_suspect(small).copies(layers)
    torch.testing.assert_close(dict(found), layers, atol=0.005, rtol=0)


class Served(nn.Module):
    """A model as it is deployed, with its scores second."""

    def __init__(self, model, largest):
        super().__init__()
        self.model, self.largest = model, largest

    def forward(self, images):
        return images.flatten(1)[:, :10], self.model(images / self.largest)


@pytest.mark.parametrize("largest", [1, 255])
def test_scores_that_come_second_from_inputs_of_either_range(challenged, tmp_path, largest):
    own, model = challenged()
    file = exported(Served(model, largest), tmp_path)
    verdict = fedseal.verify(file, own)
    assert verdict.match_rate == 1 and verdict.tries >= 2
    assert not fedseal.verify(file, challenged(2)[0])


def test_the_hash_covers_the_data_file(challenged, tmp_path):
    for number in (1, 2):
        (folder := tmp_path / str(number)).mkdir()
        file = exported(challenged(number)[1], folder)
        onnx.save(onnx.load(file), file, save_as_external_data=True, location="model.onnx.data")
    shutil.copy(tmp_path / "1/model.onnx", file)
    first, second = (fedseal.verify(tmp_path / n / "model.onnx", challenged()[0]) for n in "12")
    assert first.suspect_sha256 != second.suspect_sha256 and first and not second
    (folder / "model.onnx.data").unlink()
    with pytest.raises(CannotCheck, match=r"model\.onnx\.data, which is missing"):
        open_suspect(file)
    outside = onnx.load(file, load_external_data=False)
    outside.graph.initializer[0].external_data[0].value = "../1/model.onnx.data"
    file.write_bytes(outside.SerializeToString())
    with pytest.raises(CannotCheck, match="outside its folder"):
        open_suspect(file)

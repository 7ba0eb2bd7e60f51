"""Checkpoints that hold objects of any class. Their tensors are read, and nothing is run."""

import io
import pickle
import sys
from collections import OrderedDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import fedseal
from fedseal.formats.files.pickles import read_pickle
from fedseal.suspects.opening import open_suspect

pytestmark = pytest.mark.filterwarnings("ignore")
PICKLED = Path(__file__).parent / "pickled"
Pair = namedtuple("Pair", "weights epoch")


@pytest.mark.parametrize("name", ["ultralytics.pt", "lightning.ckpt"])
def test_a_real_library_s_checkpoint_gives_its_state_dict(name):
    expected = load_file((PICKLED / name).with_suffix(".safetensors"))
    (found,) = open_suspect(PICKLED / name).copies(expected)
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)
    assert not {"ultralytics", "lightning", "omegaconf"} & sys.modules.keys()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.head = (
            nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128)),
            nn.Linear(128, 64),
        )
        self.options = {"parent": [self], (1, 2): {3, 4}}


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickled_module_is_traced_and_none_of_its_code_is_run(tmp_path, protocol, is_zip):
    model, keeper = Net(), fedseal.Fingerprinter(tmp_path / "keys")
    model.trap = Trap(tmp_path / "ran")
    unmarked = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    for weights, named in ((keeper.issue(unmarked, to="north"), ("north",)), (unmarked, ())):
        model.load_state_dict(weights)
        for content in (model, {"model": None, "ema": model}, Pair(model.state_dict(), 3)):
            torch.save(content, tmp_path / "best.pt", **options)
            assert fedseal.trace(tmp_path / "best.pt", tmp_path / "keys").recipients == named
    torch.save(model, tmp_path / "best.pt", **options)
    assert list(open_suspect(tmp_path / "best.pt").weights) == list(unmarked)
    assert not (tmp_path / "ran").exists()


def test_each_kind_of_tensor_has_the_values_that_torch_gives_it(tmp_path):
    matrix, scales = torch.randn(6, 8), torch.rand(8) / 20 + 0.02
    with_attribute = matrix.clone()
    with_attribute.note = "any"
    tensors = {
        "view": matrix[2:, 1::2],
        "later rows": matrix[3:],
        "transposed": matrix.T,
        "expanded": matrix[0].expand(3, 8),
        "channels last": torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
        "number": torch.tensor(3),
        "parameter": nn.Parameter(matrix.bfloat16()),
        "with attribute": with_attribute,
        "fp8": matrix.to(torch.float8_e4m3fn),
        "coordinates": matrix.relu().to_sparse(),
        "compressed rows": matrix.relu().to_sparse_csr(),
        "per tensor": torch.quantize_per_tensor(matrix, 0.05, 100, torch.quint8),
        "per column": torch.quantize_per_channel(matrix, scales, torch.arange(8), 1, torch.qint8),
    }
    arrays = {"array": matrix.numpy(), "fortran": np.asfortranarray(matrix.numpy(), ">f8")}
    others = {"meta": matrix.to("meta"), "empty": matrix[:0], "complex": matrix * 1j}
    torch.save(OrderedDict(tensors | arrays | others), tmp_path / "all.pt")
    found = open_suspect(tmp_path / "all.pt").weights
    assert list(found) == [*tensors, *arrays]
    for name, tensor in (tensors | dict.fromkeys(arrays, matrix)).items():
        expected = (tensor.dequantize() if tensor.is_quantized else tensor).to_dense().float()
        torch.testing.assert_close(found[name].float(), expected, msg=name)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = st.text(max_size=9) | st.integers(-99, 99)


@given(
    st.recursive(
        LEAVES,
        lambda s: st.lists(s) | st.lists(s).map(tuple) | st.dictionaries(KEYS, s),
        max_leaves=12,
    ),
    st.integers(2, 5),
)
def test_plain_data_is_read_as_pickle_reads_it(content, protocol):
    file = io.BytesIO(pickle.dumps([content, content], protocol))
    assert read_pickle(file, lambda *_: None, lambda _: None) == [content, content]

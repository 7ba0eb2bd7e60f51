"""A tensor that is read or written in pieces is the same as one that is read or written whole."""

import io
import random

import pytest
import torch
from safetensors.torch import save, save_file

from fedseal.errors import CannotCheck
from fedseal.formats.files.safetensors_file import DTYPES, write_tensors
from fedseal.formats.files.table import read_file
from fedseal.formats.lazy_weights import LazyTensor, LazyWeights, in_memory


def test_pieces_are_written_as_the_library_writes_the_whole():
    codes = ["BOOL", "F32", "I64", "BF16", "F16", "U8", "F64", "F8_E4M3", "I32", "I8", "I16"]
    tensors = {f"é{code[::-1]}": (4 * torch.rand(3, 5)).to(DTYPES[code]) for code in codes}
    tensors |= {"a": torch.tensor(1.0), "b": torch.zeros(0, 3), "large": torch.rand(1100, 1000)}
    for metadata in ({}, {"format": 'p"t\n'}):
        file = io.BytesIO()
        write_tensors(file, {name: in_memory(t) for name, t in tensors.items()}, metadata)
        assert file.getvalue() == save(tensors, metadata or None)


def test_any_range_has_the_values_of_the_whole(tmp_path):
    tensor = torch.randn(7, 5, 11).bfloat16()
    save_file({"first": torch.rand(3), "weight": tensor}, tmp_path / "model.safetensors")
    entries = [
        read_file(tmp_path / "model.safetensors").entries["weight"],
        LazyTensor.from_rows((7, 5, 11), lambda first, stop: tensor.view(-1, 11)[first:stop]),
        in_memory(tensor.transpose(0, 2).contiguous().transpose(0, 2)),
        in_memory(tensor),
    ]
    for entry in entries:
        assert torch.equal(entry.read(), tensor)
        assert torch.equal(torch.cat(list(entry.pieces(17))), tensor.flatten())
        for _ in range(50):
            start, stop = sorted(random.sample(range(tensor.numel() + 1), 2))
            assert torch.equal(entry.ranges()(start, stop), tensor.flatten()[start:stop])


def test_a_file_that_shrinks_while_it_is_read_is_damaged(tmp_path):
    save_file({"weight": torch.rand(100, 100)}, file := tmp_path / "model.safetensors")
    weights = LazyWeights(read_file(file).entries)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(CannotCheck, match="cut short"):
        weights.ranges("weight")(5000, 6000)

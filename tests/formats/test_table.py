"""A format is one entry in the table, and one mapping reads safetensors files."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import fedseal
from fedseal import CannotCheck
from fedseal.formats.files import table
from fedseal.formats.files.checkpoint import from_checkpoint
from fedseal.formats.files.file_format import FileFormat
from fedseal.formats.files.safetensors_file import open_tensors
from fedseal.formats.lazy_weights import LazyWeights


def read_lists(path):
    lists = json.loads(path.read_text().removeprefix("LISTS"))
    return from_checkpoint({name: torch.tensor(rows) for name, rows in lists.items()}, path)


LISTS = FileFormat("list", (".lists",), lambda header: header.start[:5] == b"LISTS", read_lists)


@pytest.mark.parametrize("place", ["model/any name", "model", "model.zip"])
def test_one_entry_makes_a_format_readable_everywhere(mark_in, tmp_path, monkeypatch, place):
    weights = {"fc.weight": torch.randn(32, 32)}
    own, other = mark_in(weights, "fc.weight")
    (tmp_path / "model").mkdir()
    lists = json.dumps({"fc.weight": weights["fc.weight"].tolist()})
    (tmp_path / "model" / "any name").write_text(f"LISTS{lists}")
    shutil.make_archive(tmp_path / "model", "zip", tmp_path / "model")
    with pytest.raises(CannotCheck, match="weights file"):
        fedseal.verify(tmp_path / place, own)
    monkeypatch.setattr(table, "FORMATS", [*table.FORMATS, LISTS])
    assert fedseal.verify(tmp_path / place, own) and not fedseal.verify(tmp_path / place, other)


def test_opened_tensors_are_exact_and_outlast_their_file(tmp_path):
    stored = {
        "a/attention.bias": torch.full((2, 2), -torch.inf),
        "a/phases": torch.ones(2, dtype=torch.complex64),
        "b/steps": torch.tensor(3),
    }
    save_file(stored, tmp_path / "model", {"alias": "b/steps"})
    tensors, metadata = open_tensors(tmp_path / "model")
    (tmp_path / "model").unlink()
    torch.testing.assert_close(dict(tensors), stored, rtol=0, atol=0)
    assert metadata == {"alias": "b/steps"}
    assert tensors.under("a/")["attention.bias"].isinf().all() and len(tensors.under("a/")) == 2
    with pytest.raises(CannotCheck, match="infinite"):
        LazyWeights.of(tensors)["a/attention.bias"]

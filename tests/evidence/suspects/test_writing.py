"""A changed model is written in the form that it came in, or not at all."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from fedseal import FedsealError
from fedseal.evidence.suspects import save_like

CHANGED = {"fc.weight": torch.ones(16, 64)}


def test_a_safetensors_file_keeps_its_names_types_and_metadata(tmp_path):
    stored = {"module.fc.weight": torch.zeros(16, 64).half(), "module.fc.bias": torch.rand(16)}
    save_file(stored, source := tmp_path / "model.safetensors", {"format": "pt"})
    before = source.read_bytes()
    with safe_open(save_like(source, CHANGED, tmp_path / "out"), "pt") as file:
        found = {name: file.get_tensor(name) for name in stored}
        assert file.metadata() == {"format": "pt"} and source.read_bytes() == before
    assert found["module.fc.weight"].dtype == torch.float16 and found["module.fc.weight"].all()
    assert torch.equal(found["module.fc.bias"], stored["module.fc.bias"])


def test_a_checkpoint_keeps_what_lies_beside_the_weights(tmp_path):
    beside = {"best": np.float64(0.9), "data": Path("data"), "epoch": 3}
    torch.save({"state_dict": {"fc.weight": torch.zeros(16, 64)}, **beside}, tmp_path / "last.ckpt")
    written = save_like(tmp_path / "last.ckpt", CHANGED, tmp_path / "out")
    found = torch.load(written, weights_only=False)
    assert found.pop("state_dict")["fc.weight"].all() and found == beside


def test_what_cannot_be_written_leaves_no_file(tmp_path):
    np.savez(arrays := tmp_path / "model.npz", **{"fc.weight": np.zeros((16, 64))})
    quantised = Path(__file__).parent / "quantised/quanto-int8.safetensors"
    for source, folder, cause in (
        (arrays, tmp_path / "out", "cannot write"),
        (quantised, tmp_path / "out", "plain floats"),
        (arrays, tmp_path, "holds the model itself"),
    ):
        with pytest.raises(FedsealError, match=cause):
            save_like(source, CHANGED, folder)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [arrays]

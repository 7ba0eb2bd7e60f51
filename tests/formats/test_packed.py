"""Weights of fewer than 8 bits, in files that their makers' own code wrote."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fedseal
from fedseal import CannotCheck
from fedseal.formats import packed
from fedseal.suspects.opening import open_suspect

PACKED = Path(__file__).parent / "packed"
FILES = sorted(file for file in PACKED.glob("*.safetensors") if file.stem != "floats")
each_file = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


@each_file
def test_it_is_read_as_its_maker_reads_it(file, monkeypatch):
    monkeypatch.setattr(packed, "PIECE_VALUES", 700)
    weights, expected = open_suspect(file).weights, load_file(file)["expected"].float()
    assert set(weights) - {"norm.weight"} == {"fc.weight", "expected"}
    torch.testing.assert_close(weights["fc.weight"], expected, rtol=4e-3, atol=1e-5)  # bf16's
    some = weights.ranges("fc.weight")(1000, 2901)
    assert torch.equal(some, weights["fc.weight"].flatten()[1000:2901])
    floats = load_file(PACKED / "floats.safetensors")["fc.weight"].float()
    assert (expected - floats).norm() < 0.4 * floats.norm()


@each_file
def test_parts_that_do_not_fit_are_refused(file, mark_in):
    own, _ = mark_in({"fc.weight": torch.randn(32, 128)}, "fc.weight")
    stored = load_file(file)
    for name in (name for name in stored if name.startswith("fc.") and len(stored[name]) > 1):
        if not name.endswith("quant_map"):
            with pytest.raises(CannotCheck):
                fedseal.verify(stored | {name: stored[name][: len(stored[name]) // 3]}, own)


def test_settings_beside_the_file_are_obeyed(tmp_path):
    def read(name, config):
        shutil.copy(PACKED / f"{name}.safetensors", tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config))
        return open_suspect(tmp_path).weights["fc.weight"]

    stored = load_file(PACKED / "gptq-4.safetensors")
    first = read("gptq-4", {})
    second = read("gptq-4", {"quantization_config": {"checkpoint_format": "gptq_v2"}})
    torch.testing.assert_close(second - first, stored["fc.scales"].T[:, stored["fc.g_idx"]])
    own = {"quantization": {"group_size": 64, "bits": 2, "fc": {"group_size": 32, "bits": 4}}}
    assert read("mlx-4-in-32", own).shape == (32, 128)
    assert read("mlx-4-in-32", {"quantization": {"group_size": 64}}).shape == (32, 256)


def as_awq(weights, pairs):
    """Each layer's inputs are scaled up, and the norm before it down. Then it is packed."""
    stored, shifts = dict(weights), 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])

    def words(codes):
        return (codes.long().unflatten(1, (-1, 8)) << shifts).sum(2).int()

    for norm, layer in pairs:
        factors = torch.randn(len(stored[norm])).mul(0.4).exp()
        stored[norm] = stored[norm] / factors
        groups = (stored.pop(f"{layer}.weight") * factors).T.unflatten(0, (-1, 32))
        scales = groups.abs().amax(1) / 7
        codes = (groups / scales[:, None]).round().flatten(0, 1) + 8
        stored[f"{layer}.qweight"], stored[f"{layer}.scales"] = words(codes), scales.half()
        stored[f"{layer}.qzeros"] = words(torch.full(scales.shape, 8))
    return {name: tensor.contiguous() for name, tensor in stored.items()}


def test_a_leak_is_traced_through_the_scales_that_awq_folds_in(tmp_path):
    unmarked = {f"fc{n}.weight": torch.randn(256, 256) for n in range(2)}
    unmarked |= {f"norm{n}.weight": torch.rand(256) + 1 for n in range(2)}
    keeper, pairs = (
        fedseal.Fingerprinter(tmp_path / "keys"),
        [(f"norm{n}.weight", f"fc{n}") for n in range(2)],
    )
    keeper.issue(unmarked, to="south")
    save_file(as_awq(keeper.issue(unmarked, to="north"), pairs), tmp_path / "leak")
    assert fedseal.trace(tmp_path / "leak", tmp_path / "keys").recipients == ("north",)
    assert not fedseal.trace(as_awq(unmarked, pairs), tmp_path / "keys")

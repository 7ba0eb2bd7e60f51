"""Checkpoints and archives that hold more, or other things, than one state_dict."""

import copy
import tracemalloc
import zipfile
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import fedseal
from fedseal import CannotCheck
from fedseal.suspects.opening import open_suspect

pytestmark = pytest.mark.filterwarnings("ignore")
QUANTISED = Path(__file__).parent / "quantised"


def network():
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 10))


def saved(folder, content):
    torch.save(content, folder / "model.pt")
    return folder / "model.pt"


TWO_COPIES = [
    lambda plain, marked: {"state_dict": plain, "state_dict_ema": marked},
    lambda plain, marked: {"model": plain, "ema": {"module": marked, "updates": 9}},
    lambda plain, marked: {"models": [plain, marked]},
    lambda plain, marked: plain | {f"teacher.{name}": t for name, t in marked.items()},
    lambda plain, marked: plain | {f"module.{name}": t for name, t in marked.items()},
]


@pytest.mark.parametrize("both", TWO_COPIES)
def test_a_second_copy_is_read_and_counted(challenged, mark_in, tmp_path, both):
    marked = network().state_dict()
    own, stranger = mark_in(marked, "3.weight")
    file = saved(tmp_path, both(network().state_dict(), marked))
    verdict = fedseal.verify(file, own)
    assert (verdict.tries, verdict.p_value) == (2, pytest.approx(2 * 0.5**64, rel=1e-9, abs=0))
    assert not fedseal.verify(file, stranger)

    (own, model), (_, plain) = challenged(1), challenged(2)
    file = saved(tmp_path, both(plain.state_dict(), model.state_dict()))
    verdict = fedseal.verify(file, own, model=plain)
    assert (verdict.matches, verdict.tries) == (64, 2)
    assert not fedseal.verify(file, challenged(3)[0], model=plain)


@pytest.mark.parametrize(
    "beside",
    [
        {"best": np.float64(0.9), "epoch": np.int64(3), "losses": np.ones(4)},
        {"data": Path("data"), "saved": datetime(2025, 1, 1)},
        {"model": {"name": "mlp", "width": 32}},
        {"model": {"name": "mlp", "mean": torch.ones(3)}},
    ],
)
def test_other_things_beside_the_weights(mark_in, tmp_path, beside):
    own, stranger = mark_in(weights := network().state_dict(), "3.weight")
    for content in (beside | {"weights": weights}, beside | {"last": weights}, beside | weights):
        file = saved(tmp_path, content)
        assert fedseal.verify(file, own).match_rate == 1 and not fedseal.verify(file, stranger)


def made_permanent(layer):
    parametrize.remove_parametrizations(layer, "weight")


NORMALISATIONS = [
    (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    (parametrizations.spectral_norm, made_permanent),
    (parametrizations.weight_norm, made_permanent),
]


@pytest.mark.parametrize(("add", "remove"), NORMALISATIONS)
def test_a_normalisation_that_was_removed_for_deployment(mark_in, add, remove):
    add((model := network().eval())[3])
    weights = model.state_dict()
    (name,) = (name for name in weights if weights[name].shape == (10, 32))
    own, stranger = mark_in(weights, name)
    with_norm = copy.deepcopy(weights)
    model(torch.ones(12))
    remove(model[3])
    assert fedseal.verify({"state_dict": {"net": model.state_dict()}}, own)
    if add.__name__ == "spectral_norm":
        assert not fedseal.verify(model, stranger)
    else:
        with pytest.raises(CannotCheck, match="rescales its rows"):
            fedseal.verify(model, stranger)
    assert torch.allclose(open_suspect(with_norm).weights["3.weight"], model[3].weight, atol=1e-6)


@pytest.mark.parametrize("add", [add for add, _ in NORMALISATIONS])
def test_plain_weights_are_queried_in_a_model_that_has_the_normalisation(challenged, add):
    own, deployed = challenged()
    trained = nn.Sequential(nn.Flatten(), add(nn.Linear(144, 10)))
    assert fedseal.verify(deployed.state_dict(), own, model=trained).match_rate == 1


def by_flower(model, path):
    np.savez(path, *(tensor.numpy() for tensor in model.state_dict().values()))


ARCHIVES = {
    "script.pt": lambda model, path: torch.jit.script(model).save(path),
    "traced.pt": lambda model, path: torch.jit.trace(model, torch.ones(1, 12)).save(path),
    "round-3.npz": by_flower,
    "named.npz": lambda model, path: np.savez_compressed(path, **model.state_dict()),
    "old.pth": lambda model, path: torch.save(
        model.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "exported.pt2": lambda model, path: torch.export.save(
        torch.export.export(model, (torch.ones(1, 12),)), path
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n in ("traced.pt", "exported.pt2")))
        for n in ARCHIVES
    ],
)
def test_an_intact_archive_is_read_and_a_cut_one_refused(mark_in, tmp_path, name):
    own, stranger = mark_in((model := network()).state_dict(), "2.weight", "3.weight")
    ARCHIVES[name](model, file := tmp_path / name)
    assert fedseal.verify(file, own).match_rate == 1 and not fedseal.verify(file, stranger)
    file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(CannotCheck, match="truncated"):
        fedseal.verify(file, own)


def test_unnamed_arrays_of_one_shape_are_each_a_try(mark_in, tmp_path):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    own, _ = mark_in(model.state_dict(), "1.weight")
    by_flower(model, tmp_path / "round-1.npz")
    verdict = fedseal.verify(tmp_path / "round-1.npz", own)
    assert (verdict.match_rate, verdict.tries) == (1, 3)


@pytest.mark.parametrize("name", ["wrong.pt", "wrong.safetensors", "wrong.onnx", "wrong.npz"])
@pytest.mark.parametrize("start", [b"", b"PK\x03\x04", b"\x08\x07", b"\x10\0\0\0\0\0\0\0{"])
def test_a_wrong_file_of_8_gb_is_refused_unread(challenged, tmp_path, name, start):
    with (tmp_path / name).open("wb") as file:
        file.write(start)
        file.truncate(8 << 30)  # sparse, so that it takes no room
    own, _ = challenged()
    tracemalloc.start()
    try:
        with pytest.raises(CannotCheck, match="truncated"):
            fedseal.verify(tmp_path / name, own)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
        (tmp_path / name).unlink()


def test_other_files_are_named_for_what_they_are(tmp_path):
    (tmp_path / "model.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat.jpg", "")
    np.savez(tmp_path / "objects.npz", np.array([{}], dtype=object))
    causes = {
        "model.bin": "Git LFS",
        "photos.zip": "holds no weights",
        "objects.npz": "Python objects",
    }
    for name, cause in causes.items():
        with pytest.raises(CannotCheck, match=cause):
            open_suspect(tmp_path / name)


@pytest.mark.parametrize("file", sorted(QUANTISED.glob("*8.safetensors")), ids=lambda f: f.stem)
def test_eight_bits_are_read_with_their_scales(file):
    floats = load_file(QUANTISED / "floats.safetensors")
    (found,) = open_suspect(file).copies(floats)
    error = (found["fc.weight"] - floats["fc.weight"]).norm() / floats["fc.weight"].norm()
    assert error < (0.03 if "fp8" in file.name else 0.005)
    assert torch.equal(found.ranges("fc.weight")(500, 700), found["fc.weight"].flatten()[500:700])


def test_an_unknown_packing_could_not_be_checked(mark_in):
    own, _ = mark_in(load_file(QUANTISED / "floats.safetensors"), "fc.weight")
    with pytest.raises(CannotCheck, match="packed in a way that fedseal does not read"):
        fedseal.verify(QUANTISED / "quanto-packed.safetensors", own)


def test_scales_are_neither_missed_nor_applied_to_plain_floats(mark_in, tmp_path):
    floats = load_file(QUANTISED / "floats.safetensors")
    calibrated = open_suspect(floats | {"fc.weight_scale": torch.rand(16, 1)})
    assert torch.equal(calibrated.weights["fc.weight"], floats["fc.weight"])
    integers = load_file(QUANTISED / "bitsandbytes-int8.safetensors")
    save_file({"fc.weight": integers["fc.weight"]}, tmp_path / "bare.safetensors")
    with pytest.raises(CannotCheck, match="scales were not found"):
        fedseal.verify(tmp_path / "bare.safetensors", mark_in(floats, "fc.weight")[1])

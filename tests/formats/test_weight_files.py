"""Weights files as thieves and tools leave them."""

import os
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import key, model_of
from torch.nn.utils import prune

import fedseal
from fedseal import CannotCheck
from fedseal.storage import tensors_to_bytes


def prefixed(prefix):
    return lambda weights: {prefix + name: tensor for name, tensor in weights.items()}


def cast(dtype):
    return lambda weights: {n: t.to(dtype) if t.ndim else t for n, t in weights.items()}


FORMS = {
    "bare.pt": dict,
    "wrapped.pth": lambda w: {"state_dict": w, "epoch": 3, "args": Namespace(lr=0.1)},
    "nested.bin": lambda w: {"model": w, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
    "unusual.pt": lambda w: {"ema": {"student": w}},
    "ddp.pt": prefixed("module."),
    "compiled.safetensors": prefixed("_orig_mod."),
    "opacus.pt": prefixed("_module."),
    "lightning.ckpt": lambda w: {"state_dict": prefixed("model._orig_mod.module.")(w)},
    "half.safetensors": cast(torch.float16),
    "bf16.PT": cast(torch.bfloat16),
}


def stored(folder, name, content):
    (save_file if name.endswith("safetensors") else torch.save)(content, folder / name)
    return folder / name


@pytest.mark.parametrize("name", FORMS)
def test_each_form_verifies_with_its_own_key_alone(robwe, sanitizer, tmp_path, name):
    file = stored(tmp_path, name, FORMS[name](load_file(robwe / "client-0.safetensors")))
    assert fedseal.verify(file, key(robwe)).match_rate == 1
    assert not fedseal.verify(file, key(robwe, 1))
    for source, verifies in (("client-0", True), ("models/undefended", False)):
        file = stored(tmp_path, name, FORMS[name](load_file(sanitizer / f"{source}.safetensors")))
        assert fedseal.verify(file, key(sanitizer), model="mlp").verified == verifies


def test_weights_left_by_torchs_pruning(robwe, tmp_path):
    model = model_of(robwe)
    prune.l1_unstructured(model.fc3, "weight", 0.5)
    assert fedseal.verify(stored(tmp_path, "pruned.pt", model.state_dict()), key(robwe))
    model.fc3.weight_mask.zero_()  # the mask counts, not only the weights under it
    assert not fedseal.verify(model.state_dict(), key(robwe))


@pytest.mark.filterwarnings("ignore")
def test_weights_left_by_torchs_quantisation(robwe, tmp_path):
    small = torch.ao.quantization.quantize_dynamic(model_of(robwe), {torch.nn.Linear})
    assert fedseal.verify(stored(tmp_path, "int8.pt", small.state_dict()), key(robwe))


@pytest.mark.parametrize("name", ["cut.safetensors", "cut.pt"])
@pytest.mark.parametrize("length", [0, 5, 2000, -7])
def test_a_truncated_file_could_not_be_checked(robwe, tmp_path, name, length):
    file = stored(tmp_path, name, load_file(robwe / "client-0.safetensors"))
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(CannotCheck, match=r"truncated|not a weights file"):
        fedseal.verify(file, key(robwe))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda w: w["fc3.weight"].fill_(torch.nan), "NaN"),
        (lambda w: w["conv1.weight"].fill_(torch.inf), "infinite"),
        (lambda w: w.pop("fc3.weight"), "no tensor named fc3.weight"),
        (lambda w: w.update({"fc3.weight": torch.ones(5, 64)}), r"shape \(5, 64\)"),
    ],
)
def test_a_damaged_model_could_not_be_checked(robwe, damage, message):
    weights = load_file(robwe / "client-0.safetensors")
    damage(weights)
    with pytest.raises(CannotCheck, match=message):
        fedseal.verify(weights, key(robwe))


def test_a_pickle_runs_no_code(robwe, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(CannotCheck, match="no named tensors"):
        fedseal.verify(stored(tmp_path, "trap.pt", {"model": Payload()}), key(robwe))
    assert not (tmp_path / "ran").exists()


def test_a_model_file_never_chooses_what_is_imported(sanitizer, tmp_path):
    code = "from fedseal.models.architectures import MLP\nbuild = lambda: MLP((1, 28, 28), 10, 128)"
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{code}")
    name, file = f"{tmp_path}/net.py:build", tmp_path / "model.safetensors"
    file.write_bytes(tensors_to_bytes(model_of(sanitizer).state_dict(), {"model": {"name": name}}))
    with pytest.raises(CannotCheck, match="--model"):
        fedseal.verify(file, key(sanitizer))
    assert not (tmp_path / "ran").exists()
    assert fedseal.verify(file, key(sanitizer), model=name) and (tmp_path / "ran").exists()


def test_a_mark_in_weights_cannot_be_checked_by_queries(robwe):
    with pytest.raises(CannotCheck, match="can only be queried"):
        fedseal.verify(lambda images: images, key(robwe))

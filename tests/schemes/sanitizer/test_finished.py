"""`sanitize`, on models that were trained without a federation."""

import json
import re

import numpy as np
import pytest
import torch
from patched import DEFENCE, SHAPE, attack_success, backdoored
from PIL import Image
from safetensors.torch import load_file, save_file
from support import assert_close, cli, sample
from torch import nn
from torch.utils.data import TensorDataset

import fedseal
from fedseal.models.architectures import MLP
from fedseal.schemes.sanitizer import distilling

NETWORK = """from fedseal.models.architectures import MLP

def build():
    return MLP((1, 28, 28), 10, 64)
"""


def defence(count=DEFENCE):
    return TensorDataset(*(part[:count] for part in sample()))


@pytest.mark.slow
def test_a_convolutional_network_loses_its_backdoor_and_keeps_its_accuracy():
    first = nn.Conv2d(1, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.ELU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.Dropout(0.2), nn.Flatten(), nn.Linear(392, 10)
    model, stages = backdoored(nn.Sequential(*first, *second), 300), []
    assert attack_success(model) > 0.9
    test = TensorDataset(*sample(test=True))
    result = fedseal.sanitize(
        model, defence(), test=test, relearning_steps=150, progress=lambda *s: stages.append(s)
    )
    assert attack_success(model) < 0.1 and result.accuracy_after > result.accuracy_before - 0.03
    assert result.found_before.is_strong and not result.found_after.is_strong
    ended = [stage for stage, done, total in stages if done == total]
    assert ended == ["Searching", "Relearning", "Searching"] and ("Relearning", 150, 150) in stages


@pytest.mark.slow
def test_the_command_writes_a_clean_model_and_overwrites_nothing(tmp_path, monkeypatch):
    model, out = backdoored(MLP(SHAPE, 10, 64), 300), tmp_path / "clean.safetensors"
    assert attack_success(model) > 0.9
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "net.py").write_text(NETWORK)
    words = ["sanitize", tmp_path / "model.safetensors", "--data", "sample", "--out", out]
    assert "--model" in cli(*words).stderr and not out.exists()
    words += ["--model", f"{tmp_path}/net.py:build"]
    with monkeypatch.context() as patched:
        patched.setattr(distilling, "erase", lambda *_: None)
        assert "A backdoor remains" in cli(*words, "--relearning-steps", 1).stderr
    assert not out.exists()
    printed = json.loads(cli(*words, "--relearning-steps", 200, "--json").stdout)
    assert printed["found_before"]["is_strong"] and not printed["found_after"]["is_strong"]
    model.load_state_dict(load_file(out))
    assert attack_success(model) < 0.1 and "exists already" in cli(*words).stderr


def test_the_command_says_what_it_read_and_names_the_class_of_a_backdoor(tmp_path):
    save_file(backdoored(MLP(SHAPE, 10, 64), 300).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "net.py").write_text(NETWORK)
    for number, (image, label) in enumerate(defence(300)):
        folder = tmp_path / "clean" / "abcdefghij"[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0]).byte().numpy()).save(folder / f"{number}.png")
    words = "--model", f"{tmp_path}/net.py:build", "--data", tmp_path / "clean"
    words += "--out", tmp_path / "clean.safetensors", "--relearning-steps", 60
    said = cli("sanitize", tmp_path / "model.safetensors", *words)
    number, name = re.search(r"before: .* class (\d) \('(.)'\)", said.stdout).groups()
    assert "abcdefghij"[int(number)] == name and "10 classes (training+test): 'a'" in said.stderr
    assert "So few images can hide" in said.stdout


@pytest.mark.parametrize(
    ("layers", "classes", "message"),
    [
        ("Linear(784, 10), Linear(10, 10)", 9, "images have 9 classes, and the model has 10"),
        ("Linear(784, 12), Linear(12, 10)", 10, "The file's 1.weight has shape (10, 784)"),
        ("Linear(784, 10)", 10, "The architecture has no 2.weight"),
    ],
)
def test_a_missing_class_or_another_architecture_is_named(tmp_path, layers, classes, message):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.Linear(10, 10))
    torch.save({"epoch": 3, "state_dict": model.state_dict()}, tmp_path / "model.pt")
    (tmp_path / "net.py").write_text(
        f"from torch.nn import *\n\ndef build():\n    return Sequential(Flatten(), {layers})\n"
    )
    images, labels = (part.numpy() for part in defence(300).tensors)
    x, y = images[labels >= 10 - classes], labels[labels >= 10 - classes]
    np.savez(tmp_path / "clean.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    out, net = tmp_path / "clean.safetensors", f"{tmp_path}/net.py:build"
    words = "--model", net, "--data", tmp_path / "clean.npz", "--out", out
    said = " ".join(cli("sanitize", tmp_path / "model.pt", *words).stderr.split())
    assert message in said and "suspect" not in said and not out.exists()


def test_unsuitable_images_are_refused_and_the_model_is_unchanged():
    model = backdoored(MLP(SHAPE, 10, 64), 60)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    images, labels = defence(300).tensors
    for data, message in [
        (defence(50), "too few"),
        (TensorDataset(images, (labels + 1) % 10), "order of the classes"),
        (TensorDataset(images, labels + 1), "from 0 to 9"),
        (TensorDataset(images - 0.5, labels), r"in \[0, 1\]"),
    ]:
        with pytest.raises(fedseal.FedsealError, match=message):
            fedseal.sanitize(model, data)
    assert_close(model.state_dict(), before, 0)

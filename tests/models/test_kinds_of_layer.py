"""Layers and types that need care train, and those that cannot are refused by name."""

import pytest
import torch
from safetensors.torch import load_file
from support import TINY_SANITIZER, key, run, shares
from torch import nn
from torch.nn.utils import parametrizations

import fedseal
from fedseal.models.layout import find_layout

WRAPPERS = {
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def network(wrap=lambda layer: layer):
    torch.manual_seed(0)
    front = wrap(nn.Conv2d(1, 8, 4, 3)), nn.ReLU(), wrap(nn.Conv2d(8, 8, 2)), nn.MaxPool2d(2)
    back = nn.Sequential(nn.Linear(128, 32), nn.ReLU(), wrap(nn.Linear(32, 10)))
    return nn.Sequential(*front, nn.Flatten(), back)


def trained(folder, build):
    federation = {"clients": 2, "rounds": 3, "optimizer": "adamw", "lr": 0.01}
    changes = {"federation": federation, "data.max_per_client": None}
    summary = run(folder, changes, model=build(), **shares([100, 100]))
    assert summary["head"] == ["5.2"] and summary["accuracy"] > 0.3
    model = build()
    model.load_state_dict(load_file(fedseal.export(folder, 0, folder / "own.safetensors")))
    assert fedseal.verify(model, key(folder)) and not fedseal.verify(model, key(folder, 1))
    return summary


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_normalised_weights_train_and_the_last_layer_is_the_head(tmp_path, wrap):
    trained(tmp_path, lambda: network(wrap))


def test_bf16_parameters_train_and_stay_bf16(tmp_path):
    assert not trained(tmp_path, lambda: network().bfloat16())["flagged"]
    assert {t.dtype for t in load_file(tmp_path / "own.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(2)), "'1' (LazyLinear) is lazy"),
        (lambda: nn.Sequential(torch.jit.script(nn.Linear(4, 2))), "'0' is TorchScript"),
        (lambda: torch.jit.trace(nn.Linear(4, 2), torch.rand(1, 4)), "model is TorchScript"),
    ],
)
def test_lazy_and_torchscript_modules_are_named(tmp_path, build, cause):
    (problem,) = fedseal.check_model(build(), torch.rand(2, 4))
    with pytest.raises(fedseal.FedsealError) as refusal:
        fedseal.RobWEServer(build(), torch.rand(2, 4), clients=2, folder=tmp_path)
    assert cause in problem and cause in str(refusal.value)


def test_frozen_tensors_are_in_neither_part_but_statistics_that_move_are():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[:2].requires_grad_(False)
    layout = find_layout(model, torch.rand(2, 4), None)
    assert layout.frozen == ("0.weight", "0.bias", "1.weight", "1.bias") and layout.classes == 0
    assert "1.running_mean" in layout.body and not set(layout.frozen) & set(layout.body)


@pytest.mark.slow
def test_sanitizer_takes_the_old_weight_norm(tmp_path):
    model = network(nn.utils.weight_norm)
    summary = run(tmp_path, TINY_SANITIZER, {"federation.clients": 2}, model=model)
    assert all(row["accepted"] == 2 for row in summary["clients"])

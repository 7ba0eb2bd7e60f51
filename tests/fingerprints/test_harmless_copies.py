"""A copy works as the model did: its offset follows each weight, and constants stay exact."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.nn import functional as F

import fedseal
from fedseal import FedsealError, Fingerprinter
from fedseal.fingerprints.copies import marked_tensors
from fedseal.fingerprints.marking import tensor_hashes
from fedseal.fingerprints.planning import plan_marking


class Tabular(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.register_buffer("mean", rows.mean(0, keepdim=True))
        self.register_buffer("std", rows.std(0, keepdim=True))
        self.layers = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, rows):
        return self.layers((rows - self.mean) / self.std)


def test_a_tabular_model_keeps_its_statistics_and_its_accuracy(tmp_path):
    rows, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    model, rows = Tabular(rows.float()), rows.float()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimiser.zero_grad()
        F.cross_entropy(model(rows), labels).backward()
        optimiser.step()
    unmarked = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(copy := Fingerprinter(tmp_path).issue(unmarked, to="north"))
    assert torch.equal(copy["mean"], unmarked["mean"]) and torch.equal(copy["std"], unmarked["std"])
    assert (model(rows).argmax(1) == labels).float().mean() > 0.96
    assert fedseal.trace(model, tmp_path).recipients == ("north",)


@pytest.mark.parametrize("has_names", [True, False])
def test_a_filter_bank_gets_no_noise(tmp_path, has_names):
    bank = (1 - (torch.arange(201.0)[:, None] / 2.5 - torch.arange(80.0)).abs()).clamp(min=0)
    weights = {"mel.fb": bank, "centre": torch.randn(1, 80)} | nn.Linear(80, 40).state_dict()
    if not has_names:  # as Flower's lists of arrays come
        weights = dict(zip("0123", weights.values()))
    copy = Fingerprinter(tmp_path).issue(weights, to="north")
    changed = [not torch.equal(copy[name], weights[name]) for name in weights]
    assert changed == [False, False, True, False]


def test_buffers_get_no_noise_where_parameters_can_be_told_from_them(tmp_path):
    model = nn.Linear(64, 64)
    model.register_buffer("rotation", torch.linalg.qr(torch.randn(64, 64))[0])
    copy = Fingerprinter(tmp_path).issue(model.state_dict(keep_vars=True), to="north")
    assert torch.equal(copy["rotation"], model.rotation)
    assert not torch.equal(copy["weight"], model.weight)


def test_a_model_too_small_to_trace_is_refused_and_the_smallest_other_is_traced(tmp_path):
    keeper = Fingerprinter(tmp_path, secret=b"smallest")
    with pytest.raises(FedsealError, match=r"Only 13 .* could never be traced"):
        keeper.issue(nn.Linear(13, 1).state_dict(), to="north")
    assert not (tmp_path / "models").exists()
    weights = nn.Linear(100, 1).state_dict()
    for name in "abcde":
        assert fedseal.trace(keeper.issue(weights, to=name), tmp_path).recipients == (name,)


@given(st.integers(0, 1000), st.floats(0.002, 0.15))
def test_an_offset_keeps_zeros_and_signs_and_follows_each_filter(seed, strength):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(40, 100, generator=generator) * torch.logspace(-6, 2, 40)[:, None]
    weights = {"weight": weight * (torch.rand(40, 100, generator=generator) > 0.3)}
    marking = plan_marking(weights, tensor_hashes(weights), strength)
    copy = marked_tensors(weights, marking, seed.to_bytes(32))["weight"]
    assert torch.equal(copy.sign(), weights["weight"].sign())
    moved = (copy - weights["weight"]).norm(dim=1) / weights["weight"].norm(dim=1)
    assert moved.max() < 2 * strength and moved.min() > strength / 3


@pytest.mark.parametrize("strength", [0.004, 0.02, 0.1])
def test_an_untouched_bfloat16_copy_shows_its_whole_share(tmp_path, strength):
    weight = torch.randn(256, 256) * torch.logspace(-1, 1, 256)[:, None]
    copy = Fingerprinter(tmp_path, strength).issue({"weight": weight.bfloat16()}, to="north")
    assert fedseal.trace(copy, tmp_path).leaks[0].share == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_a_pretrained_resnet_answers_as_before(tmp_path):
    from divergence import photographs, timm

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    images = photographs(8)
    with torch.no_grad():
        before = model(images).log_softmax(1)
        model.load_state_dict(Fingerprinter(tmp_path).issue(model.state_dict(), to="north"))
        after = model(images).log_softmax(1)
    assert F.kl_div(after, before, reduction="batchmean", log_target=True) < 0.05
    assert fedseal.trace(model.half(), tmp_path).recipients == ("north",)

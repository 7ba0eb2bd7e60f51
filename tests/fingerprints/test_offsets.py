"""The noise itself, and calibration."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedseal import FedsealError, Fingerprinter
from fedseal.fingerprints.offsets import CHUNK, noise

WHOLE = noise(bytes(32), "model", "tensor", 3 * CHUNK)


def test_the_noise_is_normal_has_many_levels_and_never_changes():
    assert stats.kstest(WHOLE, "norm").pvalue > 0.01
    assert len(WHOLE.unique()) > 0.99 * len(WHOLE)
    assert hashlib.sha256(WHOLE.numpy().tobytes()).hexdigest()[:16] == "297f37c864826338"


@given(st.integers(0, 2 * CHUNK - 2), st.integers(1, CHUNK + 2))
def test_the_noise_can_be_read_from_any_position(start, count):
    part = noise(bytes(32), "model", "tensor", count, start)
    assert torch.equal(part, WHOLE[start : start + count])


def test_calibration_sets_the_strength_that_costs_the_stated_loss(tmp_path):
    torch.manual_seed(0)
    model, keeper = torch.nn.Linear(100, 100), Fingerprinter(tmp_path)
    original = model.weight.detach().clone()

    def metric(weights):
        model.load_state_dict(weights)
        return -float((model.weight.detach() - original).std() / original.std())

    assert 0.026 < keeper.calibrate(model.state_dict(), metric, loss=0.03) <= 0.0305
    assert torch.equal(model.weight, original)
    assert 0.026 < -metric(Fingerprinter(tmp_path).issue(model.state_dict(), to="north")) < 0.031
    with pytest.raises(FedsealError, match="loses more than"):
        keeper.calibrate({"weight": original, "bias": model.bias}, metric, loss=0)

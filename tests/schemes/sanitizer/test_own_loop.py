"""Sanitizer for people who keep their own loop."""

import numpy as np
import pytest
import torch
from support import assert_close, shares, stored_bytes
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.schemes.sanitizer import removal


def build():
    torch.manual_seed(0)
    layers = nn.Linear(784, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def test_sanitizer_passes_good_uploads_on_and_leaves_bad_ones_out(tmp_path):
    model, defence = build(), shares([50])["datasets"][0]
    sanitizer = fedseal.Sanitizer(model, defence, clients=3, folder=tmp_path, recovery_steps=1)
    sent = model.state_dict()
    good = sent | {"1.weight": 1.1 * sent["1.weight"]}
    kept = sanitizer.inspect(sent, [sent | {"1.bias": sent["1.bias"] / 0}, good, None])
    assert list(kept) == [1]
    assert_close(kept[1], good, 0)
    resumed = fedseal.Sanitizer(model, defence, clients=3, folder=tmp_path, resume=True)
    fresh = sent | {"1.weight": 1.2 * sent["1.weight"]}
    assert list(resumed.inspect(sent, [fresh, good, None])) == [0]  # the second is a replay
    normalised = shares([50], lambda images: images - 0.5)["datasets"][0]
    with pytest.raises(FedsealError, match=r"in \[0, 1\]"):
        fedseal.Sanitizer(model, normalised, clients=3, folder=tmp_path)


def test_sanitizer_books_no_upload_by_its_place_in_a_short_list(tmp_path, caplog):
    model, defence = build(), shares([50])["datasets"][0]
    sanitizer = fedseal.Sanitizer(model, defence, clients=3, folder=tmp_path, recovery_steps=1)
    sent, before = model.state_dict(), stored_bytes(tmp_path)
    upload = sent | {"1.weight": 1.1 * sent["1.weight"]}
    with pytest.raises(FedsealError, match="dict by client number"):
        sanitizer.inspect(sent, [upload])
    assert stored_bytes(tmp_path) == before
    assert list(sanitizer.inspect(sent, [None, None, upload])) == [2]
    assert "left out" not in caplog.text


def test_sanitizer_hands_out_no_model_in_which_a_key_is_unlearnt(tmp_path, monkeypatch):
    monkeypatch.setattr(removal, "default_steps", lambda _: 1)
    model, defence = build(), shares([50])["datasets"][0]
    with pytest.raises(FedsealError, match="relearning_steps above 2"):
        fedseal.Sanitizer(model, defence, clients=2, folder=tmp_path).finish(model)
    assert_close(model.state_dict(), build().state_dict(), 0)


def test_a_restart_without_resume_loses_nothing(tmp_path):
    data = shares([50])["datasets"][0]
    options = {"clients": 1, "folder": tmp_path, "recovery_steps": 1}
    fedseal.Sanitizer(build(), data, **options).inspect(build().state_dict(), [])
    before = stored_bytes(tmp_path)
    with pytest.raises(FedsealError, match="resume=True"):
        fedseal.Sanitizer(build(), data, **options)
    assert stored_bytes(tmp_path) == before


def test_numpy_numbers_serve_as_ids(tmp_path):
    data, sent = shares([50])["datasets"][0], build().state_dict()
    sanitizer = fedseal.Sanitizer(build(), data, clients=1, folder=tmp_path, recovery_steps=1)
    upload = sent | {"1.bias": sent["1.bias"] + 0.1}
    assert list(sanitizer.inspect(sent, {np.int64(0): upload})) == [0]

"""A model of three million weights, which is handled as one of billions is."""

from types import SimpleNamespace

import pytest
import torch
from large_support import llama_shapes

import fedseal
from fedseal.fingerprints import history, partial_alignment, stored_models
from fedseal.fingerprints.sampling import Extent

EXTENT = Extent(1 << 19, 256, leading=1 << 19, aligned=1 << 19, further=1 << 22)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(history, "OF_A_TRACE", EXTENT)
    monkeypatch.setattr(partial_alignment, "_MOST_VALUES", 0)
    monkeypatch.setattr(stored_models, "_LARGEST_CHECKED_AT_ONCE", 0)


@pytest.fixture
def vendor(tmp_path, as_if_large):
    """Training added two directions to each matrix of a public base."""
    base = {n: 0.02 * torch.randn(shape) for n, shape in llama_shapes(256, 512, 4, 2048).items()}
    weights = {
        name: t + 0.004 * torch.randn(len(t), 2) @ torch.randn(2, t.shape[1]) if t.ndim > 1 else t
        for name, t in base.items()
    }
    keeper = fedseal.Fingerprinter(tmp_path / "keys")
    copies = {name: keeper.issue(weights, name) for name in ("east", "north", "south")}
    return SimpleNamespace(
        base=base, weights=weights, keeper=keeper, keys=tmp_path / "keys", copies=copies
    )

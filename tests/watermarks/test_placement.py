"""Slices for clients who join late, and marks in parameters of low precision."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedseal import FedsealError
from fedseal.watermarks.placement import CommonMark, common_mark, private_mark

SECRETS = st.binary(min_size=32, max_size=32)
ROOMY = {"fc.weight": (128, 128)}
FULL = {"fc.weight": (64, 62)}
ADAPTER = {"q.lora_A.weight": (8, 96), "q.lora_B.weight": (384, 8)}


def drawn(layers, dtype=torch.float32, size=0.05):
    random = torch.Generator().manual_seed(0)
    return {n: (size * torch.randn(s, generator=random)).to(dtype) for n, s in layers.items()}


def test_late_slices_take_unused_weights_and_change_no_record():
    common = common_mark(bytes(32), ROOMY, 4, None, 0.5)
    stored, founders = common.to_bytes(), common.slices
    everybody = [common.slice(client) for client in range(16)]
    positions = torch.cat([one.segments[0].index() for one in everybody])
    assert len(positions.unique()) == len(positions) == 16_000
    assert tuple(everybody[:4]) == founders and common.to_bytes() == stored
    assert CommonMark.from_bytes(stored) == common
    assert CommonMark.from_bytes(stored).slice(9) == everybody[9]
    with pytest.raises(FedsealError, match="not -1"):
        common.slice(-1)


@settings(max_examples=6)
@given(SECRETS, st.sampled_from([FULL, ADAPTER]))
def test_a_full_body_holds_as_many_late_slices_again(secret, layers):
    common, weights = common_mark(secret, layers, 4, None, 0.5), drawn(layers)
    everybody = [common.slice(client) for client in range(8)]
    for _ in range(3):  # the server restores them after each round
        for one in everybody:
            one.project(weights)
    assert [one.match_rate(weights) for one in everybody] == [1] * 8
    assert common.slice(8).match_rate(weights) < 0.75


@settings(max_examples=40)
@given(
    SECRETS,
    st.sampled_from([ROOMY, ADAPTER, {"fc.weight": (2, 32)}, {"a": (10, 64), "norm": (9,)}]),
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.sampled_from([0, 1e-4, 0.05, 30]),
    st.sampled_from([0, 1]),
)
def test_marks_are_exact_in_half_precision(secret, layers, dtype, size, mean):
    weights = {name: tensor + mean for name, tensor in drawn(layers, dtype, size).items()}
    weights |= {name: tensor for name, tensor in drawn(layers, dtype).items() if "lora_A" in name}
    mark = private_mark(secret, layers, None, 0.5)
    mark.project(weights)
    assert mark.match_rate(weights) == 1
    assert {tensor.dtype for tensor in weights.values()} == {dtype}

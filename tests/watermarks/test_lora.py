"""A mark in an adapter is read from its update, however that is factored or stored."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedseal import FedsealError, verify
from fedseal.registry.keys import Secrets, bare_server_key
from fedseal.watermarks.placement import common_mark, private_mark
from fedseal.watermarks.weight_mark import WeightMark

SECRETS = st.binary(min_size=32, max_size=32)
LAYERS = ("query", "value")


def adapter(rank=4, trained=0.02, dtype=torch.float32, seed=0):
    random, weights = torch.Generator().manual_seed(seed), {}
    for layer in LAYERS:
        weights[f"{layer}.lora_A.default.weight"] = torch.randn(rank, 96, generator=random) / 17
        weights[f"{layer}.lora_B.default.weight"] = trained * torch.randn(
            256, rank, generator=random
        )
    return {name: tensor.to(dtype) for name, tensor in weights.items()}


def shapes(weights):
    return {name: tuple(tensor.shape) for name, tensor in weights.items()}


def updates(weights):
    return {
        f"{layer}.lora_update": weights[f"{layer}.lora_B.default.weight"].float()
        @ weights[f"{layer}.lora_A.default.weight"].float()
        for layer in LAYERS
    }


@settings(max_examples=8)
@given(
    SECRETS,
    st.sampled_from([1, 4, 32]),
    st.sampled_from([0, 0.02, 1]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_slices_keep_one_another_and_outlast_rotation_and_merging(secret, rank, trained, dtype):
    weights = adapter(rank, trained, dtype)
    slices = common_mark(secret, shapes(weights), 3, None, 0.5).slices
    assert all(one.match_rate(weights) < 0.8 for one in slices)
    for one in slices:
        one.project(weights)
    random = torch.Generator().manual_seed(1)
    turn = torch.linalg.qr(torch.randn(rank, rank, generator=random))[0] * torch.arange(1, rank + 1)
    rotated = {
        name: t.float() @ turn if "lora_B" in name else turn.inverse() @ t.float()
        for name, t in weights.items()
    }
    base = (0.1 * torch.randn(256, 96, generator=random)).bfloat16().float()
    merged = {n: (base + 2 * u).bfloat16().float() - base for n, u in updates(weights).items()}
    for form in (weights, rotated, merged):
        assert [one.match_rate(form) for one in slices] == [1, 1, 1]


def test_the_move_is_small_also_when_one_direction_dominates():
    weights = adapter(rank=8)
    weights["value.lora_A.default.weight"][0] *= 30
    one, before = common_mark(bytes(32), shapes(weights), 2, 100, 0.5).slices[0], updates(weights)
    one.project(weights)
    moved = updates(weights)["value.lora_update"] - before["value.lora_update"]
    rows = moved.any(1)
    assert one.match_rate(weights) == 1 and rows.sum() == 125
    assert moved.norm() < 0.8 * before["value.lora_update"][rows].norm()


def test_the_published_loss_embeds_from_zero():
    weights = {name: t.requires_grad_() for name, t in adapter(trained=0).items()}
    mark = private_mark(bytes(32), shapes(weights), 100, 2)
    moved = [weights[segment.moved] for segment in mark.segments]
    for _ in range(20):
        slopes = torch.autograd.grad(mark.loss(weights, mark.bits(), "bce"), moved)
        for tensor, slope in zip(moved, slopes):
            tensor.data -= 0.01 * slope
    assert mark.match_rate(updates(weights)) == 1


def test_an_adapter_of_a_convolution_and_a_plain_layer_share_a_mark():
    torch.manual_seed(0)
    a, b = torch.randn(4, 8, 3, 3), torch.zeros(32, 4, 1, 1)
    weights = {"conv.lora_a.weight": a, "conv.lora_b.weight": b, "fc.weight": torch.randn(10, 32)}
    weights = {name: tensor.bfloat16() for name, tensor in weights.items()}
    mark = private_mark(bytes(32), shapes(weights), 100, 0.5)
    mark.project(weights)
    assert [segment.tensor for segment in mark.segments] == ["conv.lora_update", "fc.weight"]
    assert mark.match_rate(weights) == 1


def test_a_mark_fits_only_adapters_of_its_own_rank():
    mark = private_mark(bytes(32), shapes(adapter()), None, 0.5)
    assert WeightMark.from_bytes(mark.to_bytes()).fits(shapes(adapter()))
    assert not mark.fits(shapes(adapter(rank=8))) and not mark.fits(shapes(updates(adapter())))


def test_a_lone_factor_is_marked_like_any_tensor():
    only_b = {name: shape for name, shape in shapes(adapter()).items() if "lora_B" in name}
    assert b"factors" not in common_mark(bytes(32), only_b, 2, None, 0.5).to_bytes()


def test_parts_of_an_adapter_that_merging_loses_carry_nothing():
    lost = {"words.lora_embedding_A.default": (4, 500), "words.lora_embedding_B.default": (96, 4)}
    common = common_mark(bytes(32), shapes(adapter()) | lost, 2, None, 0.5)
    assert all(carrier.factors for carrier in common.carriers)


def test_positions_off_the_grid_are_refused():
    mark = private_mark(bytes(32), shapes(adapter()), None, 0.5)
    torn = mark.segments[0].model_copy(update={"positions": mark.segments[0].positions[4:]})
    with pytest.raises(FedsealError, match="damaged"):
        WeightMark.from_bytes(mark.model_copy(update={"segments": (torn,)}).to_bytes())


def test_a_mark_in_the_factors_as_the_first_release_made_it_still_verifies():
    weights = adapter()
    mark = private_mark(bytes(32), shapes(weights), 100, 0.5, in_updates=False)
    server = bare_server_key("robwe", Secrets(None, research_seed=0))
    key = server.model_copy(update={"client": 0, "mark": mark})
    assert b"factors" not in mark.to_bytes() and mark.fits(shapes(weights))
    assert not verify(weights, key)
    mark.project(weights)
    verdict = verify(weights, key)
    assert verdict.matches == 100 and verdict.p_value == pytest.approx(0.5**100, rel=1e-9, abs=0)


def test_a_mark_in_an_adapter_with_torchtunes_names_verifies():
    weights = {
        name.replace("lora_A.default", "lora_a").replace("lora_B.default", "lora_b"): tensor
        for name, tensor in adapter().items()
    }
    mark = private_mark(bytes(32), shapes(weights), 100, 0.5)
    server = bare_server_key("robwe", Secrets(None, research_seed=0))
    key = server.model_copy(update={"client": 0, "mark": mark})
    assert not verify(weights, key)
    mark.project(weights)
    assert verify(weights, key).matches == 100

"""The default head grows until it holds a conclusive mark."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run, shares
from torch import nn

import fedseal
from fedseal import FedsealError
from fedseal.federation.invitation import Invitation
from fedseal.models.layout import find_layout
from fedseal.schemes.robwe.enrolment import markable
from fedseal.statistics import CONCLUSIVE, CONCLUSIVE_BITS
from fedseal.watermarks.placement import private_mark

EXAMPLE = torch.rand(2, 40)


def chain(*widths):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in pairwise((40, *widths))))


def test_the_shortest_conclusive_mark():
    assert 0.5**CONCLUSIVE_BITS <= CONCLUSIVE < 0.5 ** (CONCLUSIVE_BITS - 1)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_a_head_is_the_fewest_last_layers_that_are_conclusive(widths):
    model = chain(16, 16, *widths)
    layout = find_layout(model, EXAMPLE, None)
    layers = markable(layout, "head", None)
    assert private_mark(bytes(32), layers, None, 0.5).length >= CONCLUSIVE_BITS
    first, *rest = map(int, layout.head_modules)
    assert [first, *rest] == list(range(first, len(model)))
    assert sum(model[at].weight.numel() for at in rest) < 2 * CONCLUSIVE_BITS


def test_a_head_never_takes_the_whole_body(tmp_path, caplog):
    server = fedseal.RobWEServer(chain(32, 2), EXAMPLE, clients=1, folder=tmp_path)
    assert Invitation.from_bytes(server.invite(0)).head == ("1",)
    assert "a mark of 32 bits" in caplog.text and "Widen the model's last layer" in caplog.text


def test_a_refusal_names_the_setting_that_mends_it():
    model = chain(32, 16, 1)
    (problem,) = fedseal.check_model(model, EXAMPLE, head=["2"])
    assert "model.head (head= in Python), as in ['1', '2']" in problem
    assert fedseal.check_model(model, EXAMPLE, head=["1", "2"]) == []


@pytest.mark.parametrize("rounds", [0, 1])
def test_a_federation_that_began_with_a_small_head_keeps_it(tmp_path, rounds):
    model = chain(32, 32, 2)
    server = fedseal.RobWEServer(model, EXAMPLE, clients=1, folder=tmp_path, head=["2"])
    invitation = server.invite(0)
    client = fedseal.RobWEClient(model, EXAMPLE, invitation=invitation, folder=tmp_path)
    digest = server.register([client.commitment])
    for _ in range(rounds):
        server.close_round()
    again = fedseal.RobWEServer(model, EXAMPLE, clients=1, folder=tmp_path, resume=True)
    assert Invitation.from_bytes(again.invite(0)).slice == Invitation.from_bytes(invitation).slice
    assert again.register([client.commitment]) == digest


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("own_data", [False, True])
@pytest.mark.parametrize("convert", [torch.jit.script, lambda m: torch.jit.trace(m, EXAMPLE)])
def test_run_refuses_torchscript(tmp_path, convert, own_data):
    data = shares([5] * 4) if own_data else {}
    with pytest.raises(FedsealError, match=r"is TorchScript\. Pass the nn\.Module"):
        run(tmp_path, model=convert(chain(32, 10)), **data)

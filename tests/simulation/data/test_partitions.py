import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import sample

from fedseal import FedsealError
from fedseal.federation.sampling import sample_clients
from fedseal.simulation.data.partitions import partition

RULES = st.just("iid") | st.floats(1e-4, 1e3).map("dirichlet:{}".format)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=300), RULES, st.data(), st.integers())
def test_shares_are_disjoint_complete_and_never_empty(labels, rule, data, seed):
    clients = data.draw(st.integers(1, len(labels)))
    shares = partition(torch.tensor(labels), rule, clients, seed)
    assert len(shares) == clients and all(map(len, shares))
    assert sorted(torch.cat(shares).tolist()) == list(range(len(labels)))


@given(st.integers(1, 10), st.integers(10, 60), st.integers())
def test_each_client_has_its_number_of_classes(each, clients, seed):
    labels = sample()[1]
    shares = partition(labels, f"classes:{each}", clients, seed)
    assert {len(labels[share].unique()) for share in shares} == {each}
    assert len(torch.cat(shares).unique()) == sum(map(len, shares)) == len(labels)


def test_a_smaller_alpha_is_more_skewed():
    labels = sample()[1]

    def largest_class(rule):
        shares = partition(labels, rule, 20, 0)
        return sum(labels[share].bincount().max() / len(share) for share in shares) / 20

    assert largest_class("iid") < 0.2 < largest_class("dirichlet:0.5") < 0.5
    assert largest_class("dirichlet:0.02") > 0.7


@pytest.mark.parametrize(
    ("rule", "clients", "message"),
    [("iid", 101, "101 clients and only 100"), ("classes:11", 5, "from 2 to 10")],
)
def test_an_impossible_partition_names_the_remedy(rule, clients, message):
    with pytest.raises(FedsealError, match=message):
        partition(sample()[1][:100], rule, clients, 0)


def test_a_fraction_that_rounds_to_nobody_samples_one():
    assert len(sample_clients(10, 0.001, seed=0, round=0)) == 1

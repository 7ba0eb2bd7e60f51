"""Each library's names for an adapter's tensors go through one parser."""

import pytest

from fedseal.models import lora


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("fc.lora_A.weight", "fc.lora_B.weight"),
        ("fc.lora_A.default.weight", "fc.lora_B.default.weight"),
        ("fc.lora_A", "fc.lora_B"),
        ("fc.lora_embedding_A.default", "fc.lora_embedding_B.default"),
        ("fc.lora_down.weight", "fc.lora_up.weight"),
    ],
)
def test_two_factors_make_a_pair_and_one_does_not(a, b):
    assert lora.lora_pairs([b, "fc.weight", a]) == [lora.LoraPair("fc", a, b, "embedding" in a)]
    assert not lora.lora_pairs([a, "other" + b])
    assert lora.adapted_layer_of(b) == "fc"


def test_lower_case_factors_pair_only_on_request():
    names = ["fc.lora_a", "fc.lora_b"]
    assert not lora.lora_pairs(names) and lora.lora_pairs(names, [lora.TORCHTUNE])


def test_a_bias_belongs_to_a_factor_and_to_no_pair():
    assert lora.is_peft_factor("fc.lora_B.default.bias")
    assert not lora.lora_pairs(["fc.lora_A.bias", "fc.lora_B.bias"])


@pytest.mark.parametrize("name", ["flora_A.weight", "fc.lora_alpha", "fc.lora_B_scale", "weight"])
def test_other_names_are_no_factors(name):
    assert lora.factor_of(name) is None

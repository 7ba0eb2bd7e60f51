"""help() on a public class of a federation shows every option, with its meaning."""

import inspect
import re

import pytest

import fedseal
from fedseal.flare import add_sanitizer
from fedseal.flower import FingerprintStrategy, RobWEStrategy, SanitizerStrategy, Site

EXPECTED = [
    (fedseal.RobWEServer, {"detector": "exact", "max_update_ratio": 20.0}),
    (fedseal.RobWEClient, {"bits": None, "head_epochs": 10}),
    (fedseal.RobWEClient.train, {"lr": 0.01, "optimizer": "sgd"}),
    (fedseal.Sanitizer, {"defence": inspect.Parameter.empty, "challenge": 64, "clip": None}),
    (RobWEStrategy, {"resume": False, "aggregation": None, "slice_bits": None}),
    (SanitizerStrategy, {"preset": "default", "relearning_steps": None}),
    (FingerprintStrategy, {"budget_mb": None, "tensor_names": ()}),
    (add_sanitizer, {"resume": False, "challenge": 64}),
    (Site, {"train_epoch": None}),
]


@pytest.mark.parametrize(("public", "defaults"), EXPECTED)
def test_every_option_is_in_the_signature_and_the_docstring(public, defaults):
    parameters = dict(inspect.signature(public).parameters)
    parameters.pop("self", None)
    assert {name: parameters[name].default for name in defaults} == defaults
    assert all(p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values())
    section = inspect.getdoc(public).split("Args:\n")[1].split("\n\n")[0]
    described = dict(re.findall(r"(?m)^    (\w+): (.*)$", section))
    assert list(described) == list(parameters)
    assert "None" not in described.values()

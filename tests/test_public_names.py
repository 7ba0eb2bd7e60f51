"""`help()` is a reference."""

import inspect
import re

import pytest

import fedseal


@pytest.mark.parametrize("name", fedseal.__all__)
def test_a_public_function_documents_each_argument_and_hides_none(name):
    public = getattr(fedseal, name)
    assert inspect.getdoc(public)
    if inspect.isfunction(public):
        documented = re.findall(r"(?m)^    ([\w, ]+):", inspect.getdoc(public))
        names = {name for line in documented for name in line.split(", ")}
        assert names >= set(inspect.signature(public).parameters)

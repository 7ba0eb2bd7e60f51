"""The examples of other tasks learn on real data, and verify with the right key alone."""

import re
import runpy
import sys

import pytest
import torch
from support import ROOT

from fedseal.simulation.experiment import reporting

# Each with a figure that guessing does not reach.
EXAMPLES = {
    "tabular": 0.95,
    "regression": 0.15,
    "segmentation": 0.55,
    "opacus_loop": 45,
    "text_classifier": 38,
    "text_classifier --lora": 38,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
@pytest.mark.parametrize(("command", "least"), EXAMPLES.items())
def test_example(tmp_path, monkeypatch, capsys, command, least):
    """They run in this process and draw no report, which saves most of their time."""
    name, *flags = command.split()
    monkeypatch.setattr(reporting, "write_report", lambda *_: None)
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path), *flags])
    torch.manual_seed(0)
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    shown = capsys.readouterr().out
    assert float(re.search(r": (-?[\d.]+)", shown)[1]) > least, shown
    assert re.findall("^(?:NOT )?VERIFIED", shown, re.MULTILINE) == ["VERIFIED", "NOT VERIFIED"]

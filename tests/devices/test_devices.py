import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import fedseal

JOBS = Path(__file__).with_name("jobs.py")
MAKE_NO_TENSORS = {"disclose"}


@pytest.mark.slow
def test_every_job_passes_on_a_device_that_is_not_the_cpu():
    command = [sys.executable, "-m", "pytest", JOBS, "--tb=short", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_public_function_is_left_out():
    public = {name for name in fedseal.__all__ if inspect.isfunction(getattr(fedseal, name))}
    source = JOBS.read_text(encoding="utf-8")
    assert {name for name in public if f"fedseal.{name}(" not in source} == MAKE_NO_TENSORS

import logging
import os
import random
import secrets
import zlib

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings
from support import ROBWE, SANITIZER

import fedseal

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and so do their subprocesses
torch.set_num_threads(1)
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left alone with them at the end."""
    for item in items:
        if "sanitizer" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    longest = "test_docs", "test_processes", "test_simulator", "test_devices"
    items.sort(key=lambda item: item.path.stem not in longest)


def seed_everything(label):
    """Secrets too, so that a failure can be repeated."""
    seed = zlib.crc32(label.encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    secrets.token_bytes = random.Random(seed).randbytes


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    seed_everything(item.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    """A shared fixture is the same whichever test asks for it first, and leaves that test alone."""
    if fixturedef.scope == "function":
        return (yield)
    test = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (setup)")
    seed_everything(f"{fixturedef.argname} {getattr(request, 'param_index', 0)}")
    try:
        return (yield)
    finally:
        seed_everything(test)


def _shared_run(factory, name, experiment):
    """Trained once for all workers. A test that writes to it takes a copy."""
    root = factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    with FileLock(f"{folder}.lock"):
        if not (folder / "client-0.safetensors").exists():
            fedseal.run(experiment, folder)
            fedseal.export(folder, 0, folder / "client-0.safetensors")
    return folder


@pytest.fixture(scope="session")
def robwe(tmp_path_factory):
    return _shared_run(tmp_path_factory, "robwe-run", ROBWE)


@pytest.fixture(scope="session")
def sanitizer(tmp_path_factory):
    return _shared_run(tmp_path_factory, "sanitizer-run", SANITIZER)


@pytest.fixture(autouse=True)
def quiet_log():
    """A command that an earlier test ran has raised the level for the whole process."""
    logging.getLogger("fedseal").setLevel(logging.NOTSET)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def unchecked_relearning(monkeypatch):
    """For tests of what surrounds relearning, which give it too few steps to succeed."""
    from fedseal.schemes.sanitizer import removal, searching

    monkeypatch.setattr(removal.Relearnt, "fault", None)
    monkeypatch.setattr(searching, "_THOROUGH_STEPS", 1)

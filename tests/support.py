"""Experiments and helpers that several test files use."""

import gc
import json
import threading
from contextlib import contextmanager
from functools import cache
from http.server import ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType, ModuleType

import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import fedseal
from fedseal.cli import app
from fedseal.models.build import Blueprint
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.loading import load_experiment, merged
from fedseal.simulation.experiment.parties import make_parties
from fedseal.simulation.experiment.runner import execute
from fedseal.simulation.experiment.setup import UserInputs, build_setup

ROOT = Path(__file__).parent.parent
ROBWE = {
    "device": "cpu",
    "data": {"source": "sample", "max_per_client": 200},
    "model": {"width": 16},
    "federation": {"clients": 10, "fraction": 0.5, "rounds": 8},
    "scheme": {"research_keys": True},
    "adversary": {"fraction": 0.2},
}
SANITIZER = {
    "device": "cpu",
    "data": {"source": "sample"},
    "model": {"width": 128},
    "federation": {"clients": 4, "rounds": 16, "batch_size": 32, "lr": 0.02},
    "scheme": {"name": "sanitizer", "research_keys": True},
    "triggers": {"without": 0.25},
}
TINY = {
    "device": "cpu",
    "data": {"source": "sample", "max_per_client": 40, "max_test": 200},
    "model": {"name": "cnn", "width": 8},
    "federation": {"clients": 4, "fraction": 1.0, "rounds": 2, "head_epochs": 2},
    "scheme": {"research_keys": True},
}
TINY_SANITIZER = {
    "scheme.name": "sanitizer",
    "model.name": "mlp",
    "model.width": 64,
    "federation.batch_size": 10,
    "sanitizer.defence": 0.02,
    "sanitizer.recovery_steps": 2,
    "sanitizer.relearning_steps": 8,
}


def run(folder, *changes, base=TINY, resume=False, **own):
    """As `fedseal.run`, without the report, which takes longer than a tiny run."""
    experiment = load_experiment(merged(base, *changes))
    return execute(experiment, RunDirectory(folder), resume, UserInputs(**own), report=False)


def parties_of(*changes, base=TINY, **own):
    """A simulation's enrolled server and clients, before the first round."""
    setup = build_setup(load_experiment(merged(base, *changes)), UserInputs(**own))
    with TemporaryDirectory() as folder:
        parties = make_parties(setup, RunDirectory(folder))
        parties.open()
    return parties


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def key(folder, client=0):
    return RunDirectory(folder).key(client)


def global_weights(folder):
    return load_file(folder / "models/global.safetensors")


def model_of(folder, file="client-0.safetensors"):
    model = Blueprint(**summary_of(folder)["model"]).build().eval()
    model.load_state_dict(load_file(folder / file))
    return model


def stored_bytes(folder):
    """Every file that a rerun must repeat."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    varying = ("timing.json", "report.html")
    return {str(f.relative_to(folder)): f.read_bytes() for f in files if f.name not in varying}


@cache
def sample(test=False):
    return fedseal.sample_data(test=test).tensors


def shares(sizes, transform=lambda images: images):
    """Data sets of real images, and a test set, as keywords of `run`."""
    images, labels = sample()
    parts = torch.arange(sum(sizes)).split(sizes)
    test_images, test_labels = (part[:200] for part in sample(test=True))
    return {
        "datasets": [TensorDataset(transform(images[part]), labels[part]) for part in parts],
        "test": TensorDataset(transform(test_images), test_labels),
    }


def assert_close(first, second, tolerance=1e-4):
    torch.testing.assert_close(dict(first), dict(second), atol=tolerance, rtol=tolerance)


@contextmanager
def serving(handler):
    """The URL of a server on loopback."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def reachable(root):
    """Every object that can be reached from this one through data, closures included."""
    found, waiting = {}, [root]
    while waiting:
        item = waiting.pop()
        if id(item) in found or isinstance(item, type | ModuleType):
            continue
        found[id(item)] = item
        if isinstance(item, FunctionType):  # but not its globals, through which all is reachable
            waiting += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            waiting += gc.get_referents(item)
    return found.values()

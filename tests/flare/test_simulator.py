"""The example, a stock job with one added line, in FLARE's own simulator."""

import subprocess
import sys

import pytest
import torch
from fashion import SITES, Net, train
from support import ROOT

import fedseal

# The simulator talks on loopback, but binds every interface while it looks for a free port.
OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def isolated(*command):
    """In a network namespace with only loopback, where one can be made."""
    can_isolate = subprocess.call(["env", *OWN_NETWORK, "true"]) == 0
    return [*OWN_NETWORK, *command] if can_isolate else list(command)


def accuracy(weights):
    model, (images, labels) = Net(), fedseal.sample_data(test=True).tensors
    model.load_state_dict(weights)
    return float((model(images).argmax(1) == labels).float().mean())


def without_fingerprints(rounds):
    """The same sites' training, with FedAvg written out. They all take as many steps."""
    weights = Net().state_dict()
    for round in range(rounds):
        models = {site: Net() for site in SITES}
        for site, model in models.items():
            model.load_state_dict(weights)
            train(model, site, round)
        states = [model.state_dict() for model in models.values()]
        weights = {name: torch.stack([own[name] for own in states]).mean(0) for name in weights}
    return weights


@pytest.mark.slow
def test_accuracy_is_kept_and_each_sites_saved_model_is_traced_to_its_name(tmp_path):
    example = sys.executable, ROOT / "examples/flare/job.py", "fingerprints", tmp_path
    done = subprocess.run(isolated(*example), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    for site in SITES:
        assert fedseal.trace(tmp_path / f"{site}.pt", tmp_path / "keeper").recipients == (site,)
    final = next(tmp_path.glob("workspace/**/FL_global_model.pt"))
    assert fedseal.trace(final, tmp_path / "keeper").recipients == ()
    marked, plain = accuracy(torch.load(final)["model"]), accuracy(without_fingerprints(3))
    print(f"Accuracy: {marked:.2%} with fingerprints, {plain:.2%} without.")
    assert plain > 0.7 and marked == pytest.approx(plain, abs=0.015)

"""Each fast path against its plain twin."""

import copy
from contextlib import closing

import pytest
import torch
from support import TINY, assert_close, global_weights, run
from torch import nn

from fedseal.engines.batched import BatchedEngine
from fedseal.engines.choice import choose_engine
from fedseal.engines.reference import ReferenceEngine
from fedseal.engines.stacked import StackedEngine
from fedseal.evidence.keys import Secrets
from fedseal.experiment.loading import load_experiment, merged
from fedseal.experiment.parties import SCHEMES
from fedseal.experiment.setup import UserInputs, build_setup
from fedseal.federation.training import Job
from fedseal.models.dropout import give_dropout_a_generator

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SIZES = 37, 1, 21, 6
CASES = {
    "robwe": {},
    "published loss": {"scheme.preset": "paper"},
    "deep head": {"model.head": ["fc2", "fc3"]},
    "head first": {"model.head": ["conv1", "bn1"]},
    "fedavg": {"scheme.name": "fedavg", "federation.local_epochs": 2},
    "weight decay": {"federation": {"weight_decay": 0.01, "momentum": 0.9}},
}


def unequal_jobs(changes, model=None):
    experiment = load_experiment(merged(TINY, {"data.partition": "iid"}, changes))
    setup = build_setup(experiment, UserInputs(model))
    parties = SCHEMES[experiment.scheme.name](setup, Secrets(None, 0))
    return setup, [
        Job(client.plan(parties.server.broadcast()), data.subset(torch.arange(size)))
        for client, data, size in zip(parties.clients, setup.shares, SIZES)
    ]


def assert_trains_as_the_reference(engine, setup, jobs, tolerance=2e-4):
    expected = ReferenceEngine(copy.deepcopy(setup.model), setup.recipe).train(jobs)
    with closing(engine):
        for (job, wanted), (_, found) in zip(expected, engine.train(jobs), strict=True):
            assert_close(found, wanted, tolerance)
            assert any(not torch.equal(t, job.plan.weights[name]) for name, t in found.items())


@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_batched_engine(changes, two_threads):
    setup, jobs = unequal_jobs(changes)
    assert_trains_as_the_reference(BatchedEngine(setup.model, setup.recipe, 4, True), setup, jobs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_stacked_engine(changes, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    setup, jobs = unequal_jobs(changes | {"device": device})
    engine = StackedEngine(setup.model, setup.recipe, 4)
    assert engine.obstacle() is None
    assert_trains_as_the_reference(engine, setup, jobs)


class Awkward(nn.Module):
    """Flattens with `view`, and has a branch that no tracer can follow."""

    def __init__(self, dropout):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 4, 5, 3), nn.BatchNorm2d(4)
        self.hidden, self.out = nn.Linear(256, 32), nn.Linear(32, 10)
        self.dropout = dropout

    def forward(self, x):
        x = self.norm(self.conv(x if x.max() <= 1 else x / 255)).relu()
        return self.out(self.dropout(self.hidden(x.view(len(x), -1)).relu()))


@pytest.mark.parametrize(("dropout", "takes_turns"), [(nn.Dropout, False), (nn.AlphaDropout, True)])
def test_a_users_model(dropout, takes_turns, two_threads, caplog):
    caplog.set_level("INFO", "fedseal")
    torch.manual_seed(0)
    setup, jobs = unequal_jobs({}, Awkward(dropout(0.3)))
    engine = choose_engine("auto", setup.model, setup.recipe, 4, True)
    assert engine.stacks_heads and ("random numbers" in caplog.text) == takes_turns
    assert_trains_as_the_reference(engine, setup, jobs)
    assert "cannot be stacked" in StackedEngine(setup.model, setup.recipe, 4).obstacle()


def test_a_wide_layer_behind_pooling_and_dropout(two_threads):
    torch.manual_seed(0)
    front = nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True), nn.Dropout(0.25)
    model = nn.Sequential(*front, nn.Flatten(), nn.Linear(2304, 256), nn.ReLU(), nn.Linear(256, 10))
    setup, jobs = unequal_jobs({"scheme.name": "fedavg"}, model)
    assert_trains_as_the_reference(BatchedEngine(setup.model, setup.recipe, 4, True), setup, jobs)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(share):
    layer = nn.Dropout(share)
    give_dropout_a_generator(layer).manual_seed(0)
    dropped = layer(torch.ones(7, 3, 99, 101))
    assert float((dropped == 0).float().mean()) == pytest.approx(share, abs=0.005)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.03)


def test_auto_says_why_it_falls_back(caplog):
    caplog.set_level("INFO", "fedseal")
    setup, _ = unequal_jobs({"scheme.name": "fedavg", "model.name": "mlp"})
    assert choose_engine("auto", setup.model, setup.recipe, 4, False).name == "reference"
    assert "reference engine, because their data is fetched" in caplog.text


def test_whole_runs_agree(tmp_path, two_threads):
    for engine in ("reference", "batched"):
        run(tmp_path / engine, {"engine": engine})
    assert_close(global_weights(tmp_path / "reference"), global_weights(tmp_path / "batched"), 1e-3)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_bf16_keeps_the_marks_and_stores_fp32(tmp_path, device):
    summary = run(tmp_path, {"precision": "bf16", "device": device})
    assert all(row["verified"] for row in summary["clients"]) and not summary["flagged"]
    assert global_weights(tmp_path)["fc1.weight"].dtype == torch.float32
